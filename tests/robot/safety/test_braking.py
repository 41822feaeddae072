"""The first moments of a hold on a tool that moves."""

import numpy as np
import pytest

from tests.robot.safety.rig import Rig, pose
from vla_rl_robot.safety import Mode


def ahead(target=(0.6, -0.1, 0.4), **settings):
    """A rig whose command has come to rest ahead of its blocked tool, on every axis."""
    rig = Rig(**settings).armed()
    rig.blocked = True
    rig.run(pose(target), 0.6, dt=0.05)
    return rig


def coasted(rig, **trouble):
    """How far the hold goes with a tool that goes 1 mm further on x, and stays there."""
    rig.place(pose((0.501, 0.0, 0.3)))
    return [rig.tick(dt=0.03, **trouble) for _ in range(8)][-1].command[0] - 0.5


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_measured_a_hold_neither_passes_the_last_command_nor_goes_back_nor_moves_for_long(seed):
    rng = np.random.default_rng(seed)
    rig = ahead(pose()[:3] + rng.normal(0, rng.choice([0.003, 0.1]), 3))
    room = rig.commands[-1][:3] - pose()[:3]
    rig.supervisor.stop()
    np.testing.assert_array_equal(rig.tick().command, pose())
    began, reached = rig.now, np.zeros(3)
    for _ in range(40):
        rig.place(pose(pose()[:3] + rng.uniform(-0.004, 0.004, 3), rng.uniform(-0.1, 0.1, 3)))
        command = rig.tick(pose((0.7, 0.3, 0.6)), rng.uniform(0, 0.02)).command
        way = (command - pose())[:3] * np.sign(room)
        assert (reached <= way + 1e-12).all() and (way <= np.abs(room) + 1e-9).all()
        assert rig.now - began < 0.17 or (way == reached).all()
        np.testing.assert_allclose(command[3:], pose()[3:], atol=1e-12)
        reached = way
    assert reached.any()


@pytest.mark.parametrize(
    ("trouble", "way"),
    [({}, 0.001), ({"force": [0.0, 6.0, 0.0]}, 0.001), ({"force": [-6.0, 0.0, 0.0]}, 0.0), ({"reflex": True}, 0.0)],
    ids=["free", "sliding along a wall", "pressing into a wall", "reflex"],
)
def test_a_hold_goes_with_the_tool_but_not_into_a_force(trouble, way):
    rig = ahead()
    rig.supervisor.stop()
    assert rig.tick(**trouble).mode is not Mode.RUNNING
    assert coasted(rig, **trouble) == pytest.approx(way)


@pytest.mark.parametrize("dt", [-0.01, 0.17])
def test_a_jump_of_the_clock_ends_the_braking(dt):
    rig = ahead()
    rig.supervisor.stop()
    rig.tick()
    rig.tick(dt=dt)
    assert coasted(rig) == 0


@pytest.mark.parametrize(("wall", "lead"), [(0.7, 0.04), (0.545, 0.04), (0.7, 0.01)])
def test_without_a_state_the_command_glides_at_most_8_mm_within_the_box_and_the_lead(wall, lead):
    rig = Rig(box_high=(wall, 0.3, 0.6), translation_lead=lead).armed()
    last = rig.run(pose((0.7, 0.0, 0.3)), 0.5, dt=0.01)[-1, 0]
    measured, first = rig.commands[-2][0], len(rig.commands)
    for _ in range(60):
        rig.tick(stamp=0.0)
    way = np.array(rig.commands[first:])[:, 0]
    assert (np.diff(way) >= 0).all() and last == way[0] < way[-1] <= min(last + 0.008, wall, measured + lead) + 1e-12
    assert len(way) <= 17 + 11 and (way[17:] == way[-1]).all()
