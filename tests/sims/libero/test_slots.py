"""Slots that share a process and a task."""

import gc
import sys
import weakref

import numpy as np
import pytest

from vla_rl.contracts import Episode, Verdict
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.suites import scene_of, suite_tasks
from vla_rl_sims.osc.config import CAMERAS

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
    from vla_rl_sims.osc.world import SceneCache

    monkeypatch.setattr("vla_rl_sims.osc.world.SCENE_CACHE", SceneCache())  # apart from the other tests' worlds
    loaded = {}
    for each, task in ((staying, 0), (roaming, 1), (roaming, 2), (roaming, 1), (roaming, 3)):
        each.reset(Episode("libero_object", task, "val", 0))
        assert loaded.setdefault(task, weakref.ref(each.simulation))() is each.simulation
    assert [task for task, simulation in loaded.items() if simulation()] == [0, 1, 3]
    staying.close()
    roaming.close()
    assert not any(simulation() for simulation in loaded.values())


def test_the_tasks_of_a_scene_count_as_one_and_a_finished_one_is_dropped(blind, monkeypatch):
    first, second = blind(kept_tasks=1, physics="lean"), blind(kept_tasks=1, physics="lean")
    from vla_rl_sims.osc.world import SceneCache

    monkeypatch.setattr("vla_rl_sims.osc.world.SCENE_CACHE", SceneCache())
    loaded = {}
    for task in (0, 1, 0):
        first.reset(Episode("libero_goal", task, "val", 0))
        assert loaded.setdefault(task, weakref.ref(first.simulation))() is first.simulation
    second.reset(Episode("libero_object", 0, "val", 0))
    assert loaded[1]() is not None, "an episode runs in its scene"
    first.finish()
    second.reset(Episode("libero_object", 0, "val", 1))
    assert loaded[1]() is None


def test_tasks_share_their_looks_where_their_scenes_are_named_alike(blind):
    world, xmls, names = blind(physics="lean"), [], []
    chosen = {"libero_spatial": (0, 9), "libero_object": (0, 1), "libero_10": (0, 2), "libero_90": (18, 22, 50)}
    for suite, tasks in chosen.items():
        for task in tasks:
            world.reset(Episode(suite, task, "val", 0))
            xmls.append(world.simulation.xml)
            names.append(scene_of(suite, suite_tasks(suite)[task]))
    assert [xmls.index(xml) for xml in xmls] == [names.index(name) for name in names] == [0, 0, 2, 3, 4, 5, 5, 7, 4]


def test_shared_meshes_and_textures_draw_what_a_tasks_own_would():
    world = LiberoConfig(renderer="fast", physics="lean", image_size=96, workers=0, kept_tasks=1).make_world()
    from vla_rl_sims.osc.simulation import compile_model
    from vla_rl_sims.rendering.textured import TexturedRenderer

    for task in (22, 19, 18):  # another scene with some of the same objects, and then a task of the same scene
        world.reset(Episode("libero_90", task, "val", 0))
    world.act(np.ones(7))
    import mujoco

    model = compile_model(world.simulation.xml)
    model.body_pos, model.body_quat, model.site_rgba = world.simulation.edited
    data, renderer = mujoco.MjData(model), TexturedRenderer(model, groups=(1, 2))
    data.qpos = world.running.sample.before
    mujoco.mj_forward(model, data)
    for role, camera in CAMERAS.items():
        own = renderer.draw(renderer.capture(data), model.camera(camera).id, 96, 96)
        assert np.array_equal(world.observe()[0][role], own)
    world.close()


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
    assert broken.act(np.ones(7)) == Verdict.DIVERGED
    np.testing.assert_equal(broken.robot_state(), before)
    assert sound.act(np.ones(7)) == Verdict.GOING
