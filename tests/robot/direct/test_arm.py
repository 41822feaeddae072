"""The whole environment against franka-sim. What the arm did is asked of the simulator, not of the driver."""

import re
import signal
import time

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.direct.rig import HOST, JOINT_VELOCITIES, eventually, script
from vla_rl.contracts.errors import EpisodeLost
from vla_rl_robot.safety import Mode, Reason
from vla_rl_robot.safety.hold import BRAKING_S

pytestmark = [pytest.mark.franky, pytest.mark.slow]
both_spaces = pytest.mark.parametrize("space", [(), JOINT_VELOCITIES], ids=["cartesian", "joints"])
DOWN = (0.0, 0.0, -1.0), (0.0, 0.6, 0.0, -0.3)  # a Cartesian action and a joint velocity that lower the tool


def moved(before, after):
    return after["tool"][:3, 3] - before["tool"][:3, 3]


def lower(operator, simulator, space):
    start = simulator.ask()
    eventually(lambda: moved(start, simulator.ask())[2] < -0.03, lambda: operator.step(*DOWN[bool(space)]))


def test_a_cartesian_delta_moves_and_turns_the_tool_on_the_axes_of_the_base(connect, simulator):
    operator = connect("robot.stiffness.translation=3000", "robot.stiffness.rotation=150")
    operator.begin()
    action = np.array([0.5, -0.3, -0.4, 0.15, -0.25, 0.35])
    operator.step(*action)
    end = simulator.run_for(2000)

    # The joints' friction of 1.1 Nm keeps the springs from their rest.
    np.testing.assert_allclose(moved(simulator.start, end), 0.05 * action[:3], atol=0.004)
    turn = Rotation.from_matrix(end["tool"][:3, :3] @ simulator.start["tool"][:3, :3].T)
    np.testing.assert_allclose(turn.as_rotvec(), 0.5 * action[3:], atol=0.025)
    seen = operator.status().state
    np.testing.assert_allclose(seen.pose[:3], end["tool"][:3, 3], atol=0.002)
    np.testing.assert_allclose(Rotation.from_quat(seen.pose[3:]).as_matrix(), end["tool"][:3, :3], atol=0.01)
    np.testing.assert_allclose(seen.joints, end["joints"], atol=0.02)


def test_deltas_that_are_each_too_small_for_the_joints_friction_add_up(connect, simulator):
    operator = connect("robot.pace.mode=clock")
    operator.begin()
    for _ in range(15):
        operator.step(0.0, 0.02)  # 1 mm, and so 1 N
    assert 0.015 - 0.006 < moved(simulator.start, simulator.run_for(700))[1] < 0.016


def test_joint_velocities_move_each_joint_in_proportion(connect, simulator):
    operator = connect(*JOINT_VELOCITIES)
    operator.begin()
    velocity = np.array([0.3, 0.15, -0.2, -0.1, 0.4, -0.25, 0.5])
    eventually(lambda: simulator.ask()["joints"][6] > 0.2, lambda: operator.step(*velocity))
    operator.step()
    travel = simulator.run_for(1000)["joints"] - simulator.start["joints"]

    share = travel @ velocity / (velocity @ velocity)
    np.testing.assert_allclose(travel, share * velocity, atol=0.045)
    assert (np.sign(travel) == np.sign(velocity)).all()


@both_spaces
def test_wild_actions_cause_no_reflex(connect, simulator, space):
    operator = connect(*space, "robot.pace.mode=clock")
    operator.begin()
    random, furthest = np.random.default_rng(0), 0.0
    for _ in range(25):
        action = random.choice([-1.0, 1.0], operator.env.spec.action.size)
        for _ in range(random.integers(1, 4)):
            assert not operator.step(*action[:-1], gripper=action[-1]).terminated[0], operator.status().fault
        furthest = max(furthest, np.abs(simulator.ask()["joints"] - simulator.start["joints"]).max())
    assert furthest > 0.05
    assert not simulator.ask()["reflex"]


@pytest.mark.parametrize("space", ["cartesian", "joint"])
def test_the_simulator_answers_a_command_that_was_not_limited_with_a_reflex(simulator, space, capfd):
    assert script("unlimited.py", HOST, space) is True
    assert re.search("(velocity|tau_J_range)_violation", capfd.readouterr().err)


def test_the_hand_grasps_an_object_of_unknown_width_and_lets_it_go(connect, simulator):
    operator = connect()
    operator.begin()
    eventually(lambda: operator.step(gripper=1.0).observation.state["finger_pos"][0, 0] < 0.02)
    assert operator.status().width == pytest.approx(0.03)
    assert simulator.ask()["grasped"]
    eventually(lambda: operator.step(gripper=-1.0).observation.state["finger_pos"][0, 0] > 0.039)
    assert not simulator.ask()["grasped"]


@both_spaces
def test_a_stop_holds_the_arm_and_the_hand(connect, simulator, space):
    operator = connect(*space)
    operator.begin()
    lower(operator, simulator, space)
    operator.say("stop")
    stopped = operator.sees(Mode.HOLDING)
    assert operator.step(*DOWN[bool(space)], gripper=1.0).terminated[0]
    eventually(lambda: operator.status().time > stopped.time + BRAKING_S)
    held = operator.status().command
    end = simulator.run_for(1000)

    np.testing.assert_array_equal(operator.status().command, held)
    if space:  # the hold first goes with the joints, at no more than the default 0.5 rad/s
        assert np.abs(held - stopped.command).max() <= 0.5 * BRAKING_S + 1e-9
        np.testing.assert_allclose(end["joints"], held, atol=0.02)
    else:  # the hold first goes with the tool, at no more than the default 0.1 m/s
        assert np.linalg.norm(held[:3] - stopped.command[:3]) <= 0.1 * BRAKING_S + 1e-9
        np.testing.assert_allclose(end["tool"][:3, 3], held[:3], atol=0.01)
    assert end["width"] == 0.08


def test_nothing_is_commanded_before_arming(connect, simulator):
    operator = connect()
    report = operator.status()
    operator.env.client.bridge.tell("act", report.epoch, np.array([0.5, 0, 0.4, 1, 0, 0, 0]), True)
    operator.say("stop")
    eventually(lambda: operator.status().state.stamp > report.time + 0.5)
    end = simulator.ask()
    assert (end["torques"], end["width"]) == (0, 0.08)
    np.testing.assert_allclose(end["joints"], simulator.start["joints"], atol=1e-4)


def test_nothing_is_commanded_in_a_dry_run(connect, simulator):
    operator = connect("robot.safety.dry_run=true")
    operator.begin()
    for _ in range(8):
        operator.step(1.0, 1.0, -1.0, gripper=1.0)
    operator.env.close()
    end = simulator.ask()
    assert (end["torques"], end["width"]) == (0, 0.08)
    np.testing.assert_allclose(end["joints"], simulator.start["joints"], atol=1e-4)


@both_spaces
def test_a_reflex_needs_recovery_and_arming_and_control_resumes_where_the_arm_is(connect, simulator, space, capfd):
    operator = connect(*space)
    operator.begin()
    lower(operator, simulator, space)
    simulator.ask("collide")
    assert operator.sees(Mode.REFLEX).state.reflex
    assert operator.step().terminated[0]
    operator.say("arm")
    asked = operator.status().time
    eventually(lambda: operator.status().state.stamp > asked + 0.3)
    stopped = simulator.ask()
    assert operator.status().mode is Mode.REFLEX and stopped["reflex"]
    assert "The arm: libfranka: Move command aborted" in capfd.readouterr().err

    operator.say("recover")
    operator.sees(Mode.HOLDING)
    simulator.ask("guide", 0.05, 0, 0, 0, 0, 0, 0)  # a person leads the arm away
    eventually(lambda: operator.status().state.joints[0] > stopped["joints"][0] + 0.049)
    guided = simulator.ask()
    assert not guided["reflex"] and guided["torques"] == stopped["torques"]

    operator.begin()
    np.testing.assert_allclose(moved(guided, simulator.run_for(500)), 0, atol=0.004)
    lower(operator, simulator, space)


def test_the_external_force_holds_the_arm(connect, simulator):
    operator = connect()
    operator.begin()
    simulator.ask("force", 3, -4, 26, 0.5, 1, -2)
    report = operator.sees(Mode.HOLDING)
    assert report.fault.reason is Reason.FORCE
    np.testing.assert_allclose([report.state.force, report.state.torque], [[3, -4, 26], [0.5, 1, -2]], atol=0.2)


@pytest.mark.parametrize("cut", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_lost_connection_voids_the_episode_and_the_bridge_still_ends_by_itself(connect, simulator, cut):
    operator = connect("robot.safety.state_timeout=3")
    operator.begin()
    lower(operator, simulator, ())
    simulator.process.send_signal(cut)
    with pytest.raises(EpisodeLost, match=r"The arm's state is .* old|Hand has fallen silent"):
        eventually(lambda: operator.step().terminated[0])
    eventually(lambda: operator.status().state.stamp < time.monotonic() - 3)
    operator.env.close()
    assert operator.env.client.bridge.process.returncode == 0


def test_a_hand_that_falls_silent_holds_the_arm(connect, simulator):
    operator = connect()
    operator.begin()
    simulator.ask("unplug")
    held = operator.sees(Mode.HOLDING)
    assert held.fault.reason is Reason.UNAVAILABLE and "Hand has fallen silent" in str(held.fault)
    eventually(lambda: operator.status().state.stamp > held.time)


def test_the_task_s_stiffness_is_set_for_each_of_the_base_s_axes(connect, simulator):
    """At 10 N/m the spring cannot overcome the joints' friction."""
    operator = connect("robot.compliance.task.translation=[3000,10,3000]")
    operator.begin()
    eventually(lambda: not operator.status().settling)
    start = simulator.run_for(700)
    operator.step(0.4, 0.4)
    x, y, _ = moved(start, simulator.run_for(1500))
    assert x > 0.015 and abs(y) < 0.005


def test_recovering_in_a_plain_hold_leaves_the_spring_on(connect, simulator):
    operator = connect()
    operator.begin()
    operator.say("stop")
    operator.sees(Mode.HOLDING)
    operator.say("recover")
    assert not simulator.run_for(500)["finished"]


def test_closing_hands_the_arm_back_without_a_reflex(connect, simulator):
    operator = connect()
    operator.begin()
    lower(operator, simulator, ())
    operator.env.close()
    assert operator.env.client.bridge.process.returncode == 0
    assert simulator.ask()["finished"]
