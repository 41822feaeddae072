from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal

from tests.toy_sims import ACTION
from tests.toys import GaussianFlow, Position, rngs
from vla_rl.contracts import Conventions
from vla_rl.policy import concatenate
from vla_rl.sampling import DiffusionSamplerConfig, FlowSDEConfig
from vla_rl_policies.mini.policy import MiniArchitecture, MiniContext, seeded_policy


def mini(kind):
    policy = seeded_policy(kind, MiniArchitecture([], {}, 1), Conventions(ACTION, {}, ("x",)))
    config = FlowSDEConfig(noise=0.5) if kind == "mini" else DiffusionSamplerConfig(noise=0.05)
    generator = torch.Generator().manual_seed(0)
    context = MiniContext(torch.randn(3, 11, generator=generator), torch.zeros(3, 2))
    return (
        config.build(policy),
        context,
        torch.randn(3, 5, 4, 2, generator=generator),
        torch.randn(3, 6, 2, 2, generator=generator),
    )


@pytest.mark.parametrize("step", range(4))
@pytest.mark.parametrize("kind", ["mini", "mini_diffusion"])
def test_a_branch_without_noise_ends_where_the_deployed_policy_does(kind, step):
    sampler, context, x, draws = mini(kind)
    draws[:, 0] = 0
    ends = sampler.branch(context, step, x, draws, 0.0)[1]
    torch.testing.assert_close(ends[:, 0], sampler.steer(context, x[:, 0]), atol=1e-5, rtol=1e-5)
    assert not torch.allclose(ends[:, 1], ends[:, 0], atol=1e-3)


@pytest.mark.parametrize("kind", ["mini", "mini_diffusion"])
def test_branches_of_mixed_steps_score_as_their_own_noise_at_the_exploring_deviation(kind):
    sampler, context, x, draws = mini(kind)
    entropies = sampler.score(context, sampler.explore(context, rngs(3), 0.0).trace).entropy[0, :, 0, 0]
    stds = (entropies - Normal(0.0, 1.0).entropy()).exp()
    steps = 0, 3, 1
    branches = concatenate(
        [sampler.branch(context[r : r + 1], steps[r], x[r : r + 1], draws[r : r + 1], 0.0)[0] for r in range(3)]
    )
    std = stds[list(steps)].view(3, 1, 1, 1)
    expected = Normal(0.0, std).log_prob(std * draws).sum(dim=(2, 3))
    torch.testing.assert_close(sampler.score_branches(context, branches, 0.0), expected, atol=1e-3, rtol=1e-4)


def test_the_groups_gradient_estimates_that_of_the_deployed_actions_value():
    policy, generator = GaussianFlow(), torch.Generator().manual_seed(0)
    sampler, context = FlowSDEConfig().build(policy), Position(torch.zeros(500, 1))
    x, total = torch.randn(500, 1, 3, 3, generator=generator), 0.0
    for step in range(4):
        branches, ends = sampler.branch(context, step, x, torch.randn(500, 16, 2, 2, generator=generator), 0.0)
        values = 2 * ends[:, :, 0, 0] - ends[:, :, 1, 1]
        advantages = (values - values.mean(dim=1, keepdim=True)) * 16 / 15  # a member is part of its own baseline
        total = total + (advantages * sampler.score_branches(context, branches, 0.0)).mean()
    # Moving the data's mean moves the deployed actions just as far.
    expected = torch.tensor([[2.0, 0, 0], [0, -1, 0], [0, 0, 0]])
    torch.testing.assert_close(torch.autograd.grad(total, policy.mean)[0], expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("step", range(3))
def test_a_branch_with_an_ancestral_solvers_own_noise_ends_where_that_solver_does(step):
    sampler, context, x, _ = mini("mini_diffusion")
    sampler.policy.schedule = replace(sampler.policy.schedule, solver="ddpm")
    sampler = sampler.config.build(sampler.policy)
    ends = sampler.branch(context, step, x, sampler.counted(x[:, step + 1, None]), 0.0)[1]
    assert sampler.solver_draws == 5
    torch.testing.assert_close(ends[:, 0], sampler.denoise(context, x), atol=1e-5, rtol=1e-5)
