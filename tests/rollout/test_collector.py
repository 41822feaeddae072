import pytest
import torch

from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.evaluation.plans import training_plan
from vla_rl.rollout.collector import Collector, RolloutRequest
from vla_rl.rollout.contexts import ContextCache
from vla_rl.sampling.flow import FlowSDEConfig


def collect(slots, episodes=21):
    with LineConfig(slots=slots).open() as env:
        plan = training_plan(env.spec, 0, range(episodes))
        sampler = FlowSDEConfig().build(GaussianFlow(0.45))
        contexts = ContextCache(sampler.policy, 3 * episodes)
        collector = Collector(sampler, contexts)
        collector.play(env, RolloutRequest(plan, 0, final_features=True))
        return plan, collector.rollout()


def test_every_planned_episode_is_played_once_and_alike_with_any_number_of_slots():
    plan, alone = collect(slots=1)
    assert [outcome.episode for outcome in alone.outcomes] == plan
    assert len({outcome.success for outcome in alone.outcomes}) == 2
    for slots in (4, 64):
        batched = collect(slots)[1]
        assert batched.outcomes == alone.outcomes
        assert all(map(torch.equal, batched.chunks.tensors(), alone.chunks.tensors()))


def test_chunks_run_episode_by_episode_beside_their_contexts():
    rollout = collect(slots=4)[1]
    chunks, first = rollout.chunks, 0
    assert torch.equal(rollout.contexts.get(rollout.rows).x, chunks.features)
    for outcome in rollout.outcomes:
        own = chunks[first : first + (outcome.steps + 1) // 2]
        first += len(own)
        assert own.time_left.tolist() == pytest.approx([1, 2 / 3, 1 / 3][: len(own)])
        assert (own.steps.sum(), own.reward.sum()) == (outcome.steps, outcome.success)
        assert (own.terminated[-1], own.truncated[-1]) == (outcome.success, not outcome.success)
        assert (own.final_features[:, 0] != 0).tolist() == own.truncated.tolist()
    assert first == len(chunks)
