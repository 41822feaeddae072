"""Every transition of the supervisor."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import OLDEST_PYTHON
from tests.robot.safety.rig import HOME, Rig, angles, pose
from vla_rl_robot.safety import Fault, Mode, Reason, Space

AWAY = pose((0.6, 0.1, 0.4), (0.0, 0.0, 0.5))
UNUSABLE = [
    (Reason.STALE_STATE, {"stamp": 99.0}),
    (Reason.STALE_STATE, {"stamp": 1.7e9}),
    (Reason.STALE_STATE, {"stamp": np.nan}),
    (Reason.STALE_STATE, {"stamp": None}),
    (Reason.BAD_STATE, {"pose": np.full(7, np.nan)}),
    (Reason.BAD_STATE, {"pose": np.zeros(7)}),
    (Reason.BAD_STATE, {"pose": pose((500.0, 0.0, 300.0))}),
    (Reason.BAD_STATE, {"joints": np.zeros(9)}),
]
SURROUNDINGS = [
    (Reason.BAD_STATE, {"force": None}),
    (Reason.BAD_STATE, {"force": [0.0, np.nan, 0.0]}),
    (Reason.FORCE, {"force": [9.0, -9.0, 9.0]}),
    (Reason.FORCE, {"torque": [0.0, 3.0, -3.0]}),
    (Reason.UNAVAILABLE, {"trouble": Fault(Reason.UNAVAILABLE, "Nobody listens.")}),
    (Reason.STALE_FRAME, {"frames": {"wrist": 99.0}}),
    (Reason.STALE_FRAME, {"frames": {}}),
]
BAD_ACTIONS = [
    AWAY[:6],
    AWAY[None],
    AWAY * np.nan,
    AWAY + 0j,
    np.zeros(7),
    np.full(7, 1e308),
    "forward",
    [1, [2, 3]],
    {},
]
WHILE_RUNNING = [
    *((Reason.BAD_ACTION, {"action": action}) for action in BAD_ACTIONS),
    (Reason.CLOCK, {"dt": 0.26}),
    (Reason.CLOCK, {"dt": -0.01}),
    (Reason.JOINT_LIMIT, {"joints": np.append(HOME[:6], 2.8)}),
    (Reason.JOINT_LIMIT, {"joints": np.append(-2.8, HOME[1:])}),
]


def pressing(**settings):
    """A running rig whose command is well ahead of its blocked arm."""
    rig = Rig(cameras=("wrist",), **settings).armed()
    rig.blocked = True
    rig.run(AWAY, 0.3, dt=0.1)
    return rig


def test_nothing_is_sent_until_the_operator_arms():
    rig = Rig()
    for decision in (rig.tick(AWAY), rig.supervisor.tick(rig.now, None, AWAY)):
        assert decision.mode is Mode.DISARMED and decision.preview is decision.command is None
        assert not decision.live and not decision.recover
    rig.supervisor.arm()
    decision = rig.tick(AWAY)
    assert decision.live and decision.clear_queue and decision.fault is None
    np.testing.assert_allclose(rig.run(None, 0.3)[-1], pose(), atol=1e-12)  # the earlier action is not acted on
    assert not rig.tick(AWAY).clear_queue


@pytest.mark.parametrize(("reason", "trouble"), SURROUNDINGS + WHILE_RUNNING)
def test_a_fault_holds_the_measured_pose_until_arming(reason, trouble):
    rig = pressing()
    decision = rig.tick(**{"action": AWAY, **trouble})
    assert (decision.mode, decision.fault.reason, decision.clear_queue) == (Mode.HOLDING, reason, True)
    later = rig.tick(AWAY)
    assert (later.mode, later.fault.reason, later.clear_queue, later.live) == (Mode.HOLDING, reason, False, False)
    np.testing.assert_array_equal([decision.command, later.command], [pose(), pose()])
    np.testing.assert_allclose(rig.armed().run(None, 0.1)[-1], pose(), atol=1e-12)  # the old target is forgotten


@pytest.mark.parametrize(("reason", "trouble"), UNUSABLE + SURROUNDINGS)
def test_arming_is_refused_during_a_fault_and_is_not_remembered(reason, trouble):
    rig = Rig(cameras=("wrist",))
    rig.supervisor.arm()
    decision = rig.tick(**trouble)
    assert (decision.mode, decision.fault.reason, decision.command) == (Mode.DISARMED, reason, None)
    assert rig.tick().mode is Mode.DISARMED


@pytest.mark.parametrize(("reason", "trouble"), UNUSABLE)
def test_without_a_usable_state_the_command_freezes_until_one_comes(reason, trouble):
    rig = pressing()
    last = rig.commands[-1]
    for _ in range(3):
        decision = rig.tick(AWAY, **trouble)
        assert (decision.mode, decision.fault.reason) == (Mode.HOLDING, reason)
        np.testing.assert_array_equal(decision.command, last)
    np.testing.assert_array_equal(rig.tick(AWAY).command, pose())


def test_a_lost_state_or_clock_freezes_the_command():
    for now in (100.4, np.nan):
        rig = pressing()
        decision = rig.supervisor.tick(now, None, AWAY)
        assert decision.fault.reason is Reason.STALE_STATE
        np.testing.assert_array_equal(decision.command, rig.commands[-1])


def test_the_command_waits_for_a_state_that_is_overdue_but_not_for_one_that_is_always_old():
    waiting, late = Rig().armed(), Rig().armed()
    stamp = waiting.now
    for _ in range(19):
        assert waiting.tick(AWAY, stamp=stamp).live and late.tick(AWAY, stamp=late.now - 0.15).live
    moved = [np.linalg.norm(rig.commands[-1][:3] - pose()[:3]) for rig in (waiting, late)]
    assert moved[0] <= 0.06 * 0.1 and moved[1] == pytest.approx((0.19 - 0.07) * 0.1, abs=1e-4)


def test_no_action_is_awaited_after_arming_or_a_rest():
    rig = Rig().armed()
    rig.run(None, 2.0, dt=0.1)
    rig.run(AWAY, 0.2)
    rig.supervisor.rest()
    rig.run(None, 2.0, dt=0.1)


def test_a_silent_policy_is_held_at_its_deadline():
    rig = Rig().armed()
    rig.run(AWAY, 1.0, dt=0.1)
    rig.run(None, 0.49, dt=0.07)
    decision = rig.tick(dt=0.02)
    assert decision.fault.reason is Reason.SILENT_POLICY and "robot.safety.policy_timeout" in str(decision.fault)


@pytest.mark.parametrize("order", [("stop", "arm"), ("arm", "stop")])
def test_a_stop_beats_arming_on_the_same_tick(order):
    for rig, mode in ((pressing(), Mode.HOLDING), (Rig(), Mode.DISARMED)):
        for request in order:
            getattr(rig.supervisor, request)()
        assert rig.tick(AWAY).mode is rig.tick(AWAY).mode is mode


def test_arming_a_running_arm_changes_nothing():
    rig, twin = pressing(), pressing()
    rig.supervisor.arm()
    np.testing.assert_array_equal(rig.tick(AWAY).command, twin.tick(AWAY).command)


@pytest.mark.parametrize("space", Space)
def test_a_hold_does_not_follow_a_sagging_arm(space):
    rig = Rig(space).armed()
    held = rig.measured.copy()
    rig.supervisor.stop("Ctrl-C")
    decision = rig.tick()
    assert (decision.fault.reason, str(decision.fault)) == (Reason.STOP, "Stopped by Ctrl-C.")
    for _ in range(10):
        rig.measured[2] -= 0.01  # in place, which also spoils the last command's array
        rig.supervisor.stop()
        np.testing.assert_array_equal(rig.tick().command, held)


def test_a_push_causes_a_hold_and_a_further_push_drags_it():
    rig = Rig().armed()
    rig.place(pushed := pose((0.5, 0.05, 0.3)))
    decision = rig.tick(pose())
    assert decision.fault.reason is Reason.LEAD
    np.testing.assert_array_equal(decision.command, pushed)
    rig.place(pose((0.5, 0.2, 0.3), (0.0, 0.0, 1.0)))
    for command in (rig.tick().command, rig.tick().command):
        np.testing.assert_allclose(command[:3], (0.5, 0.16, 0.3))
        assert angles(command, pose(turn=(0.0, 0.0, 0.75))) < 1e-9


def test_a_joint_near_its_stop_may_be_led_back_but_no_further():
    rig = Rig()
    rig.joints = np.append(HOME[:6], 2.85)
    rig.armed()
    modes = [rig.tick(AWAY, joints=np.append(HOME[:6], angle)).mode for angle in (2.851, 2.81, 2.85)]
    assert modes == [Mode.RUNNING, Mode.RUNNING, Mode.HOLDING]


def test_a_tap_may_pass_but_not_a_force_that_lasts_or_is_large_or_that_the_command_presses_into():
    def held_after(forces, rig):
        return [rig.tick(AWAY, force=[0.0, 0.0, force]).live for force in forces].count(True)

    def moving():
        rig = Rig().armed()
        rig.run(AWAY, 0.3)
        return rig

    assert held_after([18] * 4 + [5] + [18] * 4, moving()) == 9
    assert held_after([16] * 9, moving()) in (5, 6)
    assert held_after([19], moving()) == held_after([16], pressing()) == held_after([16], Rig().armed()) == 0


def test_the_force_limit_is_waived_only_by_its_own_setting():
    assert pressing().tick(AWAY, force=[0.0, 0.0, 14.9], torque=[3.9, 0.0, 0.0]).live
    rig = pressing(waive_force_limit=True)
    assert rig.tick(AWAY, force=None).live and rig.tick(AWAY, force=[0.0, 0.0, 500.0], torque=[50.0, 0.0, 0.0]).live


@pytest.mark.parametrize("before", [Mode.DISARMED, Mode.RUNNING, Mode.HOLDING])
def test_a_reflex_needs_recovery_and_then_arming(before):
    rig = Rig() if before is Mode.DISARMED else pressing()
    if before is Mode.HOLDING:
        rig.supervisor.stop()
    assert rig.tick().mode is before
    rig.supervisor.recover()  # too early to be a decision about this reflex
    decision = rig.tick(AWAY, reflex=True)
    assert (decision.mode, decision.fault.reason) == (Mode.REFLEX, Reason.REFLEX)
    assert decision.clear_queue and not decision.recover
    rig.supervisor.arm()
    assert rig.tick(AWAY).mode is Mode.REFLEX  # even though the arm no longer reports it

    rig.place(moved := pose((0.4, 0.2, 0.2)))
    for _ in range(2):  # an attempt that fails can be repeated
        rig.supervisor.recover()
        first, second = rig.tick(reflex=True), rig.tick(reflex=True)
        assert first.recover and not second.recover and second.mode is Mode.RECOVERING
    assert rig.tick(stamp=0.0).mode is Mode.RECOVERING
    rig.supervisor.arm()
    decision = rig.tick(AWAY)
    if before is Mode.DISARMED:
        assert decision.mode is Mode.DISARMED and not rig.commands
    else:
        assert decision.mode is Mode.HOLDING
        np.testing.assert_array_equal(decision.command, moved)
    assert not rig.tick(AWAY).live
    rig.armed()


@pytest.mark.parametrize("before", [Mode.DISARMED, Mode.HOLDING])
def test_recovery_is_tried_in_any_hold_though_the_state_is_silent(before):
    rig = Rig() if before is Mode.DISARMED else Rig().armed()
    assert rig.tick(stamp=0.0).mode is before
    for _ in range(2):
        rig.supervisor.recover()
        assert [rig.tick(stamp=0.0).recover for _ in range(3)] == [True, False, False]
    assert rig.tick().mode is before
    rig.armed().supervisor.recover()
    decision = rig.tick()
    assert decision.live and not decision.recover


def test_a_silent_state_that_turns_out_to_be_a_reflex_counts_as_one():
    rig = pressing()
    assert not rig.tick(stamp=0.0).fault.reason.fails_episode
    decision = rig.tick(stamp=0.0, reflex=True)
    assert (decision.mode, decision.fault.reason, decision.fault.reason.fails_episode) == (
        Mode.REFLEX,
        Reason.REFLEX,
        True,
    )


def test_an_arm_that_was_guided_while_no_controller_ran_is_armed_where_it_is():
    rig = Rig().armed()
    rig.blocked = True
    rig.supervisor.stop()
    rig.tick()
    rig.place(guided := pose((0.5, 0.02, 0.28)))
    for _ in range(100):
        rig.tick(following=False)
    rig.supervisor.arm()
    assert rig.tick(following=False).live
    rig.run(guided, 0.1)
    rig.supervisor.rest()
    np.testing.assert_allclose(rig.run(None, 0.3)[-1], guided, atol=1e-12)  # the gap was not taken for a load's sag


def test_an_arm_that_was_guided_after_its_last_state_in_a_reflex_is_held_where_it_recovers():
    rig = Rig().armed()
    rig.tick(reflex=True)
    rig.supervisor.recover()
    rig.tick(reflex=True)
    rig.place(guided := pose((0.5, 0.02, 0.28)))
    np.testing.assert_array_equal(rig.tick().command, guided)


def test_a_stop_cancels_recovery():
    rig = pressing()
    assert rig.tick(reflex=True, pose=None).mode is Mode.REFLEX
    rig.supervisor.recover()
    assert rig.tick(reflex=True).mode is Mode.RECOVERING
    rig.supervisor.stop()
    rig.supervisor.recover()
    decision = rig.tick()
    assert decision.mode is Mode.REFLEX and not decision.recover


def test_a_dry_run_shows_the_same_commands_and_sends_nothing():
    dry, real = pressing(dry_run=True), pressing()
    for request, reflex in (("arm", False), ("stop", False), ("arm", True), ("recover", True)):
        for rig in (dry, real):
            getattr(rig.supervisor, request)()
        shown, sent = dry.tick(AWAY, reflex=reflex), real.tick(AWAY, reflex=reflex)
        np.testing.assert_array_equal(shown.preview, sent.command)
        assert shown.mode is sent.mode and not shown.live and not shown.recover
    assert sent.recover and not dry.commands


SCRIPT = """
import sys
import numpy as np
from vla_rl_robot.safety import ArmState, SafetyConfig, Space, Supervisor

assert sys.version_info[:2] == (3, 8)
pose, joints, actions = {pose}, {joints}, {actions}
for space, action in zip(Space, actions):
    supervisor = Supervisor(SafetyConfig(), space)
    supervisor.arm()
    for tick in range(21):
        now = tick / 50
        decision = supervisor.tick(now, ArmState(now, pose, joints, np.zeros(3)), action)
    print(*decision.command)
    assert supervisor.tick(now, ArmState(now, pose, joints, np.zeros(3)), [np.nan] * 7).clear_queue
"""


@pytest.mark.oldest
def test_python_3_8_with_numpy_alone_gives_the_same_commands():
    actions = [AWAY.tolist(), (HOME + 0.1).tolist(), [0.1] * 7]
    rigs = [Rig(space).armed() for space in Space]
    start = rigs[1].pose
    rigs[0] = Rig(start=start).armed()
    root = Path(__file__).parents[3]
    script = SCRIPT.format(pose=start.tolist(), joints=HOME.tolist(), actions=actions)
    path = {"PYTHONPATH": f"{root}:{root / 'real_robot'}"}
    there = subprocess.run([OLDEST_PYTHON, "-B", "-c", script], env=path, capture_output=True, text=True, timeout=60)
    assert there.returncode == 0, there.stderr
    for rig in rigs:
        rig.blocked = True
    here = [rig.run(action, 0.4)[-1] for rig, action in zip(rigs, actions, strict=True)]
    np.testing.assert_allclose(np.loadtxt(there.stdout.splitlines()), here, atol=1e-9)


def test_without_a_state_the_hold_falls_silent_and_then_takes_up_the_arm_where_it_is():
    rig = Rig().armed()
    sent = [rig.tick(stamp=0.0).command is not None for _ in range(30)]
    assert sent == [True] * 10 + [False] * 20
    rig.place(AWAY)  # guided by hand, while its controller was down
    np.testing.assert_allclose(rig.tick().command, AWAY)
