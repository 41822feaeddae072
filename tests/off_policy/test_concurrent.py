"""The learner in a process of its own, as on a robot."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from queue import SimpleQueue

import pytest
import torch

import vla_rl
from tests.off_policy.toys import DARTS, UNGUARDED, CountingConfig, DartsConfig, start
from tests.toy_algorithms import flat_state
from tests.toy_sims import LineConfig
from vla_rl.algorithms import DSRLConfig, ResidualConfig, RLPDConfig
from vla_rl.algorithms.base import unflatten_state
from vla_rl.algorithms.off_policy import process
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.contracts import RunError
from vla_rl.data.config import DataConfig
from vla_rl.evaluation.evaluate import evaluate
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.training.loop import run_iteration

SIM = LineConfig(slots=1)
# The long timeout keeps a busy machine from passing for a frozen learner.
SMALL = {"hidden": 32, "batch_size": 32, "episodes": 4, "warmup_actions": 0, "learner_timeout_s": 60}
PATIENCE_S = 60


@contextmanager
def running(config, folder, sim=SIM, **given):
    halts = SimpleQueue()
    with sim.open() as env, closing(start(config, sim.spec(), folder, halt=halts.put, **given)) as algorithm:
        yield algorithm, env, halts
    assert halts.empty()
    if algorithm.updater.process is not None:
        with pytest.raises(ProcessLookupError):
            os.kill(algorithm.updater.process.pid, 0)


def iterate(algorithm, env, number, on_finish=lambda outcome: None):
    return run_iteration(algorithm, env, number, on_finish)


def success(algorithm, env):
    return sum(each.success for each in evaluate(env, evaluation_plan(env.spec, "val", 40), algorithm.agent, 0)) / 40


def stored(folder):
    return [Experience.read(path) for path in sorted((folder / "episodes").iterdir())]


def test_nothing_starts_or_is_written_before_the_first_iteration(tmp_path):
    with running(ResidualConfig(), tmp_path / "replay") as (algorithm, env, _):
        algorithm.prepare(env)
        algorithm.finish_updates()
        algorithm.load_state_dict(algorithm.state_dict())
        algorithm.on_checkpoint()
        assert algorithm.updater.process is None and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_residual_learns_and_makes_exactly_the_updates_that_are_due(tmp_path):
    changes = {"episodes": 16, "warmup_actions": 150}
    config = ResidualConfig(**SMALL | changes | UNGUARDED, bound=0.6, critic_only_updates=60, actor_learning_rate=3e-3)
    with running(config, tmp_path) as (algorithm, env, _):
        assert success(algorithm, env) < 0.5
        for number in range(10):
            metrics = iterate(algorithm, env, number).metrics
            os.kill(algorithm.updater.process.pid, signal.SIGINT)
            algorithm.finish_updates()
        assert success(algorithm, env) > 0.8 and not algorithm.warming_up(10)
        assert {"value_loss", "correction", "updates_behind"} <= set(metrics)
        lengths = torch.tensor([len(each) for each in stored(tmp_path)])
        assert flat_state(algorithm)["learner:updates"] == 60 + lengths[lengths.cumsum(0) >= 150].sum() // 2


@pytest.mark.slow
def test_rlpd_gets_back_its_range_and_the_fitted_scale_with_the_weights(tmp_path):
    data = DataConfig(path=str(vla_rl.collect(DARTS, f"data.path={tmp_path / 'data'}", "data.episodes_per_task=5")))
    config, sim = RLPDConfig(**SMALL, update_ratio=2), DartsConfig(slots=1)
    with running(config, tmp_path / "replay", sim, data=data) as (algorithm, env, _):
        iterate(algorithm, env, 0)
        algorithm.finish_updates()
        network = algorithm.agent.network
        assert network.trained and network.range[:, 1].tolist() == pytest.approx([-0.05, 0.05])
        assert network.encoder.scale.tolist() == pytest.approx([0.01])  # the least, since the state never varies


@pytest.mark.slow
def test_acting_goes_on_with_the_newest_weights_while_the_learner_is_behind(tmp_path):
    with running(DSRLConfig(**SMALL, critic_only_updates=0, update_ratio=10**6), tmp_path) as (algorithm, env, _):
        for number in range(2000):
            metrics = iterate(algorithm, env, number).metrics
            if algorithm.agent.network.trained:
                break
        assert algorithm.agent.network.trained and metrics["updates_behind"] > 10**5


@pytest.mark.slow
def test_a_killed_learner_halts_the_robot_and_resuming_counts_each_episode_once(tmp_path):
    config, played = ResidualConfig(**SMALL, critic_only_updates=100), []
    with running(config, tmp_path) as (algorithm, env, halts):

        def kill_after_ten(outcome):
            played.append(outcome)
            if len(played) == 10:
                os.kill(algorithm.updater.process.pid, signal.SIGKILL)
                assert "The learner died" in halts.get(timeout=PATIENCE_S)

        iterate(algorithm, env, 0, kill_after_ten)
        state = flat_state(algorithm)
        weights = {name: each.clone() for name, each in algorithm.policy.learned().items()}
        iterate(algorithm, env, 1, kill_after_ten)
        with pytest.raises(RunError, match=r"The learner died.* run\.resume=true continues"):
            iterate(algorithm, env, 2, kill_after_ten)
        with pytest.raises(RunError, match="The learner died"):
            success(algorithm, env)
    assert len(stored(tmp_path)) == 10 and state["replay:episodes"].tolist() == [0, 4]

    with running(config, tmp_path) as (algorithm, env, _):
        algorithm.agent.network.load_state_dict(weights)
        algorithm.load_state_dict(unflatten_state(state))
        for number in (1, 2):
            assert len(iterate(algorithm, env, number, played.append).outcomes) == 4
        algorithm.finish_updates()
        state, steps = flat_state(algorithm), sum(each.steps for each in played)
    assert len(played) == len({each.episode for each in played}) == 12
    assert state["counts:played"] == state["counts:steps"] == steps and state["learner:updates"] == 100 + steps // 2


@pytest.mark.slow
def test_a_frozen_learner_halts_the_robot_and_no_message_to_it_blocks(tmp_path):
    with running(ResidualConfig(**SMALL | {"learner_timeout_s": 2}), tmp_path) as (algorithm, env, halts):
        iterate(algorithm, env, 0)
        os.kill(algorithm.updater.process.pid, signal.SIGSTOP)
        algorithm.updater.process.send(bytes(2**24))  # far more than a socket buffers
        with pytest.raises(RunError, match=r"silent for algo\.learner_timeout_s=2"):
            flat_state(algorithm)
        assert "silent" in halts.get(timeout=PATIENCE_S)
    assert len(stored(tmp_path)) == 4


def hang(generator):
    time.sleep(10**6)


@pytest.mark.slow
def test_an_update_that_hangs_halts_the_robot_though_the_heartbeat_goes_on(tmp_path, monkeypatch):
    with running(ResidualConfig(**SMALL | {"learner_timeout_s": 10}), tmp_path) as (algorithm, env, halts):
        algorithm.updater.schedule.update = hang
        iterate(algorithm, env, 0)
        monkeypatch.setattr(process, "_WORK_TIMEOUT_S", 2)
        assert "stuck for 2 s" in halts.get(timeout=PATIENCE_S)
        with pytest.raises(RunError, match=r"stuck for 2 s.* run\.resume=true continues"):
            algorithm.finish_updates()
    assert len(stored(tmp_path)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("update_ratio", [1, 10**6], ids=["idle", "always behind"])
def test_a_learner_that_waits_or_works_for_long_is_not_taken_for_stuck(update_ratio, tmp_path, monkeypatch):
    config = ResidualConfig(**SMALL | {"learner_timeout_s": 10}, critic_only_updates=0, update_ratio=update_ratio)
    with running(config, tmp_path) as (algorithm, env, halts):
        iterate(algorithm, env, 0)
        algorithm.updater.process.wait(lambda report: report.updates > 0)  # the first is slow
        monkeypatch.setattr(process, "_WORK_TIMEOUT_S", 3)
        time.sleep(6)
        assert halts.empty()


@pytest.mark.slow
def test_an_error_in_the_learner_halts_the_robot_and_is_named(tmp_path):
    config = ResidualConfig(**SMALL, update_ratio=10**6, replay_on_disk=True)
    with running(config, tmp_path, policy=CountingConfig()) as (algorithm, env, halts):
        iterate(algorithm, env, 0)
        algorithm.buffers.online.path(0).unlink()
        assert "00000000.safetensors is missing" in halts.get(timeout=PATIENCE_S)
        with pytest.raises(RunError, match=r"The learner failed: .* is missing"):
            algorithm.finish_updates()


ORPHANING = """
import os, pathlib, sys
from tests.off_policy.toys import start
from tests.toy_sims import LineConfig
from vla_rl.training.loop import run_iteration
from vla_rl.algorithms import ResidualConfig
config, sim = ResidualConfig(episodes=1, warmup_actions=0, critic_only_updates=10**6), LineConfig(slots=1)
with sim.open() as env:
    run_iteration(start(config, sim.spec(), pathlib.Path(sys.argv[1]), halt=print), env, 0)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_busy_learner_ends_when_its_parent_is_killed(tmp_path, pytestconfig):
    # The learner inherits the pipes, so they reach their end only once it is gone too.
    command = [sys.executable, "-c", ORPHANING, tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=2 * PATIENCE_S)
    assert done.returncode == -9 and not done.stderr
