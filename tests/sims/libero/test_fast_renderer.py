"""`sim.renderer=fast` against MuJoCo's OpenGL, at 256 px."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.libero_rendering import Comparison, moments
from vla_rl.contracts import Episode

pytestmark = [pytest.mark.libero, pytest.mark.slow]

# A task of each suite, and an object that it is about. The last has a stove, which reflects and glows.
TASKS = {
    ("libero_spatial", 0): "akita_black_bowl_1_main",
    ("libero_object", 0): "alphabet_soup_1_main",
    ("libero_10", 0): "basket_1_main",
    ("libero_90", 86): "yellow_book_1_main",
    ("libero_goal", 7): "flat_stove_1_main",
}


@pytest.fixture(scope="module", params=TASKS, ids=lambda task: task[0])
def task(request, world):
    """Both renderers, their frames along an episode, its last poses, and the name of its object."""
    world.reset(Episode(*request.param, "test", 0))
    both = Comparison(world.simulation, 256)
    yield both, [pair for data in moments(world) for pair in both.pairs(data)], world.posed(), TASKS[request.param]
    both.opengl.close()


def test_every_frame_is_close_to_opengls(task):
    _, pairs, _, _ = task
    assert min(pair.psnr for pair in pairs) >= 30


def test_every_objects_mask_overlaps_opengls(task):
    both, pairs, _, name = task
    overlaps = [pair.overlaps(both.model) for pair in pairs]
    assert {name, "robot0_base"} <= set(overlaps[0])
    assert min(min(each.values()) for each in overlaps) >= 0.9


def test_the_masks_would_catch_a_deleted_object(task, monkeypatch):
    both, pairs, data, name = task
    model, snapshot = both.model, both.fast.capture(data)
    snapshot.colours[np.flatnonzero(model.body_rootid[model.geom_bodyid] == model.body(name).id), 3] = 0
    monkeypatch.setattr(both.fast, "capture", lambda _: snapshot)
    without = replace(pairs[-2], fast_geoms=both.segment_fast(data)[0])
    assert without.overlaps(model)[name] == 0


@pytest.mark.parametrize("task", [("libero_goal", 7)], indirect=True, ids=["libero_goal"])
def test_the_stove_glows_as_in_opengl(task):
    both, pairs, data, _ = task
    glow = both.model.site("flat_stove_1_burner").rgba
    off, glow[3] = glow[3], 1
    lit, dark = both.pairs(data)[0], pairs[-2]
    glow[3] = off
    expected, ours = (
        np.abs(getattr(lit, renderer) - getattr(dark, renderer).astype(int)).max(axis=2) > 40
        for renderer in ("opengl", "fast")
    )
    assert expected.sum() > 100
    assert (expected & ours).sum() / (expected | ours).sum() > 0.9
