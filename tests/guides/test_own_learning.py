"""Our guides' loss, algorithm and reward: each trains `mini`, keeps π0's tuning, resumes and takes two ranks."""

import ast
import importlib
import json
import os
from pathlib import Path

import pytest

import vla_rl
from tests.distributed.launch import train_together
from tests.runs.toy_runs import assert_same_run, rows
from vla_rl.config.settings import load_settings
from vla_rl.training.settings import TrainSettings

pytestmark = [pytest.mark.guide, pytest.mark.slow]

# By guide: the file, its most lines, the argument that chooses it, its run, and a column that shows it at work.
GUIDES = {
    "loss.md": ("my_loss.py", 20, "algo._target_=my_loss.SPOConfig", "spo", "penalty"),
    "algorithm.md": ("my_algorithm.py", 120, "algo._target_=my_algorithm.MirrorDescentConfig", "mirror", "baseline"),
    "reward.md": ("my_reward.py", 30, "reward._target_=my_reward.LiftingConfig", "lifting", "reward"),
}
SMALL = "algo.episodes=8", "eval.episodes=1", "eval.videos=0", "val.episodes=1", "val.every=1", "sim.workers=0"


def small(guide):
    return *SMALL, *([] if guide == "algorithm.md" else ["algo.critic_warmup=0", "algo.learning_rate=1e-5"])


@pytest.fixture
def saved(reader, monkeypatch):
    for guide in GUIDES:
        reader.save_files(guide)
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize("guide", GUIDES)
def test_its_commands_train_and_its_metric_reaches_the_report(reader, guide):
    def smaller(command, arguments):
        if command != "train":
            return ["sft.steps=2"] if command == "sft" else ["sim.workers=0"]
        return ["algo.iterations=2"] if "run.resume=true" in arguments else [*small(guide), "algo.iterations=1"]

    reader.follow(guide, smaller)
    *_, run, column = GUIDES[guide]
    row = rows(Path("runs", run, "metrics.jsonl"))[-1]
    assert row["policy_steps"] and row[column] not in (0, row["success"] if column == "reward" else None)
    assert column in Path("runs", run, "report.html").read_text(encoding="utf-8").lower()
    if guide == "reward.md":
        assert json.loads(Path("runs/low/summary.json").read_text())["eval"]["success"] > 0.9


@pytest.mark.parametrize("guide", GUIDES)
def test_it_is_short_and_uses_only_public_names(saved, guide):
    file, most, *_ = GUIDES[guide]
    text = Path(file).read_text(encoding="utf-8")
    assert len(text.splitlines()) <= most
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vla_rl"):
            assert node.module.count(".") <= 1
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__init__"


@pytest.mark.parametrize("guide", GUIDES)
def test_it_keeps_the_tuning_of_pi0(saved, guide):
    shipped, own = (load_settings(TrainSettings, ["policy=pi0", *more]).algo for more in ([], [GUIDES[guide][2]]))
    shared = vars(shipped).keys() & vars(own).keys()
    assert {"learning_rate", "epochs", "episodes", "minibatches"} <= shared and own.learning_rate == 1e-6
    assert {key: getattr(own, key) for key in shared} == {key: getattr(shipped, key) for key in shared}


@pytest.mark.parametrize("guide", GUIDES)
def test_a_resumed_run_equals_one_that_never_stopped(saved, guide):
    job = GUIDES[guide][2], *small(guide)
    vla_rl.train(*job, "algo.iterations=2", "run.dir=whole")
    vla_rl.train(*job, "algo.iterations=1", "run.dir=parts")
    vla_rl.train("run.resume=true", "algo.iterations=2", "run.dir=parts")
    assert_same_run(Path("parts"), Path("whole"))


def test_two_ranks_take_the_step_that_one_takes(saved, monkeypatch):
    def job(guide, ranks):
        one_step = "algo.iterations=1", "algo.epochs=1", "algo.minibatches=1", "sim.slots=1"
        return [GUIDES[guide][2], *small(guide), *one_step, f"run.dir={Path.cwd() / ranks / guide}"]

    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    train_together(2, [job(guide, "two") for guide in GUIDES])
    for guide in GUIDES:
        vla_rl.train(*job(guide, "one"))
        (one,), (two,) = (rows(Path(ranks, guide, "metrics.jsonl")) for ranks in ("one", "two"))
        for name in ("reward", "grad_norm", GUIDES[guide][4]):
            assert two[name] == pytest.approx(one[name], rel=1e-3, abs=1e-6), (guide, name)
        assert one["grad_norm"] > 0
