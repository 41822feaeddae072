"""`sim=robosuite` against robosuite's own loop, with hard resets."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vla_rl
from tests.sims.robosuite.reference import run_stock
from vla_rl.contracts import Episode, InputError
from vla_rl_sims.robosuite import RobosuiteConfig

pytestmark = [pytest.mark.libero, pytest.mark.slow]  # the libero extra brings robosuite

CONFIG, BLIND = RobosuiteConfig(image_size=64), RobosuiteConfig(renderer="none")
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (2, 7)).astype(np.float32)


@pytest.fixture
def worlds():
    made = []
    yield lambda config: made.append(config.make_world()) or made[-1]
    for world in made:
        world.close()


@pytest.mark.parametrize("task", range(3), ids=["Lift", "Can", "Square"])
def test_frames_and_states_equal_stock_beside_another_slot(worlds, task):
    episode = Episode("robosuite", task, "val", 1)
    stock = run_stock(CONFIG, episode, ACTIONS)
    world, other = worlds(CONFIG), worlds(CONFIG)
    world.reset(Episode("robosuite", task, "train", 0))
    world.act(ACTIONS[1])
    world.reset(episode)
    other.reset(Episode("robosuite", task, "val", 2))  # in Lift, with a cube of another size
    assert stock.differences(0, *world.observe()) == []
    assert len(stock.differences(0, *other.observe())) >= 5
    for steps, action in enumerate(ACTIONS, start=1):
        other.act(-action)
        world.act(action)
        assert stock.differences(steps, *world.observe()) == []
    assert np.abs(world.simulation.data.qpos - stock.states[-1]["qpos"]).max() <= 1e-9


def test_the_objects_that_can_sets_aside_move_as_in_stock(tmp_path):
    """MuJoCo processes a mesh's file once in a process, so each side has a process of its own."""
    code = """
import numpy as np
from vla_rl.contracts import Episode
from vla_rl_sims.robosuite import RobosuiteConfig
from tests.sims.robosuite.reference import run_stock
config, episode = RobosuiteConfig(renderer="none"), Episode("robosuite", 1, "train", 13)
actions = np.random.default_rng(13).uniform(-1, 1, (12, 7))
"""
    ours = (
        "world = config.make_world(); world.reset(episode); [*map(world.act, actions)]; q = world.simulation.data.qpos"
    )
    stock = "q = run_stock(config, episode, actions).states[-1]['qpos']"
    root = Path(__file__).parents[3]
    for name, side in (("ours", ours), ("stock", stock)):
        subprocess.run([sys.executable, "-c", f"{code}{side}; np.save('{tmp_path / name}', q)"], cwd=root, check=True)
    assert np.abs(np.load(tmp_path / "ours.npy") - np.load(tmp_path / "stock.npy")).max() <= 1e-9


def test_lifting_the_cube_equals_stock(worlds):
    world, episode, actions = worlds(BLIND), Episode("robosuite", 0, "val", 0), []
    world.reset(episode)
    for height, gripper, count in ((0.08, -1, 15), (0.0, -1, 15), (0.0, 1, 10), (0.1, 1, 10)):
        for _ in range(count):
            error = world.posed().body("cube_main").xpos + np.array([0, 0, height]) - world.robot_state()["eef_pos"]
            actions.append([*np.clip(error / 0.04, -1, 1), 0, 0, 0, gripper])
            world.act(np.array(actions[-1]))
    stock = run_stock(BLIND, episode, np.array(actions))
    assert stock.success
    world.reset(episode)
    exact = stock.errors(world)
    assert exact.verdicts == 0 and max(exact.qpos, exact.qvel, exact.observed) <= 1e-9
    lean = worlds(RobosuiteConfig(renderer="none", physics="lean"))
    lean.reset(episode)
    errors = stock.errors(lean)
    assert errors.verdicts == 0 and 0 < errors.qpos <= 1e-4


def test_it_conforms():
    outcomes = vla_rl.conform(
        "sim=robosuite", "sim.workers=0", "sim.renderer=fast", "sim.image_size=64", "sim.max_steps=60"
    )
    assert set(outcomes.values()) == {"passed"}


def test_a_policy_trains_on_all_tasks_in_a_worker(tmp_path):
    sim = ("sim=robosuite", "sim.workers=1", "sim.renderer=none", "sim.physics=lean", "sim.max_steps=16")
    job = ("algo.episodes=3", "algo.iterations=2", "val.episodes=0", "eval.episodes=1", f"run.dir={tmp_path}")
    summary = vla_rl.train(*sim, "policy=mini_blind", *job)
    assert len((summary.dir / "metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("settings", "message"), [({"suite": "Lift"}, "Choose from: robosuite"), ({"tasks": "Stack"}, "Lift, Can, Square")]
)
def test_an_unknown_suite_or_task_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        RobosuiteConfig(**settings).spec()
