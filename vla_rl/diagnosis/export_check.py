"""The check of `vla-rl export`: loaded again, an export must act as its source does on made-up observations."""

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import EnvSpec
from vla_rl.policy import Batch, Policy, TokenPolicy, probe_observation
from vla_rl.sampling.base import SamplerConfig

_PROBES = 3  # observations
_ROUNDING = 1e-5  # the difference that is always allowed
_LOST_SHARE = 0.02  # how much of the adapters' effect may be lost in merging them


class ReferenceActions:
    """The actions of `policy`, which is not kept. A difference is a mean, as a share of each coordinate's scale.

    Attributes:
        adapter_effect: the difference that the policy's adapters make, or 0 if it has none.
        tolerance: the largest difference that an export may have.
    """

    def __init__(self, policy: Policy, sampler: SamplerConfig, spec: EnvSpec) -> None:
        self._sampler, self._spec = sampler, spec
        self._actions = _actions(policy, sampler, spec)
        self._scale = _scale(policy, spec)
        self.adapter_effect = 0.0
        if (unadapted := policy.without_adapters()) is not None:
            with unadapted:
                self.adapter_effect = self.difference(policy)
        self.tolerance = max(_ROUNDING, _LOST_SHARE * self.adapter_effect)

    def difference(self, policy: Policy) -> float:
        actions = _actions(policy, self._sampler, self._spec)
        return float(((actions - self._actions).abs() / self._scale).mean())


@torch.no_grad()
def _scale(policy: Policy, spec: EnvSpec) -> Tensor:
    """Return `[D]`: one unit of the head's output in the environment's units, but at least 1% of the actions."""
    context = policy.condition(policy.encode(probe_observation(spec, 1, policy.history)))
    ones = torch.ones(1, policy.horizon, policy.width, device=policy.device)
    low, high = (policy.to_env(sign * ones, context)[0, 0].cpu() for sign in (-1, 1))
    return torch.maximum((high - low).abs() / 2, 0.01 * high.abs()).clamp(min=torch.finfo().eps)


@torch.no_grad()
def _actions(policy: Policy, sampler: SamplerConfig, spec: EnvSpec) -> Tensor:
    context = policy.condition(policy.encode(probe_observation(spec, _PROBES, policy.history)))
    if isinstance(policy, TokenPolicy):
        actions = _mean_actions(policy, context)
    else:
        actions = sampler.build(policy).act(context, [np.random.default_rng(row) for row in range(_PROBES)])
    return policy.to_env(actions, context)[:, policy.executed].cpu()


def _mean_actions(policy: TokenPolicy, context: Batch) -> Tensor:
    """Average over tokens: on made-up frames they are nearly tied, so rounding could change the likeliest."""
    tokens = torch.full((_PROBES, policy.horizon, policy.width), policy.bins // 2, device=policy.device)
    choices = torch.stack([policy.from_tokens(torch.full_like(tokens, n)) for n in range(policy.bins)], dim=3)
    return (policy(context, tokens).softmax(dim=3) * choices).sum(dim=3)
