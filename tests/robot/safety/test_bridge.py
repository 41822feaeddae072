"""Arming, the tare, the checks of a real arm's set-up, and what the bridge reports."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.lockstep import robot_config
from tests.robot.safety.rig import HOME, Rig, pose, tool_poses
from tests.robot.safety.station import Station
from vla_rl.contracts import InputError
from vla_rl_robot.bridge import Bridge
from vla_rl_robot.driver import Driver
from vla_rl_robot.safety import ArmState, Mode, Reason, Space

REAL = "robot=franka_ros1", "robot.instruction=pick"
BOX = "robot.safety.box_low=[0.3,-0.3,0.05]", "robot.safety.box_high=[0.7,0.3,0.6]"
HAND = tool_poses(HOME[None])[0]
VELOCITIES = "robot.action.space=joint", "robot.action.mode=velocity"


class Silent(Driver):
    """It has whatever state the test gives it."""

    command = grip = recover = close = lambda *arguments, **named: None


def arming(*arguments, tool=HAND, joints=HOME):
    bridge = Bridge(robot_config(*REAL, *arguments), Silent)
    bridge.driver.state = ArmState(1.0, tool, joints, np.zeros(3))
    bridge.say("arm")
    bridge.tick(1.0)
    return bridge.report(1.0, False)


@pytest.mark.parametrize("given", [(), BOX[:1], BOX[1:]])
def test_a_real_arm_needs_a_box_before_anything_is_connected_unless_it_is_a_dry_run(given):
    with pytest.raises(InputError, match=r"needs a workspace.*box_low=\[X,Y,Z\]"):
        Bridge(robot_config(*REAL, *given), lambda say: pytest.fail("it connected"))
    assert arming(*given, "robot.safety.dry_run=true").mode is Mode.RUNNING


def test_the_tool_and_the_model_are_printed_and_another_tool_is_refused_with_advice_that_works(capsys):
    assert arming(*BOX).mode is Mode.RUNNING
    assert "tool at [0,0,0.103] m from its flange" in (printed := capsys.readouterr().err) and "panda" in printed
    turn = HAND[3:]
    flange = np.concatenate((HAND[:3] - 0.1034 * Rotation.from_quat(turn).apply([0, 0, 1]), turn))
    refused = arming(*BOX, tool=flange)
    assert (refused.mode, refused.fault.reason, refused.command) == (Mode.DISARMED, Reason.WRONG_SETUP, None)
    advice = str(refused.fault).rpartition("set ")[2].rstrip(".")
    assert advice == "robot.safety.tool_offset=[0,0,0]"
    for setting in (advice, "robot.safety.tool_offset=null"):
        assert arming(*BOX, setting, tool=flange).mode is Mode.RUNNING


@pytest.mark.parametrize(("angle", "model", "other"), [(4.2, "fr3", "panda"), (0.2, "panda", "fr3")])
def test_joints_that_only_the_other_model_can_reach_are_refused(angle, model, other):
    joints = np.array([*HOME[:5], angle, HOME[6]])
    state = {"tool": tool_poses(joints[None])[0], "joints": joints}
    assert f"Set robot.safety.arm={model}" in str(arming(*BOX, f"robot.safety.arm={other}", **state).fault)
    assert arming(*BOX, f"robot.safety.arm={model}", **state).mode is Mode.RUNNING


def test_arming_moves_neither_the_arm_nor_the_hand():
    station = Station("franka_ros", "robot.compliance.task.translation=400")
    station.bridge.set_phase("task")
    station.bridge.act(station.status.epoch, pose(), True)
    station.sleep(1.0)
    assert not station.sent
    station.armed()
    target = station.drive((0, 0.1, 0), 0.5)
    old = station.status.epoch
    station.say("stop")
    station.sleep(2.0)
    began = station.time
    station.armed().bridge.act(old, target, True)
    station.sleep(2.0)
    assert np.ptp(station.commands(began)[1], axis=0).max() == 0 and not station.goals()
    assert np.ptp(station.since(began)[1], axis=0).max() < 0.001


def test_a_dry_run_sends_nothing_to_the_arm_the_hand_or_the_controller():
    station = Station("crisp", "robot.safety.dry_run=true", "robot.compliance.task.translation=400").armed()
    station.bridge.set_phase("task")
    start = station.status.command
    station.drive((0, 0.1, 0), 4.0, close=True)
    status = station.status
    assert status.mode is Mode.RUNNING and status.command[1] > start[1] + 0.02 and not status.gripping
    station.say("stop")
    station.say("recover")
    assert not station.sent


def tared(rig, force, torque=(0.0, 0.0, 0.0)):
    """The tare after arming with this reading."""
    rig.supervisor.stop()
    rig.tick(force=force, torque=torque)
    rig.supervisor.arm()
    assert rig.tick(force=force, torque=torque).live
    return rig.supervisor.estimator.tare.tolist()


def test_the_limits_apply_after_the_tare():
    rig = Rig()
    assert tared(rig, [0, 3, -3], [0.5, 0, 0]) == [0, 3, -3, 0.5, 0, 0]
    assert rig.tick(force=[0, 17.9, -3], torque=[4.4, 0, 0]).live
    assert rig.tick(force=[0, 3, 12.1]).fault.reason is Reason.FORCE


def test_a_contact_is_not_tared_and_tares_do_not_add_up():
    rig = Rig()
    assert tared(rig, [0, 0, 6], [0.5, 0, 0]) == [0] * 6
    assert [tared(rig, [0, 0, force])[2] for force in (2, 4, 6, 10, 1)] == [2, 2, 2, 2, 1]


def test_a_measured_tare_stands_in_for_a_reading_that_is_far_from_it():
    assert tared(Rig(tare=(0, 0, -8)), [0, 0, -10])[2] == -10
    assert tared(Rig(tare=(0, 0, -8)), [0, 0, 0])[2] == -8


def test_the_status_has_the_tared_force_and_the_tools_velocity():
    station = Station("franky", "robot.scene.payload_kg=0.3")
    assert station.status.state.force[2] == pytest.approx(-2.94, abs=0.05)
    station.armed().drive((0, 0.2, 0), 1.0)
    times, places = station.since(station.time - 0.1)
    assert station.status.tare[2] == pytest.approx(-2.94, abs=0.05) and abs(station.status.state.force[2]) < 0.1
    true = (places[-1] - places[0]) / (times[-1] - times[0])
    assert true[1] > 0.09
    np.testing.assert_allclose(station.status.velocity[:3], true, atol=0.005)


def test_a_driver_that_is_unavailable_says_why_and_cannot_be_armed():
    station = Station("crisp").armed()
    station.driver.unavailable = "Start its controller."
    status = station.say("arm")
    assert (status.mode, str(status.fault)) == (Mode.HOLDING, "Start its controller.")
    assert station.say("arm").mode is Mode.HOLDING and station.time - station.status.state.stamp < 0.04
    station.driver.unavailable = None
    station.armed()


def test_keep_alive_keeps_a_target_in_force_but_only_in_its_own_epoch():
    station = Station("franky").armed()
    target, epoch = station.drive((0, 0.1, 0), 0.1), station.status.epoch
    for _ in range(20):
        station.bridge.keep_alive(epoch)
        station.sleep(0.1)
    np.testing.assert_allclose(station.status.command, target, atol=1e-9)
    for _ in range(6):
        station.bridge.keep_alive(epoch - 1)
        station.sleep(0.1)
    assert station.status.fault.reason is Reason.SILENT_POLICY


@pytest.mark.parametrize("kept_alive", [False, True])
def test_a_joint_velocity_lasts_for_one_and_a_half_actions(kept_alive):
    station = Station("franky", *VELOCITIES).armed()
    start, epoch = station.status.command[6], station.status.epoch
    station.bridge.act(epoch, 0.2 * np.eye(7)[6])
    for _ in range(48):
        station.sleep(0.01)
        if kept_alive:
            station.bridge.keep_alive(epoch)
    assert station.status.command[6] - start == pytest.approx(0.2 * 0.15, abs=0.0021)


def test_a_cameras_hidden_delay_counts_towards_its_age():
    station = Station("crisp", "robot.cameras.wrist={source: wrist, delay_s: 0.4}").armed()
    frames = station.bridge.report(station.time, True).frames
    assert frames["scene"].stamp - frames["wrist"].stamp == pytest.approx(0.4)
    station.arm.fail("wrist")
    station.sleep(0.15)
    assert station.status.fault.reason is Reason.STALE_FRAME
    with pytest.raises(InputError, match=r"frame_timeout is 0.5.*wrist.delay_s"):
        Bridge(robot_config("robot.cameras.wrist={source: wrist, delay_s: 0.5}"), Silent)


def counted(rig, action, seconds):
    """The limits that held back the last of several equal actions."""
    rig.run(action, seconds)
    before = rig.supervisor.counts
    rig.tick(action)
    after = rig.supervisor.counts
    assert after.actions == before.actions + 1
    return [
        (kind, limit)
        for kind in ("scaled", "blocked")
        for limit, count in getattr(after, kind).items()
        if count > getattr(before, kind).get(limit, 0)
    ]


def test_a_limit_that_scales_or_blocks_a_pose_is_counted():
    rig = Rig(box_high=(0.55, 0.3, 0.6), max_rotation=0.1).armed()
    assert counted(rig, pose((0.51, 0.0, 0.3)), 0.3) == []
    assert counted(rig, pose((0.51, 0.03, 0.3)), 0.1) == [("scaled", "speed")]
    assert counted(rig, pose((0.6, 0.03, 0.3)), 1.0) == [("blocked", "box")]
    assert counted(rig, pose((0.55, 0.03, 0.3), (0, 0, 0.5)), 1.0) == [("blocked", "rotation")]
    rig.blocked = True
    assert counted(rig, pose((0.4, 0.03, 0.3)), 1.0) == [("blocked", "lead")]


def test_a_limit_that_scales_or_blocks_the_joints_is_counted():
    rig, wrist = Rig(Space.JOINT_VELOCITY, max_rotation=0.3).armed(), np.eye(7)[6]
    assert counted(rig, 0.1 * wrist, 0.1) == []
    assert counted(rig, 0.4 * np.eye(7)[0], 0.1) == [("scaled", "speed")]
    assert counted(rig, 0.4 * wrist + 0.01 * np.eye(7)[3], 2.0) == [("blocked", "rotation")]
    rig = Rig(Space.JOINT_VELOCITY, start=np.append(HOME[:6], 2.7), max_rotation=3.0).armed()
    assert counted(rig, 0.4 * wrist, 1.0) == [("blocked", "joint_range")]
