"""The trainer's own environment lacks Isaac Lab, which runs in a worker under its own Python."""

import json

import pytest

import vla_rl

pytestmark = [pytest.mark.isaac, pytest.mark.slow]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gantry_passes_the_conformance_suite(gantry, device):
    outcomes = vla_rl.conform(*gantry, f"sim.device={device}")
    assert {name for name, outcome in outcomes.items() if outcome != "passed"} == {"stepping_apart"}


@pytest.mark.lerobot
def test_train_completes_two_iterations_from_pictures(gantry, tmp_path):
    small = ("algo.iterations=2", "algo.episodes=3", "eval.episodes=2", "val.episodes=0", "sim.max_steps=8")
    vla_rl.train(*gantry, "policy=pi0_tiny", "sim.slots=2", *small, f"run.dir={tmp_path / 'run'}")
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2
    assert json.loads((tmp_path / "run/summary.json").read_text())["env_steps"] == 2 * 3 * 8
