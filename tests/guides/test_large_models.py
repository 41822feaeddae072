"""The guides for full-size models, on small ones that LeRobot writes and on a few actions of the real LIBERO."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

pytestmark = [pytest.mark.guide, pytest.mark.slow, pytest.mark.lerobot, pytest.mark.libero]

SIM = ("sim.tasks=0", "sim.max_steps=10", "sim.image_size=64", "sim.renderer=fast", "sim.physics=lean", "sim.workers=0")
EVAL = (*SIM, "eval.episodes=2", "eval.videos=0", "device=cpu")
TRAIN = (*EVAL, "algo.episodes=2", "algo.iterations=1", "algo.critic_warmup=0", "val.episodes=0")
SMALL = {"doctor": (*TRAIN, "doctor.episodes=2"), "eval": EVAL, "train": TRAIN}
# (centre, spread) of a gripper that points down over a table, and of actions that fill their range.
STATISTICS = {
    "observation.state": ([0, 0, 0.8, 3.1, 0, 0, 0.02, -0.02], [0.2, 0.2, 0.4, 0.5, 0.5, 0.5, 0.02, 0.02]),
    "action": ([0] * 7, [0.4, 0.4, 0.4, 0.05, 0.05, 0.05, 1]),
}


def write_checkpoint(kind):
    from tests.policies.pi0 import upstream

    folder = upstream.write(Path("my_checkpoint").resolve(), kind)
    for file in folder.glob("policy_*.safetensors"):
        tensors = load_file(file)
        for key, values in STATISTICS.items():
            mean, std = torch.tensor(values)
            fitting = {"mean": mean, "std": std, "q01": mean - std, "q99": mean + std}
            tensors |= {f"{key}.{name}": each.clone() for name, each in fitting.items()}
        save_file(tensors, file)
    return folder


def test_your_own_checkpoint_goes_back_to_lerobot_with_a_trained_expert(reader):
    from tests.policies.pi0 import upstream

    given = write_checkpoint("pi0")
    reader.follow("checkpoint.md", lambda command, _: SMALL.get(command, ()))
    assert Path("runs/check/doctor/sees.png").is_file() and Path("runs/comparison/report.html").is_file()
    suites = json.loads(Path("runs/after/summary.json").read_text())["suites"]
    assert [suite["name"] for suite in suites] == ["libero_spatial", "libero_object"]
    before, after = (upstream.load(folder).state_dict() for folder in (given, Path("exported")))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert any("action_out_proj" in name for name in changed)
    assert not any(".paligemma.model." in name for name in changed)


def test_one_gpu_runs_in_two_sittings_on_a_cpu(reader):
    stand_in = f"policy.path={write_checkpoint('pi05')}"

    def smaller(command, arguments):
        return ["algo.iterations=2"] if "run.resume=true" in arguments else [*SMALL[command], stand_in]

    reader.follow("gpu.md", smaller)
    assert [json.loads(line)["iteration"] for line in Path("runs/gpu/metrics.jsonl").read_text().splitlines()] == [1, 2]
    (findings,) = Path("runs").glob("*-doctor/findings.json")
    assert {"rendering", "memory", "time"} <= {each["check"] for each in json.loads(findings.read_text())["findings"]}
