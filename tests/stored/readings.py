"""What is read from the stored files: by the release when they are made, and by this code when it is tested."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import vla_rl
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.config.settings import load_settings
from vla_rl.contracts import Observation
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy import Memory, PolicyConfig
from vla_rl.policy.trained_in import read_trained_in
from vla_rl.rewards.classifier import Classifier
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy

CPU = torch.device("cpu")
SLIDE = ("sim=gymnasium", "sim.suite=stored_env:Slide", "sim.instruction=go", "sim.max_steps=8", "sim.workers=0")


@dataclass
class Settings:
    policy: PolicyConfig
    sampler: SamplerConfig


def observations(spec, history=1, count=2):
    rng = np.random.default_rng(0)

    def moment(earlier=()):
        state = {name: rng.normal(0, 0.05, (count, size)).astype(np.float32) for name, size in spec.state.items()}
        if "eef_quat" in state:
            state["eef_quat"] = np.tile(np.float32([0.96, 0.28, 0, 0]), (count, 1))
        images = {
            role: rng.integers(256, size=(count, *size, 3), dtype=np.uint8) for role, size in spec.cameras.items()
        }
        return Observation(images, state, (spec.tasks[0].instruction,) * count, earlier)

    return moment(tuple(moment() for _ in range(history - 1)))


def actions(path):
    """Of a saved policy, three times in one episode."""
    settings, spec = load_settings(Settings, [f"policy.path={path}"]), read_trained_in(Path(path))
    agent = deploy(settings.policy.load(spec, CPU), settings.sampler)
    seen, memories = observations(spec, agent.history), [Memory(np.random.default_rng(seed)) for seed in range(2)]
    return [agent.act(seen, memories).tolist() for _ in range(3)]


def received(path, folder):
    """What the Gymnasium environment is given while a saved policy is evaluated."""
    import stored_env

    stored_env.RECEIVED.clear()
    sizes = ("sim.slots=1", "eval.episodes=3", "eval.videos=0", "device=cpu")
    vla_rl.eval(*SLIDE, *sizes, f"policy.path={path}", f"run.dir={folder}")
    steps = sum(row["steps"] for row in rows(Path(folder) / "episodes.jsonl"))
    return stored_env.RECEIVED[-steps:]  # a trial episode may come first


def scores(path, data):
    """A classifier's threshold, and its probabilities along a recorded episode."""
    classifier = Classifier.load(path, CPU)
    seen = read_demonstrations(DataConfig(path=data)).episodes[0].observations()
    return [classifier.threshold, *classifier.probabilities(seen).tolist()]


def demonstrations(path):
    found = []
    for each in read_demonstrations(DataConfig(path=path)).episodes:
        seen = each.observations()
        frames = {role: hashlib.sha256(each.tobytes()).hexdigest() for role, each in seen.images.items()}
        state = {name: values.tolist() for name, values in seen.state.items()}
        told = {"instruction": seen.instructions[0], "success": each.success, "index": each.episode.index}
        found.append({"actions": each.actions.tolist(), "state": state, "frames": frames, **told})
    return found


def replay(folder):
    found = {}
    for file in sorted(Path(folder).rglob("*.safetensors")):
        each = Experience.read(file)
        tensors = {"vector": each.seen.vector, "base": each.seen.base, "frames": each.seen.frames.float()}
        sums = {name: tensor.flatten(1).sum(1).tolist() for name, tensor in tensors.items()}
        ending = {"success": bool(each.success), "terminated": bool(each.terminated)}
        found[file.relative_to(folder).as_posix()] = {"choices": each.choices.tolist(), **sums, **ending}
    return found


def rows(file):
    """Without the timings."""
    lines = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
    return [{key: value for key, value in row.items() if not key.endswith("_s")} for row in lines]


def resumed(command, folder, *arguments):
    """The metrics and the evaluated episodes of a run that is resumed to its end."""
    getattr(vla_rl, command)("run.resume=true", f"run.dir={folder}", *arguments)
    episodes = rows(Path(folder) / "episodes.jsonl")
    episodes.sort(key=lambda row: (row["stage"], row["task"], row["index"]))
    return {"metrics": rows(Path(folder) / "metrics.jsonl"), "episodes": episodes}
