"""Runs that the first release made on the virtual Franka go on as they began. `make.py robot` made them."""

import tarfile
from pathlib import Path

import pytest

import vla_rl
from tests.stored import readings
from vla_rl.commands import deploy
from vla_rl.config.recipes import read_stored
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("b542c8a-robot.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def recorded(run):
    return read_demonstrations(DataConfig(run, failures=True, split="all")).episodes


def test_stored_settings_keep_their_gain_their_clock_and_their_limits():
    robot = deploy.load([], read_stored(Path("deploy_stopped/config.yaml")))[0].robot
    assert (robot.gain, robot.anchor, robot.paced, robot.safety.translation_speed) == (2, "step", False, 0.6)


@pytest.mark.slow
def test_a_deployment_goes_on_and_its_earlier_recording_stays():
    (before,) = recorded("deploy_stopped")
    summary = vla_rl.deploy("run.resume=true", "run.dir=deploy_stopped", "policy.path=base")
    after = recorded("deploy_stopped")
    assert summary.eval.episodes == len(after) == 3 and (after[0].actions == before.actions).all()


@pytest.mark.slow
def test_a_residual_learns_further_and_can_be_deployed():
    first = readings.rows(Path("residual/metrics.jsonl"))
    metrics = readings.resumed("train", "residual", "policy.path=base", "algo.iterations=2")["metrics"]
    assert metrics[0] == first[0] and metrics[1]["env_steps"] > first[0]["env_steps"]
    arm = "robot=virtual", "robot.scene.clock=simulated", "robot.suite=reach", "robot.tasks=0", "robot.image_size=32"
    played = vla_rl.deploy(*arm, "robot.max_steps=2", "policy.path=residual/policy", "eval.episodes=1", "run.dir=new")
    assert played.eval.episodes == 1
