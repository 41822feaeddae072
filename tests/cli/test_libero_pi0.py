import json

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from vla_rl.config.settings import load_settings
from vla_rl.runs.training import TrainSettings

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


def test_unreachable_weights_are_refused_with_the_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(vla_rl.InputError, match=r"policy\.path=.*policy=pi0_tiny"):
        vla_rl.train(*SHORT, "policy=pi0", f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()
