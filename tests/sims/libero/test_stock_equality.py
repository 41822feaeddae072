"""Our frames and states against LIBERO's own wrapper, with hard resets and a drawing after every action."""

from dataclasses import replace

import numpy as np
import pytest

from tests.sims.libero.reference import run_stock
from vla_rl.contracts import Episode
from vla_rl_sims.libero import LiberoConfig

pytestmark = [pytest.mark.libero, pytest.mark.slow]

CONFIG, BLIND = LiberoConfig(image_size=64), LiberoConfig(renderer="none")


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
            error = waypoint - world.robot_state()["eef_pos"]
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
    assert all(np.array_equal(getattr(data, name), stock.states[-1][name]) for name in ("qpos", "qvel"))
    assert len(stock.differences(2, *world.observe())) == 6, "one action changes every camera and field"


def test_chunks_equal_stock_up_to_a_success_in_the_middle_of_one(blind):
    episode = Episode("libero_90", 0, "test", 0)
    script = push_drawer_shut(blind(), episode)
    chunk = next(size for size in (10, 9, 8, 7) if len(script) % size)
    actions = np.concatenate([script, wiggle(-len(script) % chunk)])
    stock = run_stock(BLIND, episode, actions)
    assert stock.success and len(stock.observations) == len(script) + 1

    with LiberoConfig(suite="libero_90", renderer="none", workers=0).open() as env:
        assert stock.differences(0, *first_row(env.reset([0], [episode]))) == []
        steps = 0
        for part in actions.reshape(-1, 1, chunk, 7):
            step = env.step([0], part)
            steps += step.steps[0]
            assert stock.differences(steps, *first_row(step.observation)) == []
    assert steps == len(script) and step.steps[0] < chunk
    assert step.success[0] and step.terminated[0] and step.rewards.sum() == 1


def assert_faithful(stock, episode, blind, lean_bound=1e-4):
    """Each action from stock's state, in both kinds of physics."""
    for physics in ("exact", "lean"):
        world = blind(physics=physics)
        world.reset(episode)
        errors = stock.errors(world)
        assert errors.verdicts == 0
        if physics == "exact":
            assert max(errors.qpos, errors.qvel, errors.observed) <= 1e-9
        else:
            assert 0 < errors.qpos <= lean_bound and errors.observed <= 1e-4


def test_a_grasp_equals_stock(blind):
    """The butter is so flat that the fingers' meshes touch it, where rounding errors grow most."""
    world, episode, actions = blind(), Episode("libero_object", 6, "val", 0), []
    world.reset(episode)
    while len(actions) < 150 and not (actions and world.act(actions[-1])):
        actions.append(world.expert_action(1.0))
    stock = run_stock(BLIND, episode, np.array(actions))
    assert stock.success
    # No physics that rounds otherwise can stay nearer than stock itself does when the arm's last bits change.
    nudged = [{**state, "qpos": np.r_[np.nextafter(state["qpos"][:7], 9), state["qpos"][7:]]} for state in stock.states]
    world.reset(episode)
    sensitivity = replace(stock, states=nudged).errors(world).qpos
    assert sensitivity > 1e-6, "this grasp would not tell exact arithmetic from nearly exact"
    assert_faithful(stock, episode, blind, lean_bound=max(1e-4, 2 * sensitivity))


def test_lean_converges_as_far_as_stock_among_contacts(blind):
    """At MuJoCo's own tolerance, one solve is off by 3e-4 in these actions."""
    moves = np.random.default_rng(3).uniform(-1, 1, (4, 7)) * [0.6, 0.6, 0.4, 0.2, 0.2, 0.2, 1]
    actions = (moves.repeat(5, axis=0) + np.array([0.3, 0, -0.4, 0, 0, 0, 0])).astype(np.float32)
    episode = Episode("libero_spatial", 0, "test", 3)
    assert_faithful(run_stock(BLIND, episode, actions), episode, blind, lean_bound=1e-5)


def test_an_arm_at_full_stretch_equals_stock(blind, monkeypatch):
    episode = Episode("libero_object", 6, "val", 0)
    stock = run_stock(BLIND, episode, np.tile(np.float32([0.6, 0, 1, 0, 0, 0, 1]), (130, 1)))
    from vla_rl_sims.osc import controller

    regular, lean = [], controller.lean_torques
    monkeypatch.setattr(controller, "lean_torques", lambda *terms: regular.append(lean(*terms)) or regular[-1])
    assert_faithful(stock, episode, blind)
    assert not all(regular), "the arm came near no singularity"


@pytest.mark.parametrize("physics", ["exact", "lean"])
def test_a_bowl_counts_as_on_the_plate_while_it_touches_it_also_at_rest(blind, physics):
    world = blind(physics=physics)
    world.reset(Episode("libero_goal", 8, "test", 0))
    data = world.simulation.data
    data.joint("akita_black_bowl_1_joint0").qpos[:3] = data.joint("plate_1_joint0").qpos[:3] + np.array([0, 0, 0.05])
    verdicts = [bool(world.act(np.zeros(7))) for _ in range(60)]
    assert not verdicts[0] and all(verdicts[10:])
    assert physics == "exact" or len(world.simulation.loop.contacts) > data.ncon == 0, "they never came to rest"
