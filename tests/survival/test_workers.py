"""The short form of `benchmarks/faults.py`, for workers that die, freeze or grow."""

import json
import os
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import vla_rl
from tests.runs.toy_runs import assert_same_run, train
from tests.survival.faulty import NOTES, FaultyLine, plant
from tests.survival.unruly import Drifting, Leaky
from tests.toy_sims import LineConfig, LinesConfig
from vla_rl.contracts import Episode
from vla_rl.rollout.play import Player, play

PLAN = [Episode("line", index % 2, "train", index) for index in range(14)]
FAULTY = "sim._target_=tests.survival.faulty.FaultyLine", "sim.workers=2", "sim.groups=2", "algo.iterations=3"


@dataclass
class Wanderer(Player):
    overlaps: bool = True

    def act(self, observation, playing):
        return np.array([each.rng.uniform(0.1, 0.9, (2, 2)) for each in playing], np.float32)


def played(config, film=()):
    heard = []
    with config.open() as env:
        outcomes = play(env, PLAN, Wanderer(), 0, film, heard.append)
        restarts = getattr(env, "restarts", 0)
    assert sorted(each.episode.index for each in heard) == list(range(len(PLAN))), "each episode counts once"
    return [(each.success, each.steps, each.video and each.video.frames.tolist()) for each in outcomes], restarts


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv(NOTES, str(tmp_path / "notes"))
    others = set(psutil.Process().children())
    yield tmp_path / "notes"
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("where", "call"), [("start", 1), ("reset", 5), ("step", 17)])
def test_a_lost_worker_is_named_and_its_episodes_go_as_they_would_have(notes, caplog, how, where, call):
    plant(notes, [(how, where, call)])
    found, restarts = played(FaultyLine(workers=2, slots=6, groups=2, timeout_s=5), film=PLAN)
    assert found == played(LineConfig(slots=6), film=PLAN)[0] and len({steps for _, steps, _ in found}) > 1
    assert restarts == 1 and not list(notes.iterdir())
    assert {"killed": "died with status -9", "frozen": "silent for 5 s"}[how] in caplog.text
    assert "Simulator worker" in caplog.text and "restarted" in caplog.text


def test_a_simulator_that_does_not_repeat_itself_begins_its_episodes_again(notes):
    plant(notes, [("killed", "step", 17)])
    found, restarts = played(Drifting(workers=2, slots=6, groups=2))
    assert restarts == 1 and found == played(LineConfig(slots=6))[0]


def test_a_batch_that_steps_together_is_brought_back_too():
    class Killer(Wanderer):
        def on_step(self, step, playing):
            if playing[0].chunks == 1 and not env.restarts:
                os.kill(env._workers[0]._link._process.pid, 9)

    with LinesConfig(workers=1, slots=7).open() as env:
        found = [(each.success, each.steps, None) for each in play(env, PLAN, Killer(), 0)]
        assert env.restarts == 1
    assert found == played(LineConfig())[0]


def test_repeated_deaths_stop_the_run_with_the_cause(notes):
    plant(notes, [("killed", "step", 1)] * 3)
    with pytest.raises(vla_rl.RunError, match=r"worker 0 .* died with status -9. That is 3 times .* memory ran out"):
        played(FaultyLine(workers=1, restarts=2))


def test_a_worker_that_grows_is_replaced(caplog):
    found, restarts = played(Leaky(workers=1, slots=2, max_growth_gib=0.05))
    assert found == played(LineConfig())[0]
    assert 1 <= restarts <= 4 and "sim.max_growth_gib" in caplog.text
    assert played(Leaky(workers=1, slots=2, max_growth_gib=None))[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("sim", ["faulty.FaultyLine", "unruly.Drifting"])
def test_a_run_whose_workers_die_learns_what_one_without_faults_learns(notes, tmp_path, sim):
    job = *FAULTY, f"sim._target_=tests.survival.{sim}"
    train(tmp_path / "whole", *job)
    plant(notes, [("killed", "start", 1), ("killed", "reset", 9), ("killed", "step", 200), ("killed", "step", 260)])
    train(tmp_path / "struck", *job)
    assert not list(notes.iterdir())
    assert_same_run(tmp_path / "struck", tmp_path / "whole", exactly=sim == "faulty.FaultyLine")
    metrics = map(json.loads, (tmp_path / "struck/metrics.jsonl").read_text().splitlines())
    assert sum(row.get("restarts", 0) for row in metrics) == 4
