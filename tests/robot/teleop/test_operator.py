import numpy as np
import pytest

from vla_rl_robot.driver import Twist
from vla_rl_robot.teleop.operator import OperatorInput


def steps(person, said, until, period=0.1):
    """The motion at each action's time, if `said` is (time, word)."""
    times = np.arange(1, round(until / period) + 1) * period
    for now in times:
        person.update(now, [word for time, word in said if now - period < time <= now])
        yield person.motion


@pytest.mark.parametrize(("delay", "rate"), [(0.25, 30), (0.5, 12), (0.66, 25)])  # Linux's console, macOS, X11
def test_a_held_key_keeps_control_through_the_terminal_s_repeat_delay(delay, rate):
    times = [0.05, *np.arange(0.05 + delay, 2, 1 / rate)]
    motions = list(steps(OperatorInput(0.02), [(time, "forward") for time in times], until=4))
    assert all(each is not None for each in motions[:20])
    assert all(each[0] > 0 for each in motions[8:20])
    assert all(each is None or not each.any() for each in motions[22:])
    assert motions[29] is None


@pytest.mark.parametrize("period", [0.1, 0.3, 1.0])
def test_a_tap_moves_for_two_actions_at_most(period):
    motions = list(steps(OperatorInput(0.02, period), [(0.05, "down")], until=4, period=period))
    assert [each[2] for each in motions if each is not None and each.any()] == [-0.4, -0.4]


def test_a_tap_that_is_heard_early_in_a_slow_action_still_moves_the_next():
    person = OperatorInput(0.02, period_s=0.5)
    person.update(0.01, ["up"])
    person.update(0.5, [])
    assert np.any(person.motion)


def test_a_takeover_lasts_until_it_is_handed_back_however_often_its_key_repeats():
    said = [(0.05, "takeover"), (0.55, "takeover"), (1.05, "left"), (9.95, "handback")]
    motions = list(steps(OperatorInput(0.02), said, until=11))
    assert [each is not None for each in motions] == [True] * 99 + [False] * 11
    assert sum(each.any() for each in motions[:99]) == 2


def test_a_person_s_grasp_stays_while_the_policy_moves_the_arm_and_until_it_agrees():
    person = OperatorInput(0.02)
    person.update(0.0, ["gripper"])
    assert person.in_control
    assert not np.any(person.motion)
    assert person.gripper(True) == (True, True)  # a plan from before the takeover cannot agree
    person.update(30.0, [])
    assert not person.in_control
    assert [person.gripper(wish) for wish in (False, None, False)] == [(True, True)] * 3
    assert [person.gripper(wish) for wish in (True, None, False)] == [(True, False), (True, False), (False, False)]


@pytest.mark.parametrize("release", [lambda person: person.update(6.0, ["handback"]), OperatorInput.reset])
def test_handing_back_and_a_new_episode_give_the_policy_the_gripper(release):
    person = OperatorInput(0.02)
    person.update(0.0, ["takeover", "close"])
    release(person)
    assert person.gripper(None) == (True, False)
    assert person.gripper(False) == (False, False)


def test_the_policy_cannot_drop_what_is_held_while_a_person_moves_the_arm():
    person = OperatorInput(0.02)
    assert person.gripper(True) == (True, False)
    person.update(0.0, ["up"])
    assert person.gripper(False) == (True, True)


def test_between_episodes_each_gripper_word_is_given_once():
    person = OperatorInput(0.02)
    person.closed = True
    person.update(0.0, ["gripper", "go"])
    assert (person.take_grip(), person.take_grip(), person.said) == (False, None, ["go"])


def test_a_stick_that_passes_its_centre_keeps_control_and_one_that_is_let_go_does_not():
    person, control = OperatorInput(0.02), []
    for step, value in enumerate([0.5, 0.01, -0.5, 0, 0, 0, 0]):
        person.update(step / 10, [], Twist(step / 10, np.eye(6)[0] * value))
        control.append(None if person.motion is None else person.motion[0])
    assert control == [0.5, 0, -0.5, 0, 0, None, None]


@pytest.mark.parametrize("twist", [Twist(0.7, np.ones(6)), Twist(1.0, np.full(6, np.nan))])
def test_a_twist_that_is_old_or_not_finite_does_not_steer(twist):
    person = OperatorInput(0.02)
    person.update(1.0, [], twist, twist)
    assert person.motion is None


def test_a_device_s_full_travel_is_the_speed_limit_and_has_no_second_dead_zone():
    person = OperatorInput(0.02, fastest=np.array([0.2, 0.2, 0.2, 0.1, 0.1, 0.1]))
    person.update(0.0, [], None, Twist(0.0, np.array([1, 0, 0, 0, 0, -0.01])))
    assert person.motion == pytest.approx([0.2, 0, 0, 0, 0, -0.001])
