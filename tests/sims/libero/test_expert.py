"""The scripted expert of `libero_object`, and its labels."""

import numpy as np
import pytest

from vla_rl.contracts import Episode, InputError

pytestmark = [pytest.mark.libero, pytest.mark.slow]


def solves(world, imperfection=0.0, limit=200):
    return any(world.act(world.expert_action(imperfection)) for _ in range(limit))


@pytest.mark.parametrize("task", range(10))
def test_the_expert_solves_the_task_and_a_shifted_layout_of_it(blind, task):
    usual, shifted = blind(physics="lean"), blind(physics="lean", shift="layout")
    usual.reset(Episode("libero_object", task, "val", 0))
    assert solves(usual, limit=120)
    assert any(shifted.reset(Episode("libero_object", task, "val", index)) or solves(shifted) for index in range(2))


def test_the_expert_recovers_when_the_object_is_knocked_from_its_hand(blind):
    world = blind(physics="lean")
    world.reset(Episode("libero_object", 5, "val", 1))
    can = world.simulation.data.joint("tomato_sauce_1_joint0")
    start = can.qpos.copy()
    assert not solves(world, 1.0, limit=50) and can.qpos[2] > start[2] + 0.05
    can.qpos[:], can.qvel[:] = start, 0
    assert solves(world, 1.0)


def test_landmarks_are_the_named_object_and_the_basket(blind):
    world = blind(physics="lean")
    world.reset(Episode("libero_object", 6, "val", 0))
    data = world.simulation.data
    expected = [data.joint(f"{name}_1_joint0").qpos[:2] for name in ("butter", "basket")]
    landmarks = world.landmarks()
    assert landmarks[:, :2] == pytest.approx(np.array(expected), abs=0.015)
    assert abs(landmarks[0, 3]) < 0.1 and np.isnan(landmarks[1, 3])
    solves(world, limit=55)  # in the hand
    assert world.landmarks()[0, :3] == pytest.approx(world.robot_state()["eef_pos"], abs=0.015)


def test_other_suites_have_no_expert(blind):
    world = blind(physics="lean")
    world.reset(Episode("libero_goal", 8, "val", 0))
    for ask in (world.landmarks, lambda: world.expert_action(0.0)):
        with pytest.raises(InputError, match=r"sim\.suite=libero_object"):
            ask()
