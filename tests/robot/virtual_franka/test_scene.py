"""The faults, the clock and the scripted operator of `robot.scene`."""

from contextlib import closing
from dataclasses import asdict

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.lockstep import robot_config
from tests.robot.virtual_franka.bench import LAWS, Bench
from vla_rl.contracts import Episode, InputError
from vla_rl_robot.safety import SafetyConfig
from vla_rl_sims.tabletop.world import TabletopWorld

SIMULATED = "robot.scene.clock=simulated"


def pixels(frame):
    return np.frombuffer(frame.data, np.uint8).reshape(64, 64, 3)


def demonstrate(*arguments):
    """Whether the scripted operator succeeds, its last observation, and the robot's time."""
    with closing(robot_config(SIMULATED, *arguments).open()) as env:
        env.teleoperate()
        env.reset([0], [Episode(env.spec.suite, 0, "train", 1)])
        while True:
            env.submit([0], env.expert_actions([0], 0.0)[:, None])
            step = env.wait()
            if step.terminated[0] or step.truncated[0]:
                return bool(step.success[0]), step.observation, env.client.now()


def test_the_frames_are_the_simulator_s_and_show_their_own_moment_however_late_they_are_read():
    bench, world = Bench(), TabletopWorld("pick_place", 64)
    world.reset(Episode("pick_place", 0, "train", 0))
    early = bench.frames
    bench.do("pose", bench.shifted(y=0.1), 1)
    bench.arm.lay_out(Episode("pick_place", 0, "train", 5))
    for role, expected in world.observe()[0].items():
        assert (pixels(early[role]) != expected).mean() < 0.002
        assert (pixels(bench.frames[role]) != expected).mean() > 0.02


def test_a_delayed_camera_shows_the_past_under_a_fresh_stamp():
    prompt, late = Bench(), Bench("robot.scene.camera_delay_s=0.12")
    for bench, seconds in ((prompt, 0.18), (late, 0.3)):
        bench.do("pose", bench.shifted(y=0.05), seconds)
    assert late.frames["wrist"].data == prompt.frames["wrist"].data
    assert late.frames["wrist"].stamp == pytest.approx(late.time)


def test_a_knock_turns_one_camera_s_picture_by_its_angle():
    plain, knocked = Bench(), Bench("robot.scene.camera_offsets={scene:[0,0,0,0,0.1,0]}")

    def red_column(bench):
        image = pixels(bench.frames["scene"]).astype(int)
        return np.nonzero(image[..., 0] > 3 * image[..., 1])[1].mean()

    focal = 32 / np.tan(np.radians(38) / 2)
    assert red_column(knocked) - red_column(plain) == pytest.approx(0.1 * focal, abs=1.5)
    assert knocked.frames["wrist"].data == plain.frames["wrist"].data


def test_a_miscalibrated_tool_is_reported_and_controlled_beside_the_true_one():
    bench = Bench("robot.scene.tool_offset=[0.01,0.02,0.03]")
    bench.do("pose", np.array([0.5, 0.0, 0.2, 1, 0, 0, 0]), 4)
    np.testing.assert_allclose(bench.state.pose[:3], [0.5, 0, 0.2], atol=2e-4)
    np.testing.assert_allclose(bench.arm.tool(), [0.49, 0.02, 0.23], atol=2e-4)


def test_the_state_s_noise_is_an_encoder_s():
    bench, states = Bench("robot.scene.randomise=[noise]"), []
    for _ in range(50):
        bench.run(0.03)
        states.append(bench.state)
    assert 0 < np.std([each.pose[:3] for each in states], axis=0).max() < 1e-4
    assert 0 < np.std([each.force for each in states], axis=0).max() < 0.25
    assert Rotation.from_quat([each.pose[3:] for each in states]).magnitude().std() < 3e-4


@pytest.mark.parametrize("name", ["virtual", "virtual_ros1", "virtual_ros2"])
def test_a_rehearsal_has_a_real_arm_s_limits_but_for_its_room(name):
    config, real = robot_config(f"robot={name}"), asdict(SafetyConfig())
    changed = {key for key, value in asdict(config.safety).items() if value != real[key]}
    assert changed <= {"box_low", "box_high", "max_rotation", "arm"}
    assert config.gripper == type(config.gripper)()


@pytest.mark.parametrize("law", LAWS)
def test_the_scripted_operator_succeeds_under_each_law(law):
    assert demonstrate(f"robot.scene.controller={law}", "robot.scene.delay_s=0.1")[0]


def test_on_the_simulated_clock_an_episode_repeats_exactly():
    (_, first, took), (_, second, again) = (demonstrate("robot.scene.randomise=true") for _ in range(2))
    assert took == again > 5
    assert all((first.state[name] == second.state[name]).all() for name in first.state)
    assert all((first.images[role] == second.images[role]).all() for role in first.images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("robot.scene.controller=crips", "crisp"),
        ("robot.scene.controller=serl robot.action.space=joint", "crisp or franky"),
        ("robot.scene.tool_offset=[0,0]", "robot.scene.tool_offset"),
        ("robot.scene.camera_offsets={top:[0,0,0,0,0,0]}", "top"),
        ("robot.scene.camera_offsets={scene:[0,0,0]}", "rx,ry,rz"),
        ("robot.scene.payload_kg=-1", "robot.scene.payload_kg"),
        ("robot.scene.delay_s=2", "robot.scene.delay_s"),
        ("robot.scene.controller=franka_ros robot.compliance.task.translation=1000", "at most 400"),
        ("robot.scene.controller=serl robot.compliance.task.translation=[100,100,900]", "one number"),
        (f"{SIMULATED} robot.unattended=false", "no person"),
        (f"robot=virtual_ros1 {SIMULATED}", "robot=virtual"),
        ("robot=virtual_ros2 robot.scene.hand=crisp_adapter", "robot.scene.hand"),
        ("robot=virtual_ros1 robot.scene.reflex_report=silent", "reflex_report.*mode with this driver"),
    ],
)
def test_a_scene_that_cannot_be_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        robot_config(*arguments.split()).spec()
