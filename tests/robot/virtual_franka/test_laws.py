"""The control laws, against derivations and against a plain simulation at 1 kHz."""

import copy

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.lockstep import robot_config
from tests.robot.virtual_franka.bench import LAWS, Bench, under
from vla_rl_robot.driver import Stiffness
from vla_rl_robot.settings import SCENE_CHOICES
from vla_rl_robot.virtual_franka.controllers import CONTROLLERS, controller_name, reflex_report
from vla_rl_sims.tabletop.impedance import FRICTION
from vla_rl_sims.tabletop.scene import plain_model

STIFFNESS = {"serl": 2000, "franka_ros": 200, "crisp": 400, "franky": 1000}
# Stiffness, damping and clip as (translation, rotation), the target's filter, and the elbow's stiffness.
UPSTREAM = {
    "serl": ((2000, 150), (89, 7), (0.01, 0.05), 0.005, 0.2),
    "franka_ros": ((200, 10), 2 * np.sqrt([200, 10]), (np.inf, np.inf), 0.005, 0.5),
    "crisp": ((400, 30), 2 * np.sqrt([400, 30]), (0.1, 0.5), 0.9, 2.0),
    "franky": ((1000, 50), 2 * np.sqrt([1000, 50]), (0.1, 0.25), 1.0, 5.0),
}
JOINTS = ("robot.action.space=joint", "robot.action.radians_per_unit=0.2")


def at_1_khz(law, joints, target, samples):
    """The tool's pose every 30 ms, with MuJoCo's own Jacobian and one physics step for each cycle of the law."""
    *gains, rate, elbow = UPSTREAM[law]
    (stiffness, damping, clip), ros = (np.repeat(each, 3) for each in gains), law in ("serl", "franka_ros")
    model = copy.copy(plain_model("reach"))
    model.opt.timestep, model.opt.disableflags = 0.001, mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    model.dof_damping[:7] = model.actuator_gainprm[:7] = model.actuator_biasprm[:7] = 0
    data, full, torques, poses = mujoco.MjData(model), np.zeros((6, model.nv)), np.zeros(7), []
    data.qpos[:7] = joints
    elbow_gains = np.full((2, 7), [[elbow], [2 * np.sqrt(elbow)]])
    elbow_gains[:, 0] *= (100, 20) if law == "serl" else 1
    for cycle in range(30 * samples + 1):
        mujoco.mj_step1(model, data)
        position, rotation = data.site_xpos[0].copy(), Rotation.from_matrix(data.site_xmat[0].reshape(3, 3))
        if cycle == 0:
            start, turn = (position, rotation), (Rotation.from_quat(target[3:]) * rotation.inv()).as_rotvec()
        elif cycle % 30 == 0:
            poses.append([*position, *rotation.as_quat()])
        mujoco.mj_jacSite(model, data, full[:3], full[3:], 0)
        jacobian, speeds, share = full[:, :7], data.qvel[:7], 1 - (1 - rate) ** (cycle + 1)
        lead = Rotation.from_rotvec(share * turn) * start[1] * rotation.inv()
        turning = lead.as_quat(canonical=True)[:3] if ros else lead.as_rotvec()
        error = np.concatenate((start[0] + share * (target[:3] - start[0]) - position, turning))
        wrench = stiffness * np.clip(error, -clip, clip) - damping * (jacobian @ speeds)
        null = np.eye(7) - jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + (0.04 * ros) * np.eye(6), jacobian)
        wanted = jacobian.T @ wrench + null @ (elbow_gains[0] * (joints - data.qpos[:7]) - elbow_gains[1] * speeds)
        step = 0.5 if law == "crisp" else 1.0
        torques += np.clip(wanted - torques, -step, step)
        height, slope, shift = FRICTION
        friction = height / (1 + np.exp(-slope * (speeds + shift))) - height / (1 + np.exp(-slope * shift))
        data.qfrc_applied[:7] = torques - friction + data.qfrc_bias[:7] - data.qfrc_gravcomp[:7]
        mujoco.mj_step2(model, data)
    return np.array(poses)


@pytest.mark.parametrize("law", LAWS)
def test_a_step_is_followed_as_in_a_simulation_at_1_khz(law):
    bench, poses = under(law), []
    turned = Rotation.from_rotvec([0.1, 0.0, 0.15]) * Rotation.from_quat(bench.state.pose[3:])
    target = np.concatenate((bench.shifted(0.03, -0.02, 0.02)[:3], turned.as_quat()))
    expected = at_1_khz(law, bench.state.joints, target, samples=20)
    bench.arm.receive("pose", target)
    for _ in expected:
        bench.run(0.03)
        poses.append(bench.state.pose)
    poses = np.array(poses)
    assert np.abs(poses[:, :3] - expected[:, :3]).max() < 0.0003
    assert (Rotation.from_quat(poses[:, 3:]) * Rotation.from_quat(expected[:, 3:]).inv()).magnitude().max() < 0.002


@pytest.mark.parametrize("law", LAWS)
def test_an_unknown_payload_sags_by_its_weight_over_the_stiffness_and_shows_in_the_force(law):
    bench = under(law)
    before = bench.state.pose[2]
    bench.arm.set_payload(0.3)
    bench.run(4)
    assert before - bench.state.pose[2] == pytest.approx(0.3 * 9.81 / STIFFNESS[law], rel=0.02)
    np.testing.assert_allclose(bench.state.force, [0, 0, -0.3 * 9.81], atol=0.01)


def test_the_payload_of_the_settings_has_settled_before_the_first_state():
    bench = Bench("robot.scene.payload_kg=0.5")
    first = bench.state
    bench.run(1)
    assert first.force[2] == pytest.approx(-0.5 * 9.81, abs=0.01)
    assert bench.state.pose[2] == pytest.approx(first.pose[2], abs=1e-4)


@pytest.mark.parametrize(("law", "clip"), [("serl", 0.01), ("crisp", 0.1), ("franky", 0.1), ("franka_ros", 0.15)])
def test_the_error_s_clip_bounds_the_force_on_an_obstacle(law, clip):
    bench = under(law)
    bench.do("stiffness", Stiffness(100.0), 1.0)
    bench.arm.place_obstacle()
    bench.do("pose", bench.shifted(z=-0.15), 3)
    assert bench.state.force[2] == pytest.approx(100 * clip, rel=0.03)
    assert not bench.arm.reflexes


def test_a_contact_off_the_tool_s_centre_gives_a_torque():
    bench = under("franky")
    start, tilted = bench.state.pose, Rotation.from_rotvec([0.3, 0, 0]) * Rotation.from_quat(bench.state.pose[3:])
    above, pressed = (np.array([0.3, 0.25, height, *tilted.as_quat()]) for height in (0.1, 0.012))
    for pose in (*np.linspace(start, above, 50), *np.linspace(above, pressed, 100)):  # one finger meets the table
        bench.do("pose", pose)
    bench.run(1)
    contacts = bench.arm._world.data.contact
    near = np.linalg.norm(contacts.pos - bench.state.pose[:3], axis=1) < 0.06
    lever = contacts.pos[near].mean(axis=0) - bench.state.pose[:3]
    assert bench.state.force[2] > 3
    assert bench.state.torque[0] == pytest.approx(np.cross(lever, bench.state.force)[0], rel=0.05)


@pytest.mark.parametrize(("law", "expected"), [("franka_ros", 400), ("crisp", 400), ("serl", 6000)])
def test_a_stiffness_out_of_range_is_clamped_under_ros_1_and_refused_by_crisp(law, expected):
    bench = under(law)
    before = bench.state.pose[2]
    bench.do("stiffness", Stiffness(9000.0))
    bench.arm.set_payload(0.3)
    bench.run(4)
    assert before - bench.state.pose[2] == pytest.approx(0.3 * 9.81 / expected, rel=0.02)


def test_crisp_s_stiffness_lies_on_the_tool_s_axes():
    bench = under("crisp")
    quarter = Rotation.from_rotvec([0, 0, np.pi / 2]) * Rotation.from_quat([1, 0, 0, 0])
    bench.do("pose", np.concatenate((bench.state.pose[:3], quarter.as_quat())), 3)
    bench.do("stiffness", Stiffness((1000.0, 200.0, 400.0)))
    before = bench.state.pose[:3]
    bench.arm.push((2, 2, 0))
    bench.run(5)
    np.testing.assert_allclose(bench.state.pose[:3] - before, [2 / 200, 2 / 1000, 0], atol=2e-4)


@pytest.mark.parametrize(("law", "stiffness"), [("crisp", 750), ("franky", 300)])
def test_joint_targets_are_reached_and_yield_by_the_joints_stiffness(law, stiffness):
    bench = under(law, *JOINTS)
    target = bench.state.joints + 0.05
    bench.do("joints", target, 2)
    np.testing.assert_allclose(bench.state.joints, target, atol=1e-3)
    bench.arm.push((0, 4, 0))
    bench.run(2)
    assert bench.state.joints[0] - target[0] == pytest.approx(4 * bench.state.pose[0] / stiffness, rel=0.03)


def test_the_default_law_and_report_are_those_of_the_middleware():
    chosen = [robot_config(f"robot={name}") for name in ("virtual", "virtual_ros1", "virtual_ros2")]
    chosen.append(robot_config("robot=franka_ros1", "robot.virtual=true"))
    assert [controller_name(each) for each in chosen] == ["crisp", "serl", "crisp", "serl"]
    assert [reflex_report(each) for each in chosen] == ["mode", "mode", "silent", "mode"]
    assert tuple(CONTROLLERS) == SCENE_CHOICES["controller"]
