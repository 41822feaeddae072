"""`sim.shift=layout`."""

import numpy as np
import pytest

from vla_rl.contracts import Episode

pytestmark = [pytest.mark.libero, pytest.mark.slow]


def places(world, episode):
    world.reset(episode)
    return {name: world.posed().xpos[body].copy() for name, body in world.simulation.objects.items()}


def touching(world):
    model = world.simulation.model
    return {frozenset(pair) for pair in model.body_rootid[model.geom_bodyid[world.simulation.loop.contacts]].tolist()}


def test_objects_trade_places_by_the_episode_alone_and_a_replay_fails(blind):
    usual, shifted = blind(physics="lean"), blind(physics="lean", shift="layout")
    episode = Episode("libero_object", 5, "val", 0)
    before, after = places(usual, episode), places(shifted, episode)
    nearest = {name: min(before, key=lambda other: np.linalg.norm(before[other] - at)) for name, at in after.items()}
    assert nearest["tomato_sauce_1"] != "tomato_sauce_1"
    another = places(shifted, Episode("libero_object", 5, "val", 1))
    assert np.linalg.norm(another["milk_1"] - after["milk_1"]) > 0.01
    np.testing.assert_equal(places(shifted, episode), after)
    for _ in range(120):
        action = usual.expert_action(0.0)
        assert not shifted.act(action)
        if usual.act(action):
            return
    pytest.fail("The replayed actions solve nothing.")


@pytest.mark.parametrize(
    ("suite", "task", "together", "staying"),
    [
        ("libero_spatial", 0, ["akita_black_bowl_1", "akita_black_bowl_2", "plate_1"], []),  # between the plate and
        ("libero_spatial", 1, ["akita_black_bowl_1", "glazed_rim_porcelain_ramekin_1"], []),  # next to the ramekin
        ("libero_spatial", 2, [], ["akita_black_bowl_1"]),  # from table center
        ("libero_spatial", 3, ["akita_black_bowl_1", "cookies_1"], ["akita_black_bowl_2"]),  # on the cookie box
        ("libero_10", 4, ["plate_1", "plate_2"], []),  # the left plate, the right plate
        ("libero_10", 6, [], ["plate_1"]),  # to the right of the plate, which is a region of the table
        ("libero_90", 58, [], []),  # an uneven table
    ],
)
def test_the_instruction_stays_true_and_nothing_collides(blind, suite, task, together, staying):
    usual, shifted = blind(physics="lean"), blind(physics="lean", shift="layout")
    for index in range(2):
        episode = Episode(suite, task, "test", index)
        before, contacts = places(usual, episode), touching(usual)
        moves = {name: place - before[name] for name, place in places(shifted, episode).items()}
        assert touching(shifted) == contacts and not shifted.simulation.solved()
        assert max(np.linalg.norm(move) for move in moves.values()) > 0.025
        assert all(abs(move[2]) < 0.006 for move in moves.values())
        assert all(np.linalg.norm(moves[name]) < 0.002 for name in staying)
        for name in together:
            assert np.linalg.norm(moves[name]) > 0.025 and np.linalg.norm(moves[name] - moves[together[0]]) < 0.005


def test_the_named_object_moves_on_a_crowded_table_too(blind):
    usual, shifted = blind(physics="lean"), blind(physics="lean", shift="layout")
    for index in range(6):
        episode = Episode("libero_goal", 3, "test", index)
        before, after = (places(world, episode)["akita_black_bowl_1"] for world in (usual, shifted))
        assert np.linalg.norm(after - before) > 0.025
