import gymnasium as gym
import numpy as np
import pytest

import vla_rl
from tests.sims.gymnasium.user_envs import Reach
from vla_rl.contracts import ActionSpec, Episode
from vla_rl_sims.gymnasium import GymnasiumConfig
from vla_rl_sims.gymnasium.batch import rescaled

MODULE = "tests.sims.gymnasium.user_envs"
ID, FACTORY = f"{MODULE}:UserReach-v0", f"{MODULE}:make_vector"
MODES = ("NextStep", "SameStep", "Disabled")
KINDS = {
    "single": {"suite": ID},
    **{mode: {"suite": FACTORY, "vector": True, "max_steps": 16, "kwargs": {"mode": mode}} for mode in MODES},
    "batched final_obs": {
        **{"suite": FACTORY, "vector": True, "max_steps": 16},
        "kwargs": {"mode": "SameStep", "fault": "batched"},
    },
    **{
        f"async {mode}": {
            **{"suite": ID, "vector": True},
            "kwargs": {"vectorization_mode": "async", "vector_kwargs": {"autoreset_mode": mode}},
        }
        for mode in MODES
    },
}
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def config(**settings):
    return GymnasiumConfig(**{"suite": ID, "instruction": "reach", "slots": 3, "workers": 0, **settings})


def episodes(*indices):
    return [Episode("UserReach-v0", 0, "train", index) for index in indices]


def alone(episode):
    return Reach().reset(seed=episode.start_seed % 2**31)[0]


def three_fates(start):
    """Straight to the goal, over the edge, and still."""
    actions = np.zeros((3, 20, 3), np.float32)
    offset = start.state["task_offset"][0]
    actions[0], actions[1, :, 0] = offset / np.linalg.norm(offset), 1.0
    return actions


@pytest.mark.parametrize("kind", KINDS)
def test_success_failure_and_timeout_end_with_their_own_last_observation(kind):
    with config(**KINDS[kind]).open() as env:
        for plan in (episodes(0, 1, 2), episodes(3, 4, 5)):  # the second follows every kind of ending
            start = env.reset([0, 1, 2], plan)
            first = np.array([alone(episode)["eef_pos"] for episode in plan])
            np.testing.assert_array_equal(start.state["eef_pos"], first)
            actions = three_fates(start)
            step = env.step([0, 1, 2], actions)

            to_goal = int((np.linalg.norm(start.state["task_offset"][0]) - 0.15) / 0.1) + 1
            assert step.steps.tolist() == [to_goal, int((1 - first[1, 0]) / 0.1) + 1, 16]
            assert step.success.tolist() == [True, False, False]
            assert (step.terminated.tolist(), step.truncated.tolist()) == ([True, True, False], [False, False, True])
            last = first + 0.1 * step.steps[:, None] * actions[:, 0]
            np.testing.assert_allclose(step.observation.state["eef_pos"], last, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_is_refilled_while_the_others_go_on(kind):
    with config(**KINDS[kind]).open() as env:
        start = env.reset([0, 1, 2], episodes(0, 1, 2))
        for _ in range(4):
            if env.step([0, 1, 2], three_fates(start)[:, :1]).success[0]:
                break
        before = env.step([1, 2], np.zeros((2, 1, 3))).observation.state["eef_pos"]
        env.reset([0], episodes(7))
        after = env.step([0, 1, 2], np.zeros((3, 1, 3))).observation.state["eef_pos"]
    np.testing.assert_array_equal(after, [alone(episodes(7)[0])["eef_pos"], *before])


@pytest.mark.parametrize("kind", ["single", *MODES])
@pytest.mark.parametrize(
    ("arguments", "success", "expected"),
    [
        ({"key": "is_success"}, None, [True, False, False]),
        ({"key": "solved", "stops": False}, "solved", [True, False, False]),
        ({"key": "late"}, "late/won", [True, False, False]),
        ({"key": None}, "terminated", [True, True, False]),
    ],
)
def test_success_comes_from_where_the_settings_say(kind, arguments, success, expected):
    settings = KINDS[kind] | {"kwargs": KINDS[kind].get("kwargs", {}) | arguments}
    with config(**settings, success=success).open() as env:
        assert env.step([0, 1, 2], three_fates(env.reset([0, 1, 2], episodes(0, 1, 2)))).success.tolist() == expected


def test_pictures_and_vectors_find_their_roles_and_the_action_claims_no_meaning():
    sim = config(kwargs={"camera": True})
    spec = sim.spec()
    assert (spec.cameras, spec.state) == ({"scene": (24, 24), "wrist": (24, 24)}, {"eef_pos": 3, "task_offset": 3})
    assert spec.action == ActionSpec(3, "other", "none", "other", "none", 0, 0, 10, 0, 0)
    assert (spec.suite, spec.tasks[0].max_steps, spec.caveats) == ("UserReach-v0", 16, ())
    stock = Reach()
    stock.reset(seed=episodes(0)[0].start_seed % 2**31)
    with sim.open() as env:
        np.testing.assert_array_equal(env.reset([0], episodes(0)).images["scene"][0], stock.render())


def test_a_grey_picture_without_channels_is_a_camera():
    stock = Reach()
    stock.reset(seed=episodes(0)[0].start_seed % 2**31)
    with config(suite=f"{MODULE}:make_grey", max_steps=16).open() as env:
        np.testing.assert_array_equal(env.reset([0], episodes(0)).images["scene"][0], stock.render()[..., [0, 0, 0]])


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("suite", [ID, f"{MODULE}:UserReach"])
def test_a_longer_limit_replaces_the_registered_one(suite, vector):
    with config(suite=suite, vector=vector, max_steps=19).open() as env:
        env.reset([0], episodes(0))
        step = env.step([0], np.zeros((1, 25, 3)))
        assert (step.steps[0], step.truncated[0], env.spec.protocol["step_limit"]) == (19, True, "19")


def test_a_stock_environment_steps_as_it_does_alone():
    """Pendulum's observation is a bare Box, and its torques run from -2 to 2."""
    actions = np.random.default_rng(0).uniform(-1, 1, (1, 5, 1)).astype(np.float32)
    with config(suite="Pendulum-v1", success="terminated", kwargs={"g": 5.0}).open() as env:
        env.reset([0], episodes(0))
        found = env.step([0], actions).observation.state["observation"][0]
    stock = gym.make("Pendulum-v1", g=5.0)
    stock.reset(seed=episodes(0)[0].start_seed % 2**31)
    np.testing.assert_array_equal(found, [stock.step(2 * action)[0] for action in actions[0]][-1])


def test_a_box_off_centre_is_filled():
    box = gym.spaces.Box(np.float32([[0, 1], [-3, 5]]), np.float32([[4, 2], [3, 6]]))
    assert rescaled(np.array([[-1, 1, 0.5, 0]]), box).tolist() == [[[0, 2], [1.5, 5.5]]]


@pytest.mark.parametrize(
    "arguments",
    [
        ("sim.workers=0", "sim.cameras.scene=render"),
        ("sim.vector=true", "sim.cameras.scene=render"),
        ("sim.vector=true", "sim.kwargs.camera=true", "sim.kwargs.vector_kwargs.autoreset_mode=SameStep"),
        ("sim.vector=true", "sim.kwargs.camera=true", "sim.kwargs.vector_kwargs.autoreset_mode=Disabled"),
    ],
)
def test_it_conforms(arguments):
    meaning = "sim.action={space: cartesian, frame: base, mode: delta, metres_per_unit: 0.1}"
    outcomes = vla_rl.conform("sim=gymnasium", f"sim.suite={ID}", "sim.instruction=reach", meaning, *arguments)
    left_out = {"rotation", "gripper", *(["stepping_apart"] if "sim.vector=true" in arguments else [])}
    assert {name for name, outcome in outcomes.items() if outcome != "passed"} == left_out
