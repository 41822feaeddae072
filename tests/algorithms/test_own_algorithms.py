"""What an algorithm, a loss or weights from outside the package may do, and what they are told when they err."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch

import vla_rl
from tests.rewards.dense import PAID
from tests.runs.toy_runs import assert_same_run, rows, train
from tests.toys import ARGUMENTS
from vla_rl.algorithms import Algorithm, AlgorithmConfig, PPOConfig
from vla_rl.algorithms.sft import example_weights
from vla_rl.data import DataConfig, read_demonstrations
from vla_rl.sampling import deploy

HERE = "tests.algorithms.test_own_algorithms"


@dataclass
class OfflineConfig(AlgorithmConfig):
    runs_on_robots: ClassVar[bool] = False
    metric: str = "push"

    def most_episodes(self):
        return 0

    def start(self, setup):
        return Offline(self, setup)


class Offline(Algorithm):
    def __init__(self, config, setup):
        self.config, self.policy, self.push = config, setup.policy.load(setup.spec, setup.device), torch.zeros(())
        self.agent = deploy(self.policy, setup.sampler)

    def update(self, data, iteration):
        self.push += 0.03
        self.policy.mean.data += self.push
        return {self.config.metric: self.push, "broken": np.nan}

    def state_dict(self):
        return {"push": {"size": self.push}}

    def load_state_dict(self, state):
        self.push.copy_(state["push"]["size"])


def offline(folder, *arguments):
    job = f"algo._target_={HERE}.OfflineConfig", "algo.patience=1", "eval.episodes=20", "eval.videos=0", "val.every=2"
    return vla_rl.train(*ARGUMENTS, *job, f"run.dir={folder}", *arguments)


def test_an_algorithm_that_plays_no_episode_is_tested_validated_resumed_and_reported(tmp_path):
    summary = offline(tmp_path / "whole", "algo.iterations=6")
    assert summary.env_steps == 0 and summary.after.success > summary.before.success + 0.3
    metrics = rows(tmp_path / "whole/metrics.jsonl")
    assert metrics[0] == {"iteration": 1, "env_steps": 0, "episodes": 0, "push": pytest.approx(0.03)}
    assert "val_success" in metrics[1] and "push" in (tmp_path / "whole/report.html").read_text()
    offline(tmp_path / "parts", "algo.iterations=3")
    vla_rl.train(f"run.dir={tmp_path / 'parts'}", "run.resume=true", "algo.iterations=6")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_metric_cannot_pass_for_the_runs_own_figures(tmp_path):
    with pytest.raises(vla_rl.RunError, match="metric success, which the run logs itself"):
        offline(tmp_path, "algo.metric=success")


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda ratio: ratio, "a tensor and a dict"),
        (lambda ratio: (ratio.mean(), {}), r"The loss has the shape \[\].*Do not take its mean"),
        (lambda ratio: (ratio, {"mine": ratio[:, 0]}), "The metric mine has the shape"),
        (lambda ratio: (ratio, {"kl": ratio}), "kl, which is logged already"),
        (lambda ratio: (ratio, {"value_loss": ratio}), "value_loss, which is logged already"),
        (lambda ratio: (ratio, {"grad_norm": ratio}), "grad_norm, which is logged already"),
        (lambda ratio: (ratio.detach(), {}), "no gradient"),
    ],
)
def test_a_loss_that_would_be_averaged_wrongly_is_refused(tmp_path, monkeypatch, loss, message):
    monkeypatch.setattr(PPOConfig, "policy_loss", lambda self, batch: loss(batch.log_ratio))
    with pytest.raises(vla_rl.RunError, match=message):
        train(tmp_path, "algo.critic_warmup=0", "algo.iterations=1")


def only_first(demonstration):
    return np.arange(len(demonstration)) == 0


def twice(demonstration):
    return 2


def negative(demonstration):
    return -1


def nothing(demonstration):
    return 0


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return vla_rl.collect(PAID, "data.episodes_per_task=4", f"data.path={tmp_path_factory.mktemp('data') / 'line'}")


@pytest.mark.parametrize("cache", [2, 8e-6], ids=["kept", "streamed"])
def test_sft_learns_from_each_example_by_its_weight(data, tmp_path, monkeypatch, cache):
    """An example's loss is its position here, which is within 0.1 of 0, 1 or 2."""

    def loss(*weights):
        job = "policy._target_=tests.toys.ToyConfig", "sft.steps=4", "sft.batch_size=500", f"sft.host_cache_gib={cache}"
        folder = vla_rl.sft(
            *job, *weights, f"data.path={data}", f"run.dir={tmp_path / str(len(list(tmp_path.iterdir())))}"
        ).dir
        return rows(folder / "metrics.jsonl")[-1]["loss"]

    monkeypatch.setattr(
        "vla_rl.algorithms.sft.imitation_errors", lambda policy, context, *_: context.x + 0 * policy.mean[:, 0]
    )
    plain, doubled, first = loss(), loss(f"sft.weights={HERE}.twice"), loss(f"sft.weights={HERE}.only_first")
    assert plain == pytest.approx((3 * 0 + 2 * 1 + 1 * 2) / 6, abs=0.1) and doubled == plain
    assert first == pytest.approx(0, abs=0.15)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("negative", "at least 0"),
        ("nothing", "nothing to learn"),
        ("absent", "cannot be imported"),
        ("HERE", "a function"),
    ],
)
def test_weights_that_cannot_work_are_refused(data, function, message):
    with pytest.raises(vla_rl.InputError, match=message):
        example_weights(f"{HERE}.{function}", read_demonstrations(DataConfig(str(data))).episodes)
