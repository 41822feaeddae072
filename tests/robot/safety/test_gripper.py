"""The hand's goals, on the virtual Franka's hand and, for what that never does, on a scripted one."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.robot.safety.station import Station
from vla_rl_robot.driver import GoalStatus
from vla_rl_robot.gripper import Gripper, GripperConfig
from vla_rl_robot.safety import Mode, Reason

HANDS = ("robot.scene.hand=goals", "robot.scene.hand=crisp_adapter")
PEG = "robot.suite=insert"  # which starts in the hand


def grip(station, close, seconds=3.0):
    """For how long the hand was busy."""
    began = station.time
    station.bridge.grip(station.status.epoch, close)
    while station.status.gripping and station.time < began + seconds:
        station.sleep(0.01)
    return station.time - began


@pytest.mark.parametrize("hand", HANDS)
def test_gripping_lasts_for_the_stroke_and_no_longer(hand):
    station = Station("crisp", hand).armed()
    assert grip(station, False) == 0 and not station.goals()
    for close in (True, False):
        assert 0.75 < grip(station, close) < 0.95  # 80 mm at 0.1 m/s
        assert station.status.width == pytest.approx(0.0 if close else 0.08, abs=0.002)
        assert not station.status.holds_object
    assert station.goals() == [True, False]


@pytest.mark.parametrize("hand", HANDS)
def test_a_policy_that_changes_its_mind_during_a_stroke_gets_its_last_wish(hand):
    station = Station("crisp", hand).armed()
    for close in (True, False, True, False, True):
        grip(station, close, seconds=0.5)
    station.sleep(3.0)
    sent = [time for time, kind, _ in station.sent if kind in ("goal", "grip")]
    assert station.status.width < 0.002 and station.status.mode is Mode.RUNNING
    assert all(later - earlier > 0.75 for earlier, later in pairwise(sent))


@pytest.mark.parametrize("hand", HANDS)
def test_a_held_object_is_neither_grasped_again_nor_dropped_by_a_rest_a_hold_or_arming(hand):
    station = Station("crisp", hand, PEG).armed()
    width = station.status.width
    for end in (station.bridge.rest, lambda: station.say("stop"), lambda: station.arm.fail("reflex")):
        station.drive((0, 0, 0.005), 0.5, close=True)
        end()
        station.sleep(0.3)
        station.say("recover")
        station.sleep(0.3)
        station.armed()
    assert station.status.holds_object and station.status.width == pytest.approx(width, abs=0.001)
    assert not station.goals()
    grip(station, False)
    assert not station.status.holds_object and station.status.width > 0.07


def test_a_goal_under_way_finishes_in_a_hold_and_a_wish_that_waits_is_dropped():
    station = Station("crisp").armed()
    grip(station, True, seconds=0.1)
    grip(station, False, seconds=0.1)
    station.say("stop")
    assert grip(station, False) == 0
    station.sleep(1.0)
    station.armed().sleep(1.0)
    assert station.goals() == [True] and station.status.width < 0.002


def test_a_hand_that_refuses_is_tried_three_times_and_then_holds_the_arm():
    station = Station("crisp").armed()
    station.arm.fail("hand")
    grip(station, True)
    fault = station.status.fault
    assert station.goals() == [True] * 3 and fault.reason is Reason.GRIPPER and not fault.reason.fails_episode
    assert "The hand refused the command" in str(fault)
    station.arm.mend()
    grip(station.armed(), True)
    assert station.status.width < 0.002


def test_the_default_force_is_the_least_that_the_hand_can_apply():
    station = Station("crisp").armed()
    grip(station, True, seconds=0.1)
    assert [value[3] for _, kind, value in station.sent if kind == "goal"] == [30]


class Scripted:
    """A hand whose width and result the test sets."""

    def __init__(self, width, results=True):
        self.time, self.goals, self.faults = 0.0, [], []
        self.driver = SimpleNamespace(width=width, goal=GoalStatus.UNKNOWN, goal_error="", grip=self._grip)
        self.gripper, self._results = Gripper(GripperConfig(), self.driver), results

    def _grip(self, close):
        self.goals.append((round(self.time, 2), close))
        self.driver.goal = GoalStatus.ACTIVE if self._results else GoalStatus.UNKNOWN

    def run(self, seconds, want=None, **hand):
        vars(self.driver).update(hand)
        if want is not None:
            self.gripper.want(want)
        for _ in range(round(100 * seconds)):
            self.time += 0.01
            if fault := self.gripper.tick(self.time):
                self.faults.append(fault)
            self.gripper.send(self.time)
        return self.gripper


@pytest.mark.parametrize("results", [True, False])
def test_gripping_ends_soon_after_the_fingers_meet_an_object_even_before_any_result(results):
    hand = Scripted(0.08, results)
    assert hand.run(0.1, want=True).busy and not hand.gripper.holds_object
    assert hand.run(0.1, width=0.04).busy
    assert not hand.run(0.07).busy and hand.gripper.holds_object


@pytest.mark.parametrize("result", [GoalStatus.FAILED, GoalStatus.ACTIVE], ids=["fails", "hangs"])
def test_a_grasp_that_goes_wrong_on_an_object_is_reported_and_never_repeated(result):
    hand = Scripted(0.08)
    hand.run(0.1, want=True)
    hand.run(4.0, width=0.04, goal=result)
    assert [fault.reason for fault in hand.faults] == [Reason.GRIPPER]
    assert hand.run(3.0, want=True).holds_object and len(hand.goals) == 1


def test_an_object_as_wide_as_the_open_hand_is_grasped_once_and_released():
    hand = Scripted(0.08)
    hand.run(0.1, want=True)
    assert hand.run(2.0, width=0.076, goal=GoalStatus.SUCCEEDED).holds_object
    hand.run(0.1, want=False)
    assert not hand.run(2.0, width=0.08, goal=GoalStatus.SUCCEEDED).holds_object
    assert [close for _, close in hand.goals] == [True, False] and not hand.faults


def test_a_goal_that_is_ignored_without_a_word_is_sent_again():
    hand = Scripted(0.08, results=False)
    hand.run(1.0, want=True)
    assert not hand.run(3.0, width=0.0).busy and len(hand.goals) == 2 and not hand.faults
    hand.run(4.0, want=False)
    assert len(hand.goals) == 5 and "its fingers stayed at 0.000 m, 3 times" in str(*hand.faults)


def test_commands_keep_their_interval_however_fast_the_hand_is():
    hand = Scripted(0.08)
    hand.run(0.05, want=True)
    hand.run(0.05, width=0.0, goal=GoalStatus.SUCCEEDED)
    hand.run(1.0, want=False)
    assert hand.goals[1][0] - hand.goals[0][0] == pytest.approx(0.5, abs=0.011)


def test_a_hand_that_is_found_half_closed_counts_as_holding_and_one_that_was_opened_by_hand_grasps_again():
    hand = Scripted(0.04)
    assert hand.run(1.0, want=True).holds_object and not hand.goals
    hand.run(0.1, width=0.08)
    hand.run(0.5, width=0.03, goal=GoalStatus.SUCCEEDED)
    hand.run(0.5, width=0.08)
    assert [close for _, close in hand.goals] == [True, True]
