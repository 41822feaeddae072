"""No action sequence gives a command outside the limits, and reachable targets are reached."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.safety.rig import DOWN, HOME, Rig, angles, pose, tool_poses
from vla_rl_robot.safety import Mode, Reason, Space

JOINT_SPACES = [Space.JOINT_POSITION, Space.JOINT_VELOCITY]
STOPS = {
    "panda": (
        [-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973],
        [2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973],
    ),
    "fr3": (
        [-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159],
        [2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159],
    ),
}
TIGHT = {"box_low": (0.46, -0.03, 0.26), "box_high": (0.55, 0.03, 0.39), "max_rotation": 0.2}
FAST = {
    "translation_speed": 1.5,
    "translation_acceleration": 9.0,
    "translation_jerk": 4500.0,
    "translation_lead": 0.2,
    "rotation_speed": 2.5,
    "rotation_acceleration": 8.0,
    "rotation_jerk": 60.0,
    "rotation_lead": 1.0,
    "max_rotation": 3.0,
}
OPEN = {**FAST, "box_low": (-2, -2, -2), "box_high": (2, 2, 2)}


def peaks(times, steps, order=2):
    """The largest speed, acceleration and jerk, by Newton's divided differences of the steps between ticks.

    By the mean value theorem, n! times the n-th divided difference is a mean of the n-th derivative.
    """
    differences, found = steps, []
    for n in (1, 2, 3):
        rates = n * differences / (times[n:] - times[:-n])[:, None]
        found.append(np.linalg.norm(rates, order, axis=1).max(initial=0.0))
        differences = np.diff(rates, axis=0)
    return np.array(found)


def turns(poses):
    rotations = Rotation.from_quat(poses[:, 3:])
    return (rotations[1:] * rotations[:-1].inv()).as_rotvec()


def shares(rig, times, commands):
    """Asserts the bounds on position, and returns each rate's peak as a share of its limit."""
    config = rig.config
    poses = commands if rig.space is Space.POSE else tool_poses(commands)
    assert (poses[:, :3] >= np.array(config.box[0]) - 1e-8).all()
    assert (poses[:, :3] <= np.array(config.box[1]) + 1e-8).all()
    assert angles(poses, pose()).max() <= config.max_rotation + 1e-8
    np.testing.assert_allclose(np.linalg.norm(poses[:, 3:], axis=1), 1.0, atol=1e-12)
    moving = peaks(times, np.diff(poses[:, :3], axis=0)) / config.rates("translation")
    turning = peaks(times, turns(poses)) / config.rates("rotation")
    if rig.space is Space.POSE:
        return np.concatenate((moving, turning))
    low, high = STOPS[config.arm]
    assert (commands >= np.add(low, config.joint_margin - 1e-9)).all()
    assert (commands <= np.subtract(high, config.joint_margin - 1e-9)).all()
    return np.concatenate(
        (peaks(times, np.diff(commands, axis=0), np.inf) / config.rates("joint"), moving[:1], turning[:1])
    )


def wild_action(rng, space):
    scale = rng.choice([0.02, 0.3, 3.0, 1e6, 1.7e308])
    action = rng.uniform(-1, 1, 7) * scale
    if space is Space.POSE:
        quaternion = rng.normal(size=4)
        return np.concatenate((action[:3] + pose()[:3], quaternion / np.linalg.norm(quaternion)))
    return action + HOME * (space is Space.JOINT_POSITION)


def wild_tick(rng, period):
    return 0.24 if rng.random() < 0.01 else period * rng.uniform(0.3, 2.0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("space", Space)
@pytest.mark.parametrize("period", [0.001, 0.012, 0.1])
@pytest.mark.parametrize("settings", [{}, TIGHT, {**FAST, "arm": "fr3"}], ids=["default", "tight", "fast"])
def test_wild_actions_on_irregular_ticks_keep_every_limit(space, period, settings):
    rng = np.random.default_rng(round(1000 * period) + len(settings))
    rig = Rig(space, **settings).armed()
    for tick in range(200):
        if tick == 0 or rng.random() < 0.08:
            action = wild_action(rng, space)
        decision = rig.tick(action, wild_tick(rng, period))
        assert decision.mode is Mode.RUNNING, decision.fault
    found = shares(rig, np.array(rig.times), np.array(rig.commands))
    assert 0.2 < found.max() <= 1 + 1e-4, found


@pytest.mark.parametrize("space", Space)
def test_garbage_stalls_and_pushes_never_give_a_command_beyond_the_lead(space):
    rng = np.random.default_rng(0)
    rig, reasons = Rig(space).armed(), set()
    for _ in range(500):
        action = wild_action(rng, space)
        if broken := rng.random() < 0.03:
            action[rng.integers(7)] = rng.choice([np.nan, np.inf, -np.inf])
        if rng.random() < 0.05:
            shoved = pose(rig.pose[:3] + rng.normal(0, 0.04, 3), rng.normal(0, 0.2, 3))
            rig.place(shoved if space is Space.POSE else HOME + rng.normal(0, 0.15, 7))
        measured = rig.measured
        decision = rig.tick(action, rng.choice([0.0, 0.001, 0.1, 5.0, -1.0], p=[0.1, 0.4, 0.46, 0.02, 0.02]))
        if space is Space.POSE:
            assert np.linalg.norm(decision.command[:3] - measured[:3]) <= 0.04 + 1e-9
            assert angles(decision.command, measured) <= 0.25 + 1e-9
        else:
            assert np.abs(decision.command - measured).max() <= 0.2 + 1e-9
        assert not (broken and decision.live and not decision.clear_queue)
        if decision.mode is Mode.HOLDING:
            reasons.add(decision.fault.reason)
            if rng.random() < 0.3:
                rig.supervisor.arm()
    assert reasons >= {Reason.BAD_ACTION, Reason.CLOCK, Reason.LEAD}


def test_reversals_use_the_whole_of_each_limit():
    rig = Rig().armed()
    for x, seconds in ((1, 0.3), (-1, 0.1), (1, 0.3)):
        rig.run(pose((x, 0.0, 0.3)), seconds, dt=0.002)
    np.testing.assert_allclose(shares(rig, np.array(rig.times), np.array(rig.commands))[:3], 1.0, atol=0.01)


@pytest.mark.parametrize("dt", [0.002, 0.02, 0.1])
def test_a_pose_is_reached_promptly_and_without_overshoot(dt):
    target = pose((0.56, 0.08, 0.3), (0.0, 0.3, 0.4))  # 0.1 m and 0.5 rad away: one second at either speed limit
    commands = Rig().armed().run(target, 1.4, dt)
    assert (np.diff(np.linalg.norm(commands[:, :3] - target[:3], axis=1)) <= 1e-12).all()
    assert (np.diff(angles(commands, target)) <= 1e-12).all()
    np.testing.assert_allclose(commands[-2:], [target, target], atol=1e-12)


@pytest.mark.parametrize("dt", [0.005, 0.1])
def test_joint_targets_are_reached_promptly_and_without_overshoot(dt):
    target = HOME + np.array([0.1, 0.05, -0.05, 0.1, 0.1, -0.1, 0.3])
    ends = tool_poses(np.array([HOME, target]))
    fastest = max(np.linalg.norm(ends[0, :3] - ends[1, :3]) / 0.1, angles(*ends) / 0.5, 0.3 / 0.5)
    commands = Rig(Space.JOINT_POSITION).armed().run(target, 1.25 * fastest + 0.4, dt)
    assert (np.diff(np.abs(commands - target), axis=0) <= 1e-12).all()
    np.testing.assert_allclose(commands[-1], target, atol=1e-12)


def test_a_modest_joint_velocity_is_integrated_unchanged():
    rig, velocity = Rig(Space.JOINT_VELOCITY).armed(), np.array([0.05, 0.0, 0.0, 0.05, 0.0, -0.1, 0.2])
    commands = rig.run(velocity, 1.0)
    np.testing.assert_allclose((commands[-1] - commands[-2]) / 0.02, velocity, atol=1e-9)
    np.testing.assert_allclose(rig.run(np.zeros(7), 0.3)[-1], HOME + velocity, atol=1e-12)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("roll", [np.pi - 0.05, np.pi, 0.05 - np.pi])
@pytest.mark.parametrize("start", [np.pi - 0.02, 0.02 - np.pi])
def test_poses_on_either_side_of_pi_and_of_either_sign_pass_unchanged(start, roll, sign):
    first, target = (
        np.append((0.5, 0.0, 0.3), Rotation.from_euler("xyz", (r, 0.02, 0.0)).as_quat()) for r in (start, roll)
    )
    target[3:] *= sign
    commands = Rig(start=first).armed().run(target, 0.5, dt=0.05)
    np.testing.assert_allclose(commands[-1], target, atol=1e-12)
    assert angles(commands, target).max() <= 0.0701  # the short way round


def test_a_target_outside_ends_on_the_nearest_allowed_pose():
    reference = Rotation.from_rotvec([0.0, 0.0, 0.3]) * DOWN
    rig = Rig(reference=tuple(-reference.as_quat())).armed()
    end = rig.run(pose((9.0, 0.1, 0.3), (0.0, 0.0, 2.5)), 3.0, dt=0.05)[-1]
    np.testing.assert_allclose(end, pose((0.7, 0.1, 0.3), (0.0, 0.0, 0.3 + 0.8)), atol=1e-12)


@pytest.mark.parametrize("space", JOINT_SPACES)
@pytest.mark.parametrize("arm", STOPS)
def test_a_joint_brakes_in_time_for_its_stop(space, arm):
    rig = Rig(space, start=np.append(HOME[:6], 1.5), arm=arm, joint_speed=2.0, joint_lead=1.0, **OPEN).armed()
    action = np.append(HOME[:6] * (space is Space.JOINT_POSITION), 100.0)
    angle = rig.run(action, 2.0)[:, 6]
    speed = np.diff(angle) / 0.02
    assert shares(rig, np.array(rig.times), np.array(rig.commands)).max() <= 1 + 1e-6
    assert speed.max() > 1.5 and angle[-1] > STOPS[arm][1][6] - 0.17 and abs(speed[-1]) < 1e-9


def test_an_fr3_keeps_to_its_lower_speed_near_a_stop():
    rig = Rig(Space.JOINT_VELOCITY, arm="fr3", joint_speed=1.0, joint_margin=0.001, **OPEN).armed()
    angle = rig.run(np.eye(7)[3] * -5, 1.5)[:, 3]
    assert angle[-1] < -2.8
    assert (np.diff(angle) / 0.02 >= np.minimum(0, 0.3 - np.sqrt(8.0 * (3.0481 + angle[1:]))) - 1e-9).all()
    assert angle[-1] >= -3.0481 + (1.0 + 0.3) ** 2 / 8.0


def test_joint_commands_stop_the_tool_at_the_box_and_can_leave_again():
    rig = Rig(Space.JOINT_VELOCITY, **TIGHT).armed()
    assert 0.02 < tool_poses(rig.run(np.eye(7)[0], 1.0))[-1, 1] <= 0.03
    assert -0.03 <= tool_poses(rig.run(-np.eye(7)[0], 1.2))[-1, 1] < -0.02


def test_a_joint_command_that_would_cut_a_corner_of_the_tool_limits_is_held():
    # Both ends of a swing of the base are just inside the wall, and one long tick spans the arc that bulges through it.
    start, end = HOME - 0.05 * np.eye(7)[0], HOME + 0.05 * np.eye(7)[0]
    wall = tool_poses(start[None])[0, 0] + 1e-4
    rig = Rig(Space.JOINT_POSITION, start=start, **{**OPEN, "box_high": (wall, 2, 2)}, joint_acceleration=1.0).armed()
    decisions = [rig.tick(end, dt) for dt in [0.24] + [0.02] * 20]
    assert decisions[-1].fault.reason is Reason.TOOL_LIMIT
    assert tool_poses(np.array(rig.commands))[:, 0].max() <= wall


@pytest.mark.parametrize("space", Space)
def test_a_blocked_arm_makes_the_command_wait_within_the_lead(space):
    rig = Rig(space).armed()
    rig.blocked = True
    commands = rig.run(
        pose((0.7, 0.3, 0.3), (0.7, 0.0, 0.0))
        if space is Space.POSE
        else HOME * (space is Space.JOINT_POSITION) + np.eye(7)[0],
        1.5,
    )
    poses = commands if space is Space.POSE else tool_poses(commands)
    assert 0.03 < np.linalg.norm(poses[:, :3] - rig.pose[:3], axis=1).max() <= 0.04
    assert angles(poses, rig.pose).max() <= 0.25
    assert shares(rig, np.array(rig.times), np.array(rig.commands)).max() <= 1 + 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_an_arm_outside_the_workspace_only_moves_back(seed):
    rng = np.random.default_rng(seed)
    start = pose((0.8, -0.36, 0.3), (0.0, 0.0, 1.2))
    rig = Rig(start=start).armed()
    np.testing.assert_allclose(rig.run(pose((0.9, -0.5, 0.3), (0, 0, 2.0)), 0.3)[-1], start, atol=1e-12)
    for _ in range(20):
        rig.run(wild_action(rng, Space.POSE), 0.1)
    rig.run(pose(), 4.0, dt=0.1)
    np.testing.assert_allclose(np.abs(rig.commands[-1]), pose(), atol=1e-9)
    commands = np.array(rig.commands)
    outside = np.abs(commands[:, :3] - np.clip(commands[:, :3], *rig.config.box))
    assert (np.diff(outside, axis=0) <= 1e-12).all()
    assert angles(commands, pose()).max() <= 1.2 + 1e-9
    again = rig.run(start, 3.0, dt=0.1)
    assert again[:, 0].max() <= 0.7 + 1e-12 and angles(again, pose()).max() <= 0.8 + 1e-9


def test_a_tool_half_a_turn_from_the_reference_comes_back():
    rig = Rig(start=pose(turn=(0.0, 0.0, np.pi - 0.001))).armed()
    rig.blocked = True
    rig.place(pose(turn=(0.0, 0.0, np.pi + 0.001)))  # noise takes the measurement across π
    assert angles(rig.run(pose(), 1.0, dt=0.1)[-1], pose()) < np.pi - 0.15


def test_joints_outside_their_range_or_the_box_only_move_back():
    rig = Rig(Space.JOINT_VELOCITY, start=np.append(HOME[:6], 2.85), **OPEN).armed()
    assert rig.run(np.eye(7)[6], 0.3)[:, 6].max() <= 2.85
    assert rig.run(-np.eye(7)[6], 0.6)[-1, 6] < 2.7
    rig = Rig(Space.JOINT_VELOCITY, box_high=(0.7, -0.02, 0.6)).armed()
    assert tool_poses(rig.run(np.eye(7)[0], 0.3))[:, 1].max() <= 1e-9
    assert tool_poses(rig.run(-np.eye(7)[0], 0.6))[-1, 1] < -0.03
