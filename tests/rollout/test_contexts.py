import pytest
import torch

from tests.toy_algorithms import build
from tests.toy_heads import Scaled
from tests.toy_sims import LineConfig
from vla_rl.algorithms import PPOConfig
from vla_rl.rollout.contexts import Capacity
from vla_rl.sampling import FlowSDEConfig

SPLIT = [Capacity(0, 1000), Capacity(1000, 0), Capacity(0, 25), Capacity(1, 0)]


class Watched(Scaled):
    largest_batch = 0

    def encode(self, observation):
        self.largest_batch = max(self.largest_batch, len(observation))
        return super().encode(observation)


def collect(capacity, episodes=32, acting_batch=7, **settings):
    config = PPOConfig(episodes=episodes, critic_warmup=0, learning_rate=0.01, **settings)
    ppo = build(config, FlowSDEConfig().build(Watched(0.6)))
    ppo.capacity, ppo.sampler.acting_batch = capacity, acting_batch
    with LineConfig(slots=7).open() as env:
        rollout = ppo.collect(env, 0, lambda outcome: None).data
    ppo.policy.encoded = 0
    return ppo, rollout


def gradients(capacity):
    ppo, rollout = collect(capacity)
    index = torch.randperm(len(rollout.rows), generator=torch.Generator().manual_seed(0))
    (ppo.score(rollout, index).log_probs.sum(dim=(1, 2, 3)) * index).sum().backward()
    return [weight.grad for weight in ppo.policy.parameters()]


@pytest.mark.parametrize("capacity", SPLIT, ids=str)
def test_gradients_are_the_same_wherever_contexts_are_kept_or_encoded_again(capacity):
    torch.testing.assert_close(gradients(capacity), gradients(None), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(("room", "minibatches"), [(50, 4), (25, 11), (1, 4)])
def test_memory_changes_nothing_of_what_an_update_learns(room, minibatches):
    settings = {"epochs": 4, "minibatches": minibatches, "target_kl": None, "start_kl_weight": 0.1}
    (ppo, rollout), (roomy, same) = collect(Capacity(0, room), **settings), collect(None, **settings)
    metrics, expected = ppo.update(rollout, 0), roomy.update(same, 0)
    assert rollout.contexts._near.nbytes == room * 4
    assert (metrics.pop("kept_contexts"), expected.pop("kept_contexts")) == (room / len(rollout.chunks), 1)
    assert metrics == pytest.approx(expected, abs=1e-6) and metrics["policy_steps"] == 4 * minibatches
    torch.testing.assert_close(list(ppo.policy.parameters()), list(roomy.policy.parameters()))
    assert ppo.policy.encoded == (4 + 2) * (len(rollout.chunks) - room), "each epoch, and two scorings"


def test_acting_in_micro_batches_plays_the_same_episodes():
    (_, whole), (ppo, split) = collect(None), collect(None, acting_batch=3)
    assert ppo.policy.largest_batch == 3
    torch.testing.assert_close(list(split.chunks.tensors()), list(whole.chunks.tensors()))
    torch.testing.assert_close(split.contexts.get(split.rows).x, whole.contexts.get(whole.rows).x)


def test_episodes_that_end_early_are_encoded_once_if_they_happen_to_fit():
    count = len(collect(None)[1].chunks)
    (ppo, rollout), (roomy, same) = collect(Capacity(0, count)), collect(None)
    assert count < 32 * 3 and ppo.update(rollout, 0) == roomy.update(same, 0) and ppo.policy.encoded == 0
