"""Both families through the commands, as their manual pages run them."""

import json

import pytest

import vla_rl

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

REACH = ("sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=2")
SHORT = ("algo.iterations=1", "algo.episodes=2", "algo.critic_warmup=0", "algo.epochs=1", "algo.minibatches=1")


@pytest.mark.parametrize(("kind", "train"), [("diffusion", "full"), ("smolvla", "lora")])
def test_sft_train_and_export_follow_one_another(kind, train, tmp_path):
    data = vla_rl.collect(*REACH, f"data.path={tmp_path / 'data'}", "data.episodes_per_task=1")
    start, trained = (f"policy.path={tmp_path / name / 'policy'}" for name in ("sft", "rl"))
    vla_rl.sft(
        f"policy={kind}_tiny", "policy.train=full", f"data.path={data}", "sft.steps=2", f"run.dir={tmp_path}/sft"
    )
    few = ("eval.episodes=1", "eval.videos=0", "val.episodes=0", "policy.denoising_steps=2", f"policy.train={train}")
    vla_rl.train(start, *REACH, *SHORT, *few, f"run.dir={tmp_path / 'rl'}")
    row = json.loads((tmp_path / "rl" / "metrics.jsonl").read_text())
    assert row["policy_steps"] == 1
    assert row["likelihood_gap"] < 1e-5

    config = json.loads((vla_rl.export(trained, f"run.dir={tmp_path / 'export'}") / "config.json").read_text())
    assert (config["type"], config["num_steps" if kind == "smolvla" else "num_inference_steps"]) == (kind, 2)
