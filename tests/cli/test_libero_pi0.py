import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from vla_rl.config.settings import load_settings
from vla_rl.contracts import Episode
from vla_rl.policy.conventions import LIBERO
from vla_rl.training.settings import TrainSettings

pytestmark = [pytest.mark.libero, pytest.mark.lerobot, pytest.mark.slow]
SHORT = ("sim=libero", "sim.tasks=0", "sim.max_steps=20", "sim.image_size=64", "sim.slots=1", "eval.episodes=1")


def test_training_on_libero_changes_the_expert_and_nothing_frozen(tmp_path):
    job = (*SHORT, "policy=pi0_tiny", "algo.episodes=2", "algo.critic_warmup=1", "algo.iterations=2", "device=cpu")
    summary = vla_rl.train(*job, f"run.dir={tmp_path / 'run'}")

    settings = load_settings(TrainSettings, job)
    spec, cpu = settings.sim.spec(), torch.device("cpu")
    start = settings.policy.load(spec, cpu)
    end = load_settings(TrainSettings, [*SHORT, f"policy.path={summary.dir / 'policy'}"]).policy.load(spec, cpu)
    after, trainable = end.state_dict(), set(start.trainable())
    changed = {name for name, tensor in start.state_dict().items() if not torch.equal(tensor, after[name])}
    assert changed == trainable and len(after) > len(trainable)
    assert all("paligemma." not in name for name in changed) and any("gemma_expert" in name for name in changed)
    assert set(load_file(summary.dir / "checkpoints" / "000002" / "weights.safetensors")) == trainable

    warm_up, learning = map(json.loads, (summary.dir / "metrics.jsonl").read_text().splitlines())
    assert "policy_steps" not in warm_up and learning["policy_steps"] > 0 and learning["likelihood_gap"] < 1e-3
    page = (summary.dir / "report.html").read_text()
    assert "random" in page and page.count("<video") == 2


def test_the_policys_input_from_real_libero_is_what_lerobot_makes_of_stock_libero():
    from lerobot.envs.utils import preprocess_observation
    from lerobot.processor import LiberoProcessorStep

    from benchmarks.pi0_stand_ins import lerobot_inputs
    from tests.sims.libero.reference import run_stock

    config, episode = load_settings(TrainSettings, SHORT).sim, Episode("libero_spatial", 0, "test", 3)
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 7)).astype(np.float32)
    raw = {key: np.asarray(value)[None] for key, value in run_stock(config, episode, actions).observations[-1].items()}
    formatted = {
        "pixels": {"image": raw["agentview_image"], "image2": raw["robot0_eye_in_hand_image"]},
        "robot_state": {
            "eef": {"pos": raw["robot0_eef_pos"], "quat": raw["robot0_eef_quat"]},
            "gripper": {"qpos": raw["robot0_gripper_qpos"]},
        },
    }
    theirs = LiberoProcessorStep().observation(preprocess_observation(formatted))
    with config.open() as env:
        env.reset([0], [episode])
        ours = lerobot_inputs(env.step([0], actions[None]).observation, LIBERO)
    assert len(theirs) == 3
    for key, expected in theirs.items():
        torch.testing.assert_close(ours[key], expected, atol=1e-6 if key == "observation.state" else 0, rtol=0)


def test_unreachable_weights_are_refused_with_the_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(vla_rl.InputError, match=r"policy\.path=.*policy=pi0_tiny"):
        vla_rl.train(*SHORT, "policy=pi0", f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()
