from pathlib import Path

import numpy as np
import pytest

import vla_rl
from tests.robot.lockstep import robot_config
from vla_rl.commands.calibrate import CalibrateSettings
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl_robot.calibration import CameraTiming, Measurements, StepResponse, advise
from vla_rl_robot.config import FrankaConfig

LAB = """
defaults: [robot: virtual]
robot:
  cameras: {scene: scene, wrist: {source: wrist, mirrored: true}}
  safety: {max_force: 12}
  pace: {tolerance: 0.01}
  scene: {clock: simulated, delay_s: 0.5, payload_kg: 0.7}
"""


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lab.yaml").write_text(LAB)


def measurements(dead_time=0.1, time_constant=0.1, camera=0.05):
    cameras = {"scene": CameraTiming(camera, 0.02, 0.04)}
    return Measurements(StepResponse(dead_time, time_constant), 0.0, np.array([0, 0, 0.1]), np.zeros(3), cameras)


@pytest.fixture
def unmoved(monkeypatch):
    monkeypatch.setattr(FrankaConfig, "calibrate", lambda config, step_m: advise(config, measurements()))


def load(recipe):
    return load_settings(CalibrateSettings, [f"recipe={recipe}"]).robot


@pytest.mark.slow
def test_the_written_recipe_adds_the_measurements_to_the_user_s_own_and_follows_its_edits():
    vla_rl.calibrate("recipe=lab.yaml", "robot.scene.camera_delay_s=0.1", "calibrate.path=new/arm.yaml")
    Path("lab.yaml").write_text(LAB.replace("max_force: 12", "max_force: 11"))
    robot = load("new/arm.yaml")
    assert (robot.safety.max_force, robot.pace.tolerance, robot.scene.camera_delay_s) == (11, 0.01, 0.1)
    assert robot.safety.tare == pytest.approx([0, 0, -0.7 * 9.81], abs=0.1)
    assert robot.pace.stall_s > 0.6
    cameras = robot.sources()
    assert [(each.source, each.mirrored) for each in cameras.values()] == [("scene", False), ("wrist", True)]
    assert [each.delay_s for each in cameras.values()] == pytest.approx([0.1, 0.1], abs=0.025)
    with robot.open() as opened:  # the weight is above `max_tare`, so only the recipe takes it off
        opened.client.arm()
        assert np.abs(opened.client.status().state.force).max() < 0.5


def test_the_arguments_are_written_so_that_they_mean_the_same(unmoved):
    arguments = "robot=virtual", "robot.instruction=Ann's cup: #2", "robot.reset.path=[0.5,0,0.3]", "robot.rtc=true"
    vla_rl.calibrate(*arguments)
    measured = "safety.tool_offset=[0,0,0.1]", "safety.tare=[0,0,0]", "cameras.scene={source: scene, delay_s: 0.05}"
    assert load("calibrated.yaml") == robot_config(*arguments, *(f"robot.{each}" for each in measured))


def test_no_file_is_replaced_unasked_and_never_one_that_the_result_builds_on(unmoved):
    Path("calibrated.yaml").write_text("seed: 1")
    with pytest.raises(InputError, match=r"exists.*calibrate.overwrite=true"):
        vla_rl.calibrate("recipe=lab.yaml")
    assert Path("calibrated.yaml").read_text() == "seed: 1"
    vla_rl.calibrate("recipe=lab.yaml", "calibrate.overwrite=true")
    for path in ("calibrated.yaml", "lab.yaml"):
        with pytest.raises(InputError, match="part of the recipe"):
            vla_rl.calibrate("recipe=calibrated.yaml", f"calibrate.path={path}", "calibrate.overwrite=true")
    with pytest.raises(InputError, match="cannot be written"):
        vla_rl.calibrate("recipe=lab.yaml", "calibrate.path=lab.yaml/new.yaml")
    assert Path("lab.yaml").read_text() == LAB


def test_an_action_waits_longer_only_where_the_arm_needs_it():
    def pace(measured, *arguments):
        settings = advise(robot_config(*arguments), measured).settings
        return {key: value for key, value in settings.items() if key.startswith("pace.")}

    slow = measurements(dead_time=0.42, time_constant=0.5)
    assert pace(slow) == {"pace.stall_s": 1.1}
    assert pace(slow, "robot.pace.timeout_s=2")["pace.timeout_s"] == 3.0  # with 0.05 m at 0.1 m/s
    assert pace(measurements()) == pace(slow, "robot.pace.mode=clock") == {}


def test_a_camera_that_was_not_measured_or_is_too_slow_is_named_and_no_limit_is_raised():
    blind, slow = (advise(robot_config(), measurements(camera=delay)) for delay in (None, 0.6))
    assert blind.settings.keys() == {"safety.tool_offset", "safety.tare"}
    assert "Camera scene: NOT measured" in "".join(blind.findings)
    assert "exceed robot.safety.frame_timeout" in "".join(slow.findings)
    assert "safety.frame_timeout" not in slow.settings
