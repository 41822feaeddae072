"""The first moments of a hold on a tool that moves."""

import numpy as np
import pytest

from tests.robot.safety.rig import Rig, pose
from vla_rl_robot.safety import Mode

PRESSED = {"force": [30.0, 0.0, 0.0]}


def ahead(target=(0.6, -0.1, 0.4)):
    """A rig whose last command leads its tool on every axis."""
    rig = Rig(cameras=("wrist",)).armed()
    rig.blocked = True
    rig.run(pose(target), 0.6, dt=0.1)
    return rig


def coasted(rig):
    """How far the hold goes with a tool that goes 1 mm further on x."""
    rig.place(pose((0.501, 0.0, 0.3)))
    return rig.tick(dt=0.02).command[0] - 0.5


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_measured_a_hold_neither_leads_the_tool_nor_passes_the_last_command_nor_goes_back(seed):
    rng = np.random.default_rng(seed)
    rig = ahead(pose()[:3] + rng.normal(0, rng.choice([0.003, 0.1]), 3))
    room = rig.commands[-1][:3] - pose()[:3]
    rig.supervisor.stop()
    np.testing.assert_array_equal(rig.tick().command, pose())
    began, reached, furthest = rig.now, np.zeros(3), np.zeros(3)
    for _ in range(40):
        offset, dt = rng.uniform(-0.01, 0.01, 3), rng.uniform(0, 0.02)
        rig.place(pose(pose()[:3] + offset, rng.uniform(-0.1, 0.1, 3)))
        command = rig.tick(pose((0.7, 0.3, 0.6)), dt).command
        way, furthest = (command - pose())[:3] * np.sign(room), np.maximum(furthest, offset * np.sign(room))
        assert (reached <= way + 1e-12).all() and (way <= np.minimum(furthest, np.abs(room)) + 1e-12).all()
        assert np.linalg.norm(way - reached) <= 0.1 * dt * (rig.now - began < 0.15) + 1e-12
        np.testing.assert_array_equal(command[3:], pose()[3:])
        reached = way
    assert reached.any()


@pytest.mark.parametrize(
    ("stop", "trouble", "way"),
    [
        (True, {}, 0.001),
        (False, {"frames": {}}, 0.001),
        (False, {"action": "forward"}, 0.001),
        (False, PRESSED, 0.0),
        (True, PRESSED, 0.0),
        (False, {"dt": 0.3}, 0.0),
        (False, {"joints": np.full(7, 2.85)}, 0.0),
    ],
)
def test_only_a_tool_that_nothing_hinders_is_followed(stop, trouble, way):
    rig = ahead()
    if stop:
        rig.supervisor.stop()
    assert rig.tick(**trouble).mode is Mode.HOLDING
    assert coasted(rig) == pytest.approx(way)


@pytest.mark.parametrize("trouble", [PRESSED, {"reflex": True}, {"dt": -0.01}, {"dt": 0.15}])
def test_a_force_a_reflex_or_a_jump_of_the_clock_ends_the_braking(trouble):
    rig = ahead()
    rig.supervisor.stop()
    rig.tick()
    rig.tick(**trouble)
    assert coasted(rig) == 0


def test_a_springy_arm_does_not_swing_back():
    """3 kg on 650 N/m and 40 N s/m, seen 20 ms late."""
    rig, speed, places, speeds = Rig().armed(), 0.0, [0.5] * 3, []
    rig.blocked = True
    for tick in range(160):
        if tick == 100:
            rig.supervisor.stop()
        rig.place(pose((places[-3], 0.0, 0.3)))
        target, place = rig.tick(pose((0.7, 0.0, 0.3))).command[0], places[-1]
        for _ in range(10):
            speed += 0.001 * (650 * (target - place) - 40 * speed) / 3
            place += 0.001 * speed
        places.append(place)
        speeds.append(speed)
    assert speeds[99] == pytest.approx(0.1, abs=0.002) and min(speeds[100:]) > -0.02
    assert np.abs(speeds[120:]).max() < 0.01
