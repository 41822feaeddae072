"""Joining a policy and a sampler into an `Agent`, which turns observations into the environment's actions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Agent, Batch, Memory, Model, Overlaps, concatenate, require_open
from vla_rl.sampling.base import Sampler, SamplerConfig, micro_batches


def deploy(policy: Model, sampler: SamplerConfig) -> Agent:
    """Return `policy` as an agent that acts without exploring. One that is an `Agent` already ignores `sampler`."""
    return policy if isinstance(policy, Agent) else SampledPolicy(sampler.build(require_open(policy, "A sampler")))


class SampledPolicy(Agent):
    """An `Agent` made of a `sampler` and its `policy`. It shares their weights, and so follows their training.

    Each method takes one `Memory` for each row, whose generator gives that row's noise. Observations that are too many
    for the device are processed in parts.
    """

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler, self.policy = sampler, sampler.policy
        for name in ("label", "conventions", "chunk", "history", "caveats"):
            setattr(self, name, getattr(self.policy, name))
        self.takes_overlaps = sampler.takes_overlaps

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        """Return the chunk `[B, C, D]` to execute, in the environment's units."""
        parts = micro_batches(self.sampler, observation)
        return np.concatenate([self.act_on(self.look(part), memories[rows]) for rows, part in parts])

    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        """Return all predicted actions from now on, `[B, H - lead, D]`, guided by any `overlaps` that it takes."""
        parts = micro_batches(self.sampler, observation)
        return np.concatenate([self._plan(part, memories[rows], (overlaps or ())[rows]) for rows, part in parts])

    @torch.no_grad()
    def look(self, observation: Observation) -> Batch:
        """Return the context of `observation`, without gradients: what the sampler's methods take."""
        parts = micro_batches(self.sampler, observation)
        contexts = [self.policy.condition(self.policy.encode(part)) for _, part in parts]
        return contexts[0] if len(contexts) == 1 else concatenate(contexts)

    @torch.no_grad()
    def act_on(self, context: Batch, memories: Sequence[Memory]) -> np.ndarray:
        """Like `act`, from a `context` that `look` returned."""
        return self.executable(self.sampler.act(context, [each.rng for each in memories]), context)

    @torch.no_grad()
    def executable(self, actions: Tensor, context: Batch) -> np.ndarray:
        """Convert the head's `actions` `[B, H, W]` to the environment's chunk `[B, C, D]`."""
        return self.policy.to_env(actions, context)[:, self.policy.executed].cpu().numpy()

    def save(self, folder: Path) -> None:
        self.policy.save(folder)

    @torch.no_grad()
    def _plan(self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps) -> np.ndarray:
        context, rngs = self.look(observation), [each.rng for each in memories]
        if self.takes_overlaps and any(overlaps):
            actions = self.sampler.continue_from(context, rngs, overlaps)
        else:
            actions = self.sampler.act(context, rngs)
        return self.policy.to_env(actions, context)[:, self.policy.lead :].cpu().numpy()
