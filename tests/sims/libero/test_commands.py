"""The commands on `sim=libero`."""

import pytest

import vla_rl

pytestmark = [pytest.mark.libero, pytest.mark.slow]
SIM = ("sim=libero", "sim.suite=libero_object", "sim.tasks=5", "sim.workers=0", "sim.physics=lean")


def test_it_conforms():
    outcomes = vla_rl.conform(*SIM, "sim.renderer=fast", "sim.image_size=64")
    assert set(outcomes.values()) == {"passed"}


def test_a_policy_trains_without_cameras(tmp_path):
    job = ("algo.episodes=2", "algo.iterations=2", "val.episodes=0", "eval.episodes=1", f"run.dir={tmp_path}")
    summary = vla_rl.train(*SIM, "sim.renderer=none", "sim.max_steps=16", "policy=mini_blind", *job)
    assert len((summary.dir / "metrics.jsonl").read_text().splitlines()) == 2
    assert "sim.physics=lean" in (summary.dir / "report.html").read_text()
