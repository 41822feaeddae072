"""A LIBERO-like spec and observations, and ways to use a policy. Imports no transformers."""

import numpy as np
import torch

from tests.policies.pi0.raw import INSTRUCTIONS
from tests.policies.pi0.scene import CPU, SPEC, observation
from vla_rl.policy import Motion, TokenPolicy
from vla_rl_policies.openvla import OFTConfig, OFTL1Config, OpenVLAConfig

CONFIGS = {"openvla": OpenVLAConfig, "openvla_oft": OFTConfig, "openvla_oft_l1": OFTL1Config}
KINDS = tuple(CONFIGS)


def load(kind, folder, spec=SPEC, device=CPU, **settings):
    return CONFIGS[kind](path=str(folder), **settings).load(spec, device)


def head_output(policy, seen=None):
    """Logits after fixed tokens, or the L1 head's actions."""
    context = policy.condition(policy.encode(seen or observation()))
    if not isinstance(policy, TokenPolicy):
        return policy(context)
    tokens = torch.arange(policy.horizon * policy.width, device=policy.device) * 37 % 256
    return policy(context, tokens.view(1, policy.horizon, -1).expand(len(context), -1, -1))


@torch.no_grad()
def act(policy, seen=None):
    """The greedy actions, for the environment."""
    context = policy.condition(policy.encode(seen or observation()))
    if not isinstance(policy, TokenPolicy):
        return policy.to_env(policy(context), context)
    tokens, _ = policy.generate(context, torch.zeros(len(context), policy.horizon, policy.width, policy.bins))
    return policy.to_env(policy.from_tokens(tokens), context)


@torch.no_grad()
def disturb(policy):
    """Move every trained weight, as training would."""
    generator = torch.Generator().manual_seed(2)
    for weight in policy.trainable().values():
        weight += 0.02 * torch.randn(weight.shape, generator=generator)
    return policy


def motions():
    """x runs evenly from 0 to 1, y from −0.5 to 0, the rest is 0.25, and the gripper is closed for a third."""
    count = 101 * len(INSTRUCTIONS)
    actions = np.full((count, 7), 0.25, np.float32)
    actions[:, 0] = np.repeat(np.linspace(0, 1, 101), len(INSTRUCTIONS))
    actions[:, 1] = -actions[:, 0] / 2
    actions[:, 6] = np.tile([1, -1, -1], 101)
    return [Motion(observation(), part) for part in np.split(actions, 101)]
