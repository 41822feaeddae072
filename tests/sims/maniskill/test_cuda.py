"""The batch on a GPU. Each check runs in a new process, since PhysX cannot turn to the GPU after a CPU scene."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

import vla_rl
from vla_rl.contracts import Episode
from vla_rl_sims.maniskill import ManiSkillConfig

pytestmark = [pytest.mark.gpu, pytest.mark.maniskill, pytest.mark.slow]
DEVICE = "cuda"
SETTLING = {"suite": "tests.sims.maniskill.user_tasks:UserSettling-v0", "instruction": "push", "max_steps": 50}


def apart(check, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(check, *arguments).result()


def config(**settings):
    return ManiSkillConfig(**{"device": DEVICE, "workers": 0, "slots": 4, "image_size": 64, **settings})


def episodes(*indices):
    return [Episode("any", 0, "train", index) for index in indices]


def moving(slots, count):
    return np.tile(np.float32([0.3, 0.2, 0.3, 0, 0, 0.3, 1]), (slots, count, 1))


def check_starts():
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    with config(suite="PickCube-v1").open() as env:
        together = env.reset([0, 1, 2, 3], episodes(0, 1, 2, 3))
        kept = together.images["scene"].clone()
        env.step([0, 1, 2, 3], moving(4, 5))
        again = env.reset([3, 0], episodes(1, 2))
    assert kept.is_cuda and torch.equal(together.images["scene"], kept)
    for name, values in again.state.items():
        np.testing.assert_allclose(values, together.state[name][[1, 2]], atol=1e-4)
    assert len(np.unique(together.state["goal_pos"], axis=0)) == 4
    assert ((again.images["scene"].int() - kept[[1, 2]].int()).abs() > 8).float().mean() < 0.01
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.equal(torch.cuda.get_rng_state(), before[1])


def test_a_start_follows_from_the_episode_alone_and_frames_stay_on_the_device():
    apart(check_starts)


def check_partial_reset(settings):
    ends = []
    with config(**settings).open() as env:
        for interrupted in (False, True):
            env.reset([0, 1, 2, 3], episodes(0, 1, 2, 3))
            env.step([0, 1, 2, 3], moving(4, 3))
            if interrupted:
                env.reset([1, 2], episodes(4, 5))
            ends.append(env.step([0, 1, 2, 3], moving(4, 3)).observation.state["eef_pos"][[0, 3]])
    np.testing.assert_allclose(*ends, atol=1e-3)


@pytest.mark.parametrize(
    "settings", [{"control_mode": "pd_ee_target_delta_pose"}, SETTLING | {"kwargs": {"rehome": True}}]
)
def test_a_partial_reset_leaves_the_targets_and_bodies_of_other_slots_alone(settings):
    apart(check_partial_reset, settings)


def check_whole_attributes():
    with config(suite="tests.sims.maniskill.user_tasks:UserDrawn-v0", instruction="push").open() as env:
        goals = env.reset([0, 1, 2, 3], episodes(0, 1, 2, 3)).state["goal"]
        env.reset([1], episodes(3))
        after = env.step([0, 1, 2, 3], moving(4, 1)).observation.state["goal"]
    assert len(np.unique(goals, axis=0)) == 4
    np.testing.assert_array_equal(after, goals[[0, 3, 2, 3]])


def test_each_slot_keeps_its_row_of_an_attribute_that_the_task_assigns_whole():
    apart(check_whole_attributes)


def check_objects_by_slot():
    sim = config(suite="PegInsertionSide-v1")
    assert "seeding" in sim.exemptions() and "tied to the slot" in sim.spec().caveats[0]
    with closing(sim.make_batch(4)) as batch:
        batch.reset([0, 1, 2, 3], episodes(0, 1, 2, 3))
        batch.reset([2], episodes(4))
        assert batch.act(moving(4, 1)[:, 0], np.ones(4, bool)).tolist() == [0] * 4


def test_a_task_that_varies_its_objects_runs_with_a_caveat():
    apart(check_objects_by_slot)


def test_it_conforms():
    outcomes = apart(vla_rl.conform, "sim=maniskill", f"sim.device={DEVICE}", "sim.suite=StackCube-v1")
    assert {name for name, outcome in outcomes.items() if outcome != "passed"} == {"stepping_apart"}


@pytest.mark.lerobot
def test_a_vla_trains_on_frames_that_stay_on_the_device(tmp_path):
    job = ("policy=pi0_tiny", "algo.episodes=16", "algo.critic_warmup=1", "algo.iterations=2", "eval.episodes=4")
    apart(vla_rl.train, "sim=maniskill", f"sim.device={DEVICE}", *job, "val.episodes=0", f"run.dir={tmp_path}")
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
