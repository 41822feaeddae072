import colorsys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from vla_rl.contracts import Episode
from vla_rl_sims.tabletop import TabletopConfig
from vla_rl_sims.tabletop.scene import plain_model
from vla_rl_sims.tabletop.suites import CUBES, PLACES, SUITES

HUES = {"red": 0, "yellow": 55, "green": 120, "blue": 230, "purple": 280}  # degrees on the colour wheel


def episodes(count, suite="pick_place", **settings):
    """One world, at the start of each of so many episodes."""
    world = TabletopConfig(suite=suite, **settings).make_world()
    for index in range(count):
        world.reset(Episode(suite, index % len(SUITES[suite].instructions), "val", index))
        yield world


def hsv(model, name):
    return np.array(colorsys.rgb_to_hsv(*model.geom(name).rgba[:3])) * [360, 1, 1]


def degrees_apart(one, other):
    return abs((one - other + 180) % 360 - 180)


def strangeness(world):
    """How far each feature of the picture is from the plain one, as read from the model that draws it."""
    model, plain = world.model, plain_model("pick_place")
    found = {f"{name} hue": degrees_apart(hsv(model, name)[0], hsv(plain, name)[0]) for name in (*HUES, "table")}
    found |= {f"{name} dullness": hsv(plain, name)[2] - hsv(model, name)[2] for name in (*HUES, "table")}
    found["dimness"] = (plain.light_diffuse - model.light_diffuse).mean()
    found["ambient"] = model.vis.headlight.ambient[0]
    for role in ("scene", "wrist"):
        ours, theirs = (Rotation.from_quat(each.camera(role).quat, scalar_first=True) for each in (model, plain))
        found[f"{role} turn"] = (ours * theirs.inv()).magnitude()
        found[f"{role} move"] = np.linalg.norm(model.camera(role).pos - plain.camera(role).pos)
    found["lamp turn"] = np.linalg.norm(world.variation.light_turn)
    assert 1e-9 < np.arccos(model.light_dir[0] @ plain.light_dir[0]) <= found["lamp turn"] + 1e-9
    return found


@pytest.mark.slow
def test_every_feature_of_the_vision_shift_lies_beyond_all_that_randomise_draws():
    usual = list(map(strangeness, episodes(300, randomise=True)))
    shifted = list(map(strangeness, episodes(300, randomise=True, shift="vision")))
    for name in usual[0]:
        assert max(each[name] for each in usual) < min(each[name] for each in shifted), name


@pytest.mark.parametrize("settings", [{"randomise": True}, {"shift": "vision"}], ids=str)
def test_colours_keep_their_names(settings):
    for world in episodes(200, **settings):
        for name in (*CUBES, *PLACES):
            hue, saturation, value = hsv(world.model, name)
            assert degrees_apart(hue, HUES[name]) < 20 and saturation > 0.5 and value > 0.5, name


def spots(world):
    cubes = world.data.qpos[9:].reshape(-1, 7)[:, :2] if world.model.nq > 16 else np.empty((0, 2))  # not the peg
    return np.concatenate([cubes, world.data.mocap_pos[:, :2]])


@pytest.mark.parametrize("suite", SUITES)
def test_the_layout_shift_puts_every_prop_where_none_ever_starts_and_in_view(suite):
    usual = np.concatenate(list(map(spots, episodes(200, suite, randomise=True))))
    for world in episodes(50, suite, shift="layout"):
        beyond = np.maximum(usual.min(axis=0) - spots(world), spots(world) - usual.max(axis=0))
        assert (beyond.max(axis=1) >= 0.01).all()
        world.observe()
        shown = world.renderer.surfaces(world.data, world.model.camera("scene").id, 64, 64)[1]
        bodies = set(world.model.geom_bodyid[shown[shown >= 0]])
        assert bodies >= set(range(world.model.body("right_finger").id + 1, world.model.nbody))


def test_the_language_shift_rewords_every_task_and_keeps_its_name_and_its_colours_in_order():
    known = {text for suite in SUITES.values() for text in suite.instructions}
    for suite in SUITES:
        usual, shifted = (TabletopConfig(suite=suite, shift=shift).spec().tasks for shift in (None, "language"))
        assert not known & {task.instruction for task in shifted}
        for one, other in zip(usual, shifted, strict=True):
            colours = [[word for word in task.instruction.split() if word in HUES] for task in (one, other)]
            assert one.name == other.name and colours[0] == colours[1]


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("settings", [{"shift": "layout"}, {"shift": "vision", "randomise": True}], ids=str)
def test_the_expert_still_solves_the_tasks(suite, settings):
    limit = SUITES[suite].max_steps
    worlds = episodes(24, suite, **settings)
    assert sum(any(world.act(world.expert_action(0.0)) for _ in range(limit)) for world in worlds) >= 22
