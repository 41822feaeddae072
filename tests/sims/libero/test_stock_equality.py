"""Our frames and states against LIBERO's own wrapper, with hard resets and a drawing after every action."""

import numpy as np
import pytest

from vla_rl.contracts import Episode
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.reference import run_stock

pytestmark = [pytest.mark.libero, pytest.mark.slow]

CONFIG = LiberoConfig(image_size=64)


def wiggle(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 7)).astype(np.float32)


def first_row(observation):
    parts = observation.images, observation.state
    return [{name: values[0] for name, values in part.items()} for part in parts]


def push_drawer_shut(world, episode):
    """The actions of a scripted success: tilt the hand so that it clears the cabinet's top, then push."""
    world.reset(episode)
    actions = []
    for waypoint, tilt, count in (((0.0, 0.03, 1.12), -0.4, 16), ((0.0, -0.4, 1.08), 0.0, 30)):
        for _ in range(count):
            error = waypoint - world.simulation.robot_state()["eef_pos"]
            actions.append([*np.clip(error / 0.03, -1, 1), tilt, 0, 0, 1])
            if world.act(np.float32(actions[-1])):
                return np.float32(actions)
    pytest.fail("The script did not shut the drawer.")


@pytest.mark.parametrize(
    "episode",
    [
        Episode("libero_object", 0, "test", 7),  # sensitive to the solver's warm start
        Episode("libero_90", 39, "train", 10**12),  # a lit stove, whose glow and pose live in the model
    ],
    ids=lambda episode: episode.suite,
)
def test_a_soft_reset_and_every_action_after_it_equal_stock(world, episode):
    actions = wiggle(3)
    stock = run_stock(CONFIG, episode, actions)
    world.reset(Episode(episode.suite, episode.task, "val", 1))
    for action in wiggle(3, seed=1):
        world.act(action)

    world.reset(episode)
    assert stock.differences(0, *world.observe()) == []
    for steps, action in enumerate(actions, start=1):
        world.act(action)
        assert stock.differences(steps, *world.observe()) == []
    data = world.simulation.data
    assert np.array_equal(np.r_[data.time, data.qpos, data.qvel], stock.final_state)
    assert len(stock.differences(2, *world.observe())) == 6, "one action changes every camera and field"


def test_chunks_equal_stock_up_to_a_success_in_the_middle_of_one(world):
    episode = Episode("libero_90", 0, "test", 0)
    script = push_drawer_shut(world, episode)
    chunk = next(size for size in (10, 9, 8, 7) if len(script) % size)
    actions = np.concatenate([script, wiggle(-len(script) % chunk)])
    stock = run_stock(CONFIG, episode, actions)
    assert stock.success and len(stock.observations) == len(script) + 1

    with LiberoConfig(suite="libero_90", image_size=64, workers=0).open() as env:
        assert stock.differences(0, *first_row(env.reset([0], [episode]))) == []
        steps = 0
        for part in actions.reshape(-1, 1, chunk, 7):
            step = env.step([0], part)
            steps += step.steps[0]
            assert stock.differences(steps, *first_row(step.observation)) == []
    assert steps == len(script) and step.steps[0] < chunk
    assert step.success[0] and step.terminated[0] and step.rewards.sum() == 1
