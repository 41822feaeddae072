"""The checks that follow from each method's equations, on transitions that are made up to have known answers."""

from dataclasses import replace

import pytest
import torch

from tests.off_policy.toys import UNGUARDED, DartsConfig, start
from tests.toy_sims import LineConfig
from vla_rl.algorithms import DSRLConfig, ResidualConfig
from vla_rl.algorithms.off_policy.agent import from_features
from vla_rl.algorithms.off_policy.replay import Transitions, n_step
from vla_rl.algorithms.off_policy.residual import combine

QUICK = {
    "value_head": "scalar",
    "hidden": 48,
    "critic_only_updates": 150,
    "actor_every": 1,
    "critic_learning_rate": 3e-3,
}
ROWS = 128


def one_step(encoded, choice, reward):
    return Transitions(encoded, choice, reward, torch.zeros(len(reward)), encoded, 0 * encoded.vector)


def learn(learner, updates, make_batch):
    generator = torch.Generator().manual_seed(0)
    return [learner.update(make_batch(generator), generator) for _ in range(updates)]


@pytest.mark.parametrize(("value_head", "n"), [("scalar", 1), ("scalar", 3), ("hl_gauss", 2)])
def test_the_values_of_a_chain_are_powers_of_gamma(tmp_path, value_head, n):
    config = DSRLConfig(**QUICK | {"value_head": value_head}, target_rate=0.1, critics=4)
    learner = start(config, LineConfig().spec(), tmp_path).learner
    hops, rewards, discounts = n_step(5, True, True, 0.8, n)
    states, times = from_features(torch.linspace(-2, 2, 6)[:, None]), torch.arange(5).repeat(10)

    def batch(generator):
        choices = 2 * torch.rand((50, 3), generator=generator) - 1
        now, later = states[times], states[times + hops[times]]
        return Transitions(now, choices, rewards[times], discounts[times], later, 0 * now.vector)

    learn(learner, 450, batch)
    values = learner.critics(states.vector[:5], torch.zeros(5, 3)).detach()
    torch.testing.assert_close(values, 0.8 ** torch.arange(4, -1, -1).expand(4, -1), atol=0.04, rtol=0)


def test_the_correction_goes_to_the_best_action_as_far_as_its_bound_allows(tmp_path):
    algorithm = start(
        ResidualConfig(**UNGUARDED, **QUICK, bound=0.3, penalty=0, actor_learning_rate=1e-3),
        LineConfig().spec(),
        tmp_path,
    )
    agent, best = algorithm.agent, torch.tensor([0.9, -0.35])
    encoded = replace(from_features(torch.zeros(ROWS, 1)), base=torch.tensor([0.1, -0.2]).expand(ROWS, -1))

    def batch(generator):
        actions = combine(agent.network, encoded.base, 2 * torch.rand((ROWS, 2), generator=generator) - 1)
        return one_step(encoded, actions, -(actions - best).square().sum(dim=1))

    learn(algorithm.learner, 600, batch)
    assert (agent.choose(encoded, None) - encoded.base)[0].tolist() == pytest.approx([0.3, -0.15], abs=0.04)


def test_a_gain_escapes_the_penalty_and_goes_to_the_best_as_far_as_its_bound_allows(tmp_path):
    config = ResidualConfig(**UNGUARDED, **QUICK, bound=1.0, gain_bound=0.5, penalty=100, actor_learning_rate=1e-3)
    algorithm = start(config, LineConfig().spec(), tmp_path)
    agent, best, blind = algorithm.agent, torch.tensor([2.0, 0.75]), from_features(torch.zeros(ROWS, 1))
    probe = replace(blind, base=torch.tensor([[0.3, 0.3], [-0.3, -0.3]]).repeat(ROWS // 2, 1))
    assert torch.equal(agent.choose(probe, None), probe.base)

    def batch(generator):
        base, change = torch.rand((2, ROWS, 2), generator=generator) - 0.5
        return one_step(replace(blind, base=base), base + change, -(base + change - best * base).square().sum(dim=1))

    learn(algorithm.learner, 600, batch)
    assert (agent.choose(probe, None) / probe.base)[:2].flatten().tolist() == pytest.approx([1.5, 0.75] * 2, abs=0.06)


@pytest.mark.slow
def test_a_persons_actions_far_outside_the_bounds_mislead_neither_critics_nor_actor(tmp_path):
    config = ResidualConfig(
        **UNGUARDED, **QUICK | {"value_head": "hl_gauss"}, bounds=[0.05, 0.0], actor_learning_rate=1e-3
    )
    algorithm = start(config, LineConfig().spec(), tmp_path)

    def batch(generator):
        """The best share is half the state. A person always succeeds: at 20 bounds, or by the fixed coordinate."""
        state, share = 2 * torch.rand((2, ROWS), generator=generator) - 1
        actions, rewards = torch.stack([0.05 * share, 0 * share], dim=1), 0.6 - 0.25 * (share - state / 2) ** 2
        actions[:32], actions[32:64], rewards[:64] = torch.tensor([1.0, -1.0]), torch.tensor([0.0, 1.0]), 1.0
        return one_step(replace(from_features(state[:, None]), base=torch.zeros(ROWS, 2)), actions, rewards)

    learner, fresh = algorithm.learner, batch(torch.Generator().manual_seed(1))
    assert all("value_loss" in metrics for metrics in learn(learner, 500, batch))
    values = learner.critics(learner.network.encoder(fresh.encoded), learner.critic_action(fresh.choice, fresh.encoded))
    shares = algorithm.agent.choose(fresh.encoded, None) / 0.05
    assert (values - fresh.reward).abs().mean() < 0.04
    assert (shares[:, 0] - fresh.encoded.vector[:, 0] / 2).abs().mean() < 0.1 and not shares[:, 1].any()


def test_the_noise_goes_to_that_which_a_linear_sampler_turns_into_the_best_action(tmp_path):
    config = DSRLConfig(**QUICK, noise_bound=2.0, actor_learning_rate=1e-3, target_entropy=-1.5)
    algorithm = start(config, LineConfig().spec(), tmp_path)
    matrix, offset = torch.tensor([[0.3, 0.1, 0.0], [-0.1, 0.3, 0.0], [0.0, 0.1, 0.3]]), torch.tensor([0.1, 0.0, -0.1])
    best, encoded = torch.tensor([0.3, -0.25, 0.0]), from_features(torch.zeros(ROWS, 1))

    def batch(generator):
        choices = 2 * torch.rand((ROWS, 3), generator=generator) - 1
        return one_step(encoded, choices, -(2.0 * choices @ matrix.T + offset - best).square().sum(dim=1))

    learn(algorithm.learner, 700, batch)
    found = 2.0 * algorithm.agent.choose(encoded, None)[0].detach()
    torch.testing.assert_close(found, torch.linalg.solve(matrix, best - offset), atol=0.25, rtol=0)


@pytest.mark.parametrize(("target", "rises"), [(0.6, True), (-3.0, False)])
def test_the_temperature_moves_towards_the_target_entropy(tmp_path, target, rises):
    learner = start(DSRLConfig(critic_only_updates=0, target_entropy=target), LineConfig().spec(), tmp_path).learner
    encoded = from_features(torch.zeros(ROWS, 1))
    metrics = learn(learner, 10, lambda _: one_step(encoded, torch.zeros(ROWS, 3), torch.zeros(ROWS)))
    assert (metrics[-1]["temperature"] > metrics[1]["temperature"]) == rises


def test_a_target_is_the_least_of_a_random_pair_of_the_slow_critics(tmp_path):
    learner = start(DSRLConfig(critics=4, critic_subset=2, value_head="scalar"), LineConfig().spec(), tmp_path).learner
    learner.targets.weights[-1].zero_()
    learner.targets.biases[-1].copy_(torch.tensor([-0.5, 0.2, 0.4, 0.8])[:, None, None])
    encoded, generator = from_features(torch.zeros(1, 1)), torch.Generator().manual_seed(0)
    batch = Transitions(encoded, torch.zeros(1, 3), torch.zeros(1), torch.tensor([0.5]), encoded, 0 * encoded.vector)
    found = [round(learner.target(batch, generator).item(), 3) for _ in range(600)]
    shares = {value: found.count(value) / 600 for value in found}
    assert shares == pytest.approx({0.0: 3 / 6, 0.1: 2 / 6, 0.2: 1 / 6}, abs=0.06)


def test_only_the_critics_train_the_encoder_and_the_actor_waits_for_them(tmp_path):
    config = ResidualConfig(**UNGUARDED, encoder="trained", critic_only_updates=2, actor_every=1)
    algorithm = start(config, DartsConfig().spec(), tmp_path)
    learner, network = algorithm.learner, algorithm.agent.network
    frames = torch.randint(256, (8, 1, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    encoded = replace(from_features(torch.zeros(8, 1)), frames=frames, base=torch.zeros(8, 2))
    batch, eye = one_step(encoded, torch.zeros(8, 2), torch.ones(8)), network.encoder.eyes[0].maps[0].weight
    before = eye.clone()
    learn(learner, 2, lambda _: batch)
    assert not torch.equal(eye, before) and not network.head[-1].weight.any()
    learn(learner, 1, lambda _: batch)
    assert network.head[-1].weight.any()
    assert all(weight.grad is None for weight in (*network.parameters(), *learner.critics.parameters()))
