"""A rescue is never credited to the policy: not in replay, and not in a curve."""

from dataclasses import dataclass, replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import vla_rl
from tests.off_policy.test_acting import explored
from tests.off_policy.toys import FLOW, CountingConfig, numbered_episode, start
from tests.runs.test_training import rows
from tests.toy_sims import Line, LineConfig
from vla_rl.algorithms import DSRLConfig, ResidualConfig
from vla_rl.algorithms.off_policy.learner import UpdateSchedule
from vla_rl.algorithms.off_policy.replay import Experience, ReplayBuffers, targets_of
from vla_rl.training.loop import run_iteration

RESCUED = "sim._target_=tests.off_policy.test_takeovers.RescuedLine"


class Demonstrated(Line):
    def expert_action(self, imperfection):
        return np.array([np.random.default_rng([self.count, abs(hash(self.x))]).uniform(0.1, 1), 0], np.float32)


@dataclass
class RescuedLine(LineConfig):
    """In train episodes, a person replaces each chunk that begins slowly by a fast one."""

    goal: float = 1.9
    slow: float = 0.15

    def make_world(self):
        return Demonstrated(self)

    def open(self):
        env, training, taken = super().open(), {}, []
        reset, submit, wait = env.reset, env.submit, env.wait

        def noting_reset(slots, episodes, film=()):
            training.update((slot, each.split == "train") for slot, each in zip(slots, episodes, strict=True))
            return reset(slots, episodes, film)

        def rescuing_submit(slots, actions, frames=1):
            slow = (actions[:, 0, 0] < self.slow) & [training[slot] for slot in slots]
            taken.append(slow[:, None].repeat(actions.shape[1], axis=1))
            submit(slots, np.where(taken[-1][..., None], np.float32([1, 0]), actions), frames)

        env.reset, env.submit = noting_reset, rescuing_submit
        env.wait = lambda: replace(wait(), intervened=taken.pop(0))
        return env


def rescued(learns_from_people):
    """Eight steps to a success, of which a person took the fourth to the sixth."""
    episode = numbered_episode(0, 8, success=True, intervened=(3, 4, 5))
    return episode, targets_of(replace(episode, proposed=-episode.choices), 0.5, 5, learns_from_people)


def test_the_steps_that_led_to_a_takeover_and_the_overruled_choice_earn_nothing():
    episode, targets = rescued(learns_from_people=True)
    assert targets.hops.tolist() == [3, 2, 1, 1, 4, 3, 2, 1]
    assert targets.rewards.tolist() == [0, 0, 0, 0, 0.125, 0.25, 0.5, 1] and not targets.discounts.any()
    assert targets.choices[:, 1].tolist() == [0.5, 1.5, 2.5, -3.5, 4.5, 5.5, 6.5, 7.5]
    assert targets.guided.nonzero()[:, 0].tolist() == [4, 5] and not episode.unaided


def test_noise_is_not_credited_with_what_a_person_did():
    _, targets = rescued(learns_from_people=False)
    assert targets.hops.tolist() == [3, 2, 1, 1, 0, 0, 2, 1] and not targets.guided.any()


def test_a_demonstration_is_no_takeover():
    targets = targets_of(numbered_episode(0, 3, success=True, intervened=range(3)), 0.5, 5, True)
    assert targets.rewards.tolist() == [0.25, 0.5, 1]


@pytest.mark.parametrize(("guided", "share"), [(3, (1 + 0.5 * 4) * 3 / 1000), (400, 0.5 + 0.5 * 0.4)])
def test_a_persons_share_of_a_batch_grows_with_their_steps(tmp_path, guided, share):
    buffers = ReplayBuffers(ResidualConfig(), tmp_path, learns_from_people=True)
    for number in range(4):
        by_person = range(guided // 2 + number * (guided % 2)) if number < 2 else ()
        buffers.online.store(number, numbered_episode(number, 250, intervened=by_person))
        buffers.online.admit()
    number, time = buffers.draw(40_000, torch.Generator().manual_seed(0)).encoded.vector.T
    by_person = (number < 2) & (time < guided // 2 + number * (guided % 2))
    assert by_person.float().mean() == pytest.approx(share, rel=0.15)


def test_the_critics_are_tested_on_a_rescued_episode_as_on_a_failure_that_ends_at_the_takeover(tmp_path):
    """Otherwise a person who rescues every failure would keep the actor waiting for ever."""
    config, tested = ResidualConfig(), []
    learner = Mock(config=config, updates=1)
    learner.test_critics = lambda newest, success: tested.append((newest().encoded.vector.tolist(), success))
    buffers = ReplayBuffers(config, tmp_path, learns_from_people=True)
    for number, by_person in enumerate([(), (1,), (0, 1)]):
        buffers.online.store(number, numbered_episode(number, 3, success=True, intervened=by_person))
    UpdateSchedule(learner, buffers).admit(3)
    assert tested == [([[0, 0], [0, 1], [0, 2]], True), ([[1, 0]], False)]


def test_the_base_plans_anew_after_a_takeover(tmp_path):
    def second_step(step):
        return replace(step, intervened=step.observation.images["scene"][:, 0, 0, :1] == 2)

    sim = LineConfig(goal=9.0)
    algorithm = start(ResidualConfig(episodes=1), sim.spec(), tmp_path, CountingConfig())
    _, (episode,) = explored(algorithm, sim, second_step)
    assert episode.seen.base[:5, 1].tolist() == pytest.approx([0.0, 0.01, 0.1, 0.11, 0.12])


def test_a_chunk_that_ends_as_a_person_hands_back_counts_only_its_executed_actions(tmp_path):
    def handed_back_after_one(step):
        rest = [(0, 0), (0, algorithm.agent.chunk - 1)]
        rewards, actions = np.pad(step.rewards, rest), np.pad(step.actions, [*rest, (0, 0)])
        return replace(step, rewards=rewards, actions=actions, intervened=np.pad([[True]], rest))

    sim = LineConfig(goal=9.0, slots=1)
    algorithm = start(DSRLConfig(episodes=1), sim.spec(), tmp_path)
    with sim.open() as env:
        submit, wait = env.submit, env.wait
        env.submit = lambda slots, actions, frames: submit(slots, actions[:, :1], frames)
        env.wait = lambda: handed_back_after_one(wait())
        (outcome,) = run_iteration(algorithm, env, 0).outcomes
    episode = Experience.read(algorithm.buffers.online.path(0))
    assert algorithm.agent.chunk > 1 and outcome.steps == episode.actions == len(episode) == 6
    assert episode.intervened.all() and episode.executed[:, 0].all() and not episode.executed[:, 1:].any()


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["residual", "dsrl", "rlpd"])
def test_unaided_success_rises_beside_a_rescuer_and_the_curves_keep_the_two_apart(tmp_path, algo):
    job = f"{RESCUED} algo={algo} device=cpu eval.videos=0 eval.episodes=40 val.episodes=0 algo.max_actions=1000"
    job += " algo.hidden=32 algo.batch_size=32 algo.episodes=16 algo.warmup_actions=150 algo.critic_only_updates=60"
    job += " algo.actor_learning_rate=3e-3"
    if algo == "rlpd":
        data = vla_rl.collect(RESCUED, "sim.slow=-2", f"data.path={tmp_path / 'data'}", "data.episodes_per_task=3")
        job += f" data.path={data} algo.range_scale=null algo.image_size=8 algo.random_shift=0"
    summary = vla_rl.train(*job.split(), *[FLOW][: algo != "rlpd"], f"run.dir={tmp_path / 'run'}")
    assert summary.before.success < 0.6 and summary.after.success > 0.8

    metrics = rows(summary.dir / "metrics.jsonl")
    assert metrics[0]["assisted_success"] > 0.3 and metrics[0]["success"] + metrics[0]["assisted_success"] <= 1
    assert all(row["reward"] == row["success"] for row in metrics)
    assert "train, unaided" in (page := (summary.dir / "report.html").read_text()) and "with a person" in page
