"""Real-time chunking (Black et al., 2025): a flow is guided to agree with the actions that are already under way.

The form and the constants are those of LeRobot's `RTCProcessor`. It holds the velocity constant where the paper
differentiates through the network, so guidance costs no backward pass.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vla_rl.policy import Batch, FlowPolicy, Overlaps

_LARGEST_GAIN = 10.0  # the paper's β
_GUIDED_ACTIONS = 10  # LeRobot's `execution_horizon`


@dataclass(frozen=True)
class RTCGuidance:
    """The actions that a new chunk should agree with, and how strongly at each position."""

    target: Tensor  # [B, H, W], in the head's units
    weights: Tensor  # [B, H, 1]

    @classmethod
    def towards(cls, overlaps: Overlaps, policy: FlowPolicy, context: Batch) -> Self:
        """Convert `overlaps` with the new `context`, so that relative actions start from the new state."""
        actions = torch.zeros(len(overlaps), policy.horizon, policy.conventions.action.size)
        weights = torch.zeros(len(overlaps), policy.horizon, 1)
        for row, overlap in enumerate(overlaps):
            if overlap is None:
                continue
            count = min(len(overlap.actions), policy.horizon - policy.lead, max(_GUIDED_ACTIONS, overlap.executed))
            guided = slice(policy.lead, policy.lead + count)
            actions[row, guided] = torch.tensor(overlap.actions[:count])
            weights[row, guided, 0] = _fading(overlap.executed, count)
        return cls(policy.from_env(actions.to(policy.device), context), weights.to(policy.device))

    def correct(self, velocity: Tensor, x: Tensor, time: float) -> Tensor:
        """Return the `velocity` at `x`, changed so that the actions which it predicts come nearer to the target."""
        gain = min((time**2 + (1 - time) ** 2) / (time * (1 - time)), _LARGEST_GAIN) if time < 1 else _LARGEST_GAIN
        return velocity - gain * self.weights * (self.target - (x - time * velocity))


def _fading(executed: int, count: int) -> Tensor:
    """Return weights `[count]`: 1 for the executed actions, then falling linearly to 0 just after the last action."""
    return ((count - torch.arange(count)) / (count - min(executed, count) + 1)).clamp(max=1)
