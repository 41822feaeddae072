"""What holds do to an episode, through the environment."""

import numpy as np
import pytest

from tests.robot.safety.station import FAULTS, STIFFNESS, Station, each_law, sinking
from vla_rl.contracts import Episode
from vla_rl.contracts.errors import EpisodeLost
from vla_rl_robot.safety import Reason

EPISODE = Episode("reach", 0, "val", 0)
DOWN = (0, 0, -0.1, 0, 0, 0, -1)


def started(law, *arguments):
    """On the fixed clock, where the actions press on whatever the arm meets."""
    station = Station(law, "robot.suite=reach", "robot.pace.mode=clock", "robot.max_steps=100", *arguments)
    station.env.reset([0], [EPISODE])
    return station


def play(station, action, actions=60):
    """The last step, at the episode's end or after so many actions."""
    for _ in range(actions):
        step = station.env.step([0], np.float32([[action]]))
        if step.terminated[0] or step.truncated[0]:
            break
    return step


@each_law
def test_an_episode_that_the_operator_ends_in_contact_stops_pressing(law):
    station = started(law)
    station.arm.place_obstacle(0.002)
    for _ in range(20):
        assert not play(station, (0, 0, -0.04, 0, 0, 0, -1), 1).terminated[0]
        if (pressed := station.arm.wrench()[2]) > 5:
            break
    station.bridge.say("keep")
    assert play(station, (0, 0, 0, 0, 0, 0, -1), 1).terminated[0] and pressed > 5
    station.sleep(1.0)
    force, place, began = station.arm.wrench()[2], station.arm.tool(), station.time
    station.arm.remove_obstacle()
    station.sleep(2.0)
    assert force < 2.5 and np.linalg.norm(station.since(began)[1] - place, axis=1).max() < 0.005


@pytest.mark.slow
@each_law
def test_with_near_zero_actions_an_unknown_load_does_not_sink(law):
    at_last, at_most = sinking(law, picked_up=True)
    assert at_last < 0.004 and at_most < 0.3 * 9.81 / STIFFNESS[law] + 0.002


@pytest.mark.parametrize(
    ("law", "cause", "reason"),
    [
        ("crisp", lambda station: station.bridge.say("stop"), Reason.STOP),
        ("franky", lambda station: station.arm.push((0, 18, 0)), Reason.FORCE),
        ("franka_ros", lambda station: station.arm.place_obstacle(), Reason.STALL),
        ("franka_ros", lambda station: station.arm.push((0, 12, 0)), Reason.LEAD),
        ("crisp", lambda station: station.arm.fail("reflex"), Reason.REFLEX),
    ],
)
def test_a_hold_that_the_policy_or_a_person_brought_about_fails_the_episode(law, cause, reason):
    station = started(law)
    cause(station)
    step = play(station, DOWN)
    assert step.terminated[0] and not step.rewards.any() and station.status.fault.reason is reason


def test_a_reflex_that_is_told_of_only_after_the_state_fell_silent_fails_the_episode():
    station = started("crisp", "robot.scene.reflex_report=silent")
    station.arm.fail("state")
    due = station.time + 0.5
    station.each_tick = lambda: station.time > due and station.arm.fail("reflex")
    assert play(station, DOWN).terminated[0] and station.status.fault.reason is Reason.REFLEX


def _late(station):
    tick, station.bridge.tick = station.bridge.tick, lambda now: None
    station.sleep(0.3)
    station.bridge.tick = tick


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (lambda station: station.arm.fail("state"), Reason.STALE_STATE),
        (FAULTS["malformed state"].happen, Reason.BAD_STATE),
        (lambda station: station.arm.fail("wrist"), Reason.STALE_FRAME),
        (lambda station: station.sleep(0.6), Reason.SILENT_POLICY),
        (_late, Reason.CLOCK),
        (lambda station: setattr(station.driver, "unavailable", "Nobody listens."), Reason.UNAVAILABLE),
        (lambda station: station.arm.fail("hand"), Reason.GRIPPER),
    ],
)
def test_a_hold_that_is_no_fault_of_the_policy_voids_the_episode(cause, reason):
    station = started("crisp")
    play(station, DOWN, 1)
    cause(station)
    closing = station.status.width > 0.04
    with pytest.raises(EpisodeLost):
        play(station, (0, 0, 0.01, 0, 0, 0, 1 if closing else -1))
    assert station.status.fault.reason is reason


@pytest.mark.parametrize("wait", ["true", "false"])
def test_after_arming_the_reset_waits_for_go(wait):
    station, seen = Station("crisp", "robot.suite=reach", "robot.unattended=false", f"robot.reset.wait={wait}"), []

    def operate():
        if station.time < began + 3:
            seen.append([*station.arm.tool(), station.status.width])
        station.bridge.say("arm" if station.time < began + 3 else "go")

    station.arm.receive("pose", np.array([0.45, 0.1, 0.3, 1, 0, 0, 0]))
    station.sleep(2.0)
    began, station.each_tick = station.time, operate
    station.env.reset([0], [EPISODE])
    assert np.ptp(seen, axis=0).max() < 0.001 and np.linalg.norm(station.arm.tool() - seen[0][:3]) > 0.02
