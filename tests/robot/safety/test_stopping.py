"""Stops, contacts and loads on the virtual Franka, under each controller's law and with the default limits."""

from dataclasses import astuple

import numpy as np
import pytest

from tests.robot.safety.station import FAULTS, STIFFNESS, Station, each_law, pressing, stopping
from vla_rl_robot.safety import Mode, Reason

DOWN, SIDEWAYS, UP = (0.0, 0.0, -1.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)
LOADED = "robot.scene.payload_kg=0.3"
LATE = "robot.scene.delay_s=0.1"
LIKE_A_STOP = "end of an episode", "bad action", "driver unavailable", "too much torque", "joint near its stop"


@each_law
@pytest.mark.parametrize("fault", [name for name in FAULTS if name not in (*LIKE_A_STOP, "dead bridge")])
def test_on_every_fault_the_command_rests_within_200_ms_and_the_tool_comes_back_under_3_mm(law, fault):
    found = stopping(law, fault, direction=DOWN)  # the arm is heaviest that way, and so swings most
    assert found.reason is FAULTS[fault].reason and found.speed > 0.05
    assert found.command_s <= 0.2 and found.back < FAULTS[fault].back


def test_the_other_faults_and_a_rest_brake_exactly_as_a_stop_does():
    stop = stopping("crisp", "stop", direction=DOWN)
    for fault in LIKE_A_STOP:
        found = stopping("crisp", fault, direction=DOWN)
        assert found.reason is FAULTS[fault].reason
        assert astuple(found)[1:] == pytest.approx(astuple(stop)[1:], abs=1e-6)


@each_law
@pytest.mark.parametrize(("direction", "setting"), [(SIDEWAYS, LATE), (UP, LOADED), (DOWN, LOADED)])
@pytest.mark.parametrize("fault", ["stop", "silent state"])
def test_a_delay_or_a_load_does_not_make_the_tool_come_back(law, fault, direction, setting):
    found = stopping(law, fault, setting, direction=direction)
    assert found.command_s <= 0.2 and found.back < 0.003


@pytest.mark.parametrize("law", ["crisp", "franky"])
@pytest.mark.parametrize("fault", ["stop", "state"])
def test_joint_commands_stop_without_coming_back(law, fault):
    station = Station(law, "robot.action.space=joint", "robot.action.mode=velocity").armed()
    station.repeat(-0.5 * np.eye(7)[1], 0.8)
    began, velocity = station.time, station.status.velocity[:3]
    station.bridge.say("stop") if fault == "stop" else station.arm.fail("state")
    station.repeat(-0.5 * np.eye(7)[1], 1.0)
    station.sleep(1.0)
    way = station.since(began)[1] @ velocity / np.linalg.norm(velocity)
    assert station.status.mode is Mode.HOLDING and np.linalg.norm(velocity) > 0.05
    assert (np.maximum.accumulate(way) - way).max() < 0.003


@each_law
def test_a_dead_bridge_leaves_at_most_the_lead_to_travel(law):
    assert 0.005 < stopping(law, "dead bridge").travel < 0.04


@each_law
@pytest.mark.parametrize(
    ("direction", "speed", "settings"),
    [(DOWN, 0.015, ()), (SIDEWAYS, 0.1, ()), (UP, 0.1, ()), (DOWN, 0.1, (LOADED,)), (UP, 0.015, (LOADED, LATE))],
)
def test_an_episode_that_ends_in_contact_stops_pressing_and_does_not_lunge(law, direction, speed, settings):
    found = pressing(law, speed, *settings, direction=direction)
    assert found.most > 3 and found.left < min(5, found.most / 3) and found.lunge < 0.005


def test_under_serl_s_law_a_softer_spring_meets_a_wall_at_full_speed_without_a_reflex():
    assert pressing("serl", 0.1, LATE).reason is Reason.REFLEX
    found = pressing("serl", 0.1, "robot.compliance.task.translation=1500", LATE)
    assert found.reason is Reason.FORCE and found.left < 5 and found.lunge < 0.005


@each_law
def test_under_every_law_a_steady_press_ends_in_a_hold_and_not_in_a_reflex(law):
    station = Station(law).armed()
    station.arm.place_obstacle(0.002, DOWN)
    start, epoch = station.status.command, station.status.epoch
    for step in range(80):
        station.bridge.act(epoch, start - 0.002 * step * np.eye(7)[2])
        station.sleep(0.1)
    reachable = STIFFNESS[law] * 0.8 * 0.04 > 15
    assert station.status.fault.reason is (Reason.FORCE if reachable else Reason.STALL) and not station.arm.reflexes
    assert np.linalg.norm(station.arm.wrench()[:3]) < 5


def test_a_press_that_is_brief_or_slides_is_no_stall():
    station = Station("crisp").armed()
    station.arm.place_obstacle(0.0, DOWN)
    target = station.drive((0, 0, -0.03), 2.5)
    for _ in range(40):
        target = target + 0.0005 * np.eye(7)[1]
        station.repeat(target, 0.1)
    assert station.status.mode is Mode.RUNNING and station.arm.wrench()[2] > 10


@each_law
@pytest.mark.parametrize("picked_up", [False, True])
def test_a_loaded_arm_sags_once_and_no_rest_hold_or_arming_lowers_it_further(law, picked_up):
    station = Station(law, *(() if picked_up else (LOADED,)))
    start = station.arm.tool()[2]
    station.armed().arm.set_payload(0.3)
    for cycle in range(10):
        station.sleep(0.3)
        station.drive((0, 0.01 * (-1) ** cycle, 1e-5), 0.4)
        station.bridge.rest() if cycle % 2 else station.say("stop")
        station.sleep(0.3)
        assert station.status.fault is None or station.status.fault.reason is Reason.STOP
        station.armed()
    assert start - station.arm.tool()[2] < 0.3 * 9.81 / STIFFNESS[law] + 0.002


@each_law
def test_an_unknown_load_trips_nothing(law):
    station = Station(law).armed()
    station.arm.set_payload(0.3)
    for step in ((0, 0, 0.08), (0, 0.08, -0.08), (0, 0, 0)):
        station.drive(step, 4.0)
    assert station.status.mode is Mode.RUNNING


def test_an_arm_that_has_put_its_load_down_does_not_rise_at_rest():
    station = Station("franka_ros").armed()
    station.arm.set_payload(0.3)
    station.sleep(2.5)
    station.arm.set_payload(0.0)
    station.drive((0, 0, -0.03), 0.5)
    station.bridge.rest()
    began = station.time
    station.sleep(2.0)
    heights = station.since(began)[1][:, 2]
    assert heights[-1] - heights.min() < 0.003


def test_a_resting_arm_that_is_pushed_beyond_the_lead_is_held():
    station = Station("franka_ros").armed()
    station.arm.push((0.0, 10.0, 0.0))
    station.sleep(1.0)
    assert station.status.fault.reason is Reason.LEAD


@pytest.mark.parametrize("report", ["mode", "silent", "frozen"])
def test_after_a_reflex_the_arm_stays_where_it_was_guided(report):
    station = Station("crisp", f"robot.scene.reflex_report={report}").armed()
    station.drive((0, 0.1, 0), 0.5)
    station.arm.fail("reflex")
    station.sleep(0.5)
    assert station.status.fault.reason is Reason.REFLEX and station.say("arm").mode is Mode.REFLEX
    station.arm.guide((0.0, -0.08, 0.05))
    station.sleep(0.3)
    guided, began = station.arm.tool(), station.time
    station.say("recover")
    station.sleep(0.5)
    station.armed().sleep(1.0)
    assert np.linalg.norm(station.since(began)[1] - guided, axis=1).max() < 0.002


@pytest.mark.parametrize("law", ["serl", "crisp", "franky"])
def test_a_stiffer_spring_waits_until_the_command_is_back_on_the_tool(law):
    stiffness = "robot.compliance.task.translation=200", "robot.compliance.reset.translation=2000"
    station = Station(law, *stiffness).armed()
    station.bridge.set_phase("task")
    station.sleep(1.0)
    station.arm.place_obstacle(0.0, SIDEWAYS)
    station.drive((0, 0.03, 0), 1.5)
    before, forces = abs(station.arm.wrench()[1]), []
    station.bridge.set_phase("reset")
    assert station.status.settling
    for _ in range(50):
        station.sleep(0.03)
        forces.append(abs(station.arm.wrench()[1]))
    assert max(forces) < before + 0.1 and forces[-1] < 2 and not station.status.settling
    assert [value.translation for _, kind, value in station.sent if kind == "stiffness"] == [200, 2000]


def test_a_change_of_stiffness_keeps_a_loaded_tool_at_its_height():
    stiffness = "robot.compliance.task.translation=200", "robot.compliance.reset.translation=2000"
    station, heights = Station("crisp", *stiffness).armed(), []
    station.arm.set_payload(0.3)
    for phase in ("task", "reset", "task", "reset"):
        station.bridge.set_phase(phase)
        station.sleep(3.0)
        heights.append(station.arm.tool()[2])
    assert np.ptp(heights) < 0.003  # the sag itself changes by 13 mm
