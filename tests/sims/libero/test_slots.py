"""Slots that share a process and a task."""

import gc
import sys
import weakref

import numpy as np
import pytest

from vla_rl.contracts import Episode, Verdict

pytestmark = [pytest.mark.libero, pytest.mark.slow]


def test_each_slot_has_its_own_stove(blind):
    lit, dark = blind(), blind()
    for each in lit, dark:
        each.reset(Episode("libero_goal", 7, "test", 0))
    lit.simulation.data.joint("flat_stove_1_button").qpos = 1.0
    for _ in range(2):
        assert (lit.act(np.zeros(7)), dark.act(np.zeros(7))) == (Verdict.SUCCESS, Verdict.GOING)
    assert [each.simulation.model.site("flat_stove_1_burner").rgba[3] > 0 for each in (lit, dark)] == [True, False]


def test_a_process_keeps_its_latest_tasks_and_those_in_use(blind, monkeypatch):
    staying, roaming = blind(kept_tasks=3, physics="lean"), blind(kept_tasks=3, physics="lean")
    from vla_rl_sims.osc.scene import Shelf

    monkeypatch.setattr("vla_rl_sims.osc.world.SHELF", Shelf())  # apart from the other tests' worlds
    loaded = {}
    for each, task in ((staying, 0), (roaming, 1), (roaming, 2), (roaming, 1), (roaming, 3)):
        each.reset(Episode("libero_object", task, "val", 0))
        assert loaded.setdefault(task, weakref.ref(each.simulation))() is each.simulation
    assert [task for task, simulation in loaded.items() if simulation()] == [0, 1, 3]
    staying.close()
    roaming.close()
    assert not any(simulation() for simulation in loaded.values())


def test_resets_leave_nothing_behind(blind):
    world = blind(physics="lean")
    counts = []
    for first in (0, 20, 40):
        for index in range(first, first + 20):
            world.reset(Episode("libero_object", 0, "train", index))
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[2] - counts[1] < 100


@pytest.mark.parametrize("physics", ["exact", "lean"])
def test_divergence_fails_the_episode_and_spares_the_others(blind, physics, monkeypatch, tmp_path):
    """MuJoCo resets a scene that diverges, which puts every object inside the basket."""
    monkeypatch.chdir(tmp_path)  # for MuJoCo's log
    broken, sound = blind(physics=physics), blind(physics=physics)
    for each in broken, sound:
        each.reset(Episode("libero_object", 0, "val", 0))
    before = broken.robot_state()
    broken.simulation.data.qvel[0] = 1e11
    with pytest.warns(UserWarning, match="diverged"):
        assert broken.act(np.ones(7)) == Verdict.FAILURE
    np.testing.assert_equal(broken.robot_state(), before)
    assert sound.act(np.ones(7)) == Verdict.GOING
