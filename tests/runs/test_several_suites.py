"""One policy trained on several suites."""

import json

import numpy as np
import pytest

import vla_rl
from vla_rl.algorithms.curriculum import Curriculum
from vla_rl.config.settings import load_settings
from vla_rl.contracts import Episode, InputError
from vla_rl.envs.config import JointConfig
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.policy.trained_in import read_trained_in
from vla_rl.rollout.play import Outcome
from vla_rl.training.settings import TrainSettings
from vla_rl_sims.tabletop import TabletopConfig

TABLETOP = "sim.suite=[reach,stack]", "sim.tasks=[1,reach/2]", "sim.workers=0", "sim.slots=2"
SHORT = "algo.episodes=6", "algo.critic_warmup=0", "val.episodes=1", "eval.episodes=2", "eval.videos=0", "device=cpu"
TASKS = [("reach", 1), ("reach", 2), ("stack", 1)]


def place(*arguments):
    return load_settings(TrainSettings, arguments).place


@pytest.mark.parametrize(
    "arguments",
    [
        TABLETOP,
        pytest.param(
            ("sim=libero", "sim.suite=[libero_goal,libero_10]", "sim.tasks=3", "sim.renderer=none", "sim.workers=0"),
            marks=[pytest.mark.libero, pytest.mark.slow],
        ),
    ],
)
def test_a_slot_plays_each_episode_as_its_own_suite_would(arguments):
    joint, actions = place(*arguments), np.full((1, 3, 7), 0.3)
    with joint.open() as env:
        for sim in joint.by_suite()[::-1] + joint.by_suite():
            episode = evaluation_plan(sim.spec(), "val", 1)[-1]
            assert env.spec.task_of(episode).max_steps == sim.spec().tasks[-1].max_steps
            with sim.open() as alone:
                for each in env, alone:
                    each.reset([0], [episode])
                ours, theirs = (each.step([0], actions).observation for each in (env, alone))
            np.testing.assert_equal(vars(ours), vars(theirs))


def test_suites_with_other_cameras_are_refused():
    sims = [TabletopConfig(suite="reach"), TabletopConfig(suite="stack", image_size=32)]
    with pytest.raises(InputError, match="other cameras or state fields"):
        JointConfig.of(sims, None).spec()


def test_the_curriculum_tells_apart_tasks_of_the_same_number():
    spec, curriculum = place(*TABLETOP).spec(), Curriculum("failure", 1.0, seed=0)
    assert [(each.suite, each.task) for each in curriculum.plan(spec, range(3))] == TASKS
    curriculum.observe([Outcome(Episode(*task, "train", 0), task != ("stack", 1), 1) for task in TASKS * 100])
    assert sum(each.suite == "stack" for each in curriculum.plan(spec, range(100))) > 90


@pytest.mark.slow
def test_a_run_is_reported_by_suite_and_resumes(tmp_path):
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    job = *TABLETOP, *SHORT, "sim.max_steps=8", "algo.patience=null"
    vla_rl.train(*job, "algo.iterations=2", f"run.dir={whole}")
    vla_rl.train(*job, "algo.iterations=1", f"run.dir={halves}")
    with pytest.raises(InputError, match=r"sim\.suite"):
        vla_rl.train("run.resume=true", "sim.suite=[stack,reach]", f"run.dir={halves}")
    vla_rl.train("run.resume=true", "algo.iterations=2", "sim.workers=1", f"run.dir={halves}")

    summary, resumed = (json.loads((folder / "summary.json").read_text()) for folder in (whole, halves))
    assert summary["policy"]["hash"] == resumed["policy"]["hash"]
    assert [(suite["name"], task["index"]) for suite in summary["suites"] for task in suite["tasks"]] == TASKS
    assert summary["after"]["episodes"] == 6
    assert read_trained_in(whole / "policy") == place(*job).spec()
    met = json.loads((whole / "policy" / "vla_rl_env.json").read_text())["start_states"]["met"]
    assert {tuple(each[:3]) for each in met} == {(*task, split) for task in TASKS for split in ("train", "val")}
