"""Loading and running our side, and the fixtures that the two families' tests share. Imports no LeRobot."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.policies.pi0.scene import CPU, INSTRUCTIONS, SPEC, observation
from vla_rl.policy import DiffusionPolicy
from vla_rl.sampling import DiffusionSamplerConfig, FlowSDEConfig
from vla_rl_policies.diffusion import DiffusionPolicyConfig
from vla_rl_policies.smolvla import SmolVLAConfig

CONFIGS = {"diffusion": DiffusionPolicyConfig, "smolvla": SmolVLAConfig}


@pytest.fixture(scope="session")
def upstream():
    from tests.policies.lerobot import upstream

    return upstream


@pytest.fixture(scope="session")
def published(upstream, tmp_path_factory):
    """By kind, a checkpoint that LeRobot wrote, and under "vlm" the SmolVLM2 that the SmolVLA names."""
    return _published(upstream, tmp_path_factory.getbasetemp() / "published_by_lerobot")


@cache
def _published(upstream, root):
    vlm = upstream.write_vlm(root / "vlm")
    smolvla = upstream.write_smolvla(root / "smolvla", vlm, empty_cameras=1)
    return {"vlm": vlm, "smolvla": smolvla, "diffusion": upstream.write_diffusion(root / "diffusion")}


def load(kind, folder, spec=SPEC, **settings):
    return CONFIGS[kind](path=str(folder), **settings).load(spec, CPU)


def sampler_of(policy):
    return (DiffusionSamplerConfig() if isinstance(policy, DiffusionPolicy) else FlowSDEConfig()).build(policy)


def seen_at(step, policy):
    """The scene's observation number `step`, with the history that an episode loop gives it."""
    earlier = tuple(observation(max(each, 0)) for each in range(step - policy.history + 1, step))
    return replace(observation(step), earlier=earlier)


@torch.no_grad()
def chunk(policy, seen, generator):
    """The executed actions, from noise drawn in the order in which LeRobot draws it."""
    context, steps = policy.condition(policy.encode(seen)), policy.denoising_steps
    shape = (len(INSTRUCTIONS), policy.horizon, policy.width)
    x = torch.randn(shape, generator=generator)
    if isinstance(policy, DiffusionPolicy):
        noisy_steps = steps - 1 if policy.schedule.solver == "ddpm" else 0
        later = [torch.randn(shape, generator=generator) if k < noisy_steps else 0 * x for k in range(steps)]
        x = sampler_of(policy).denoise(context, torch.stack([x, *later], dim=1))
    else:
        for step in range(steps):
            x = x - policy(context, x, torch.full((len(x),), 1 - step / steps)) / steps
    return policy.to_env(x, context)[:, policy.executed]


def act(policy, steps=None):
    """The first `steps` actions `[B, steps, D]` of an episode: by default, one chunk."""
    generator, steps = torch.Generator().manual_seed(1), steps or policy.chunk
    chunks = [chunk(policy, seen_at(step, policy), generator) for step in range(0, steps, policy.chunk)]
    return torch.cat(chunks, dim=1)[:, :steps]


def head_loss(policy, context):
    x = torch.randn((len(context), policy.horizon, policy.width), generator=torch.Generator().manual_seed(2))
    when = torch.full((len(x),), 3 if isinstance(policy, DiffusionPolicy) else 0.5)
    return policy(context, x, when).square().mean()


def nudge(policy):
    """Move every trained weight, as training would."""
    generator = torch.Generator().manual_seed(3)
    for weight in policy.trainable().values():
        weight.data += 0.1 * weight[0].numel() ** -0.5 * torch.randn(weight.shape, generator=generator)
    return policy
