import pytest
import torch

from tests.toy_heads import Scaled
from tests.toy_sims import LineConfig
from vla_rl.algorithms import PPOConfig
from vla_rl.rollout.contexts import Capacity
from vla_rl.sampling import FlowSDEConfig

SPLIT = [Capacity(0, 1000), Capacity(1000, 0), Capacity(30, 1000), Capacity(0, 25), Capacity(10, 15), Capacity(1, 0)]


def collect(capacity, episodes=32, **settings):
    config = PPOConfig(episodes=episodes, critic_warmup=0, learning_rate=0.01, **settings)
    ppo = config.build(FlowSDEConfig().build(Scaled(0.6)), seed=0)
    ppo.capacity = capacity
    with LineConfig(slots=7).open() as env:
        collector = ppo.exploration(env, 0)
        collector.play(ppo.curriculum.plan(env.spec, range(episodes)))
    ppo.policy.encoded = 0
    return ppo, collector.rollout()


def gradients(capacity):
    ppo, rollout = collect(capacity)
    for block in rollout.contexts.blocks(rollout.rows, torch.Generator().manual_seed(0)):
        (ppo.policy_update.scorer.score(rollout, block).log_probs.sum(dim=(1, 2, 3)) * block).sum().backward()
    return [weight.grad for weight in ppo.policy.parameters()]


@pytest.mark.parametrize("capacity", SPLIT, ids=str)
def test_gradients_are_the_same_wherever_contexts_are_kept_or_encoded_again(capacity):
    torch.testing.assert_close(gradients(capacity), gradients(None), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("episodes", [32, 320])
def test_an_update_stays_within_the_budget_and_encodes_no_chunk_twice(episodes):
    ppo, rollout = collect(Capacity(10, 15), episodes, epochs=4, target_kl=None, start_kl_weight=0.1)
    metrics = ppo.update(rollout, 0)
    assert sum(tier.nbytes for tier in rollout.contexts._tiers) == 25 * 4
    assert len(rollout.chunks) - 25 <= ppo.policy.encoded <= len(rollout.chunks)
    assert metrics["blocks"] == -(-len(rollout.chunks) // 25) and metrics["policy_steps"] == 4 * metrics["blocks"]
    assert metrics["learning_rate"] == pytest.approx(0.01 / 2)
    assert metrics["likelihood_gap"] < 1e-5, "later blocks are compared with the weights from before the update"


def test_episodes_that_end_early_need_no_blocks_if_they_happen_to_fit():
    count = len(collect(None)[1].chunks)
    (ppo, rollout), (roomy, same) = collect(Capacity(0, count)), collect(None)
    assert count < 32 * 3 and ppo.update(rollout, 0) == roomy.update(same, 0) and ppo.policy.encoded == 0


def test_a_large_kl_on_a_fresh_block_ends_the_update():
    ppo, rollout = collect(Capacity(0, 25), 320, target_kl=1e-5)
    metrics = ppo.update(rollout, 0)
    assert metrics["blocks"] > 20 and metrics["policy_steps"] == 1 and ppo.policy.encoded <= 50
