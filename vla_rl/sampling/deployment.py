"""Any policy as an `Agent`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Agent, Batch, Memory, Model, Overlaps, concatenate, require_open
from vla_rl.sampling.base import Sampler, SamplerConfig, micro_batches
from vla_rl.sampling.flow import FlowSampler


class SampledPolicy(Agent):
    """A policy with a head, and the sampler that drives it."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler, self.policy = sampler, sampler.policy
        for name in ("label", "conventions", "chunk", "history", "caveats"):
            setattr(self, name, getattr(self.policy, name))
        # Guidance overshoots ninefold in a lone denoising step, with no later one to take that back.
        self.takes_overlaps = isinstance(sampler, FlowSampler) and sampler.policy.denoising_steps > 1

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        parts = micro_batches(self.sampler, observation)
        return np.concatenate([self.act_on(self.look(part), memories[rows]) for rows, part in parts])

    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        parts = micro_batches(self.sampler, observation)
        return np.concatenate([self._plan(part, memories[rows], (overlaps or ())[rows]) for rows, part in parts])

    @torch.no_grad()
    def look(self, observation: Observation) -> Batch:
        parts = micro_batches(self.sampler, observation)
        contexts = [self.policy.condition(self.policy.encode(part)) for _, part in parts]
        return contexts[0] if len(contexts) == 1 else concatenate(contexts)

    @torch.no_grad()
    def act_on(self, context: Batch, memories: Sequence[Memory]) -> np.ndarray:
        return self.executable(self.sampler.act(context, [each.rng for each in memories]), context)

    @torch.no_grad()
    def executable(self, actions: Tensor, context: Batch) -> np.ndarray:
        """The head's actions `[B, H, W]` as the environment's chunk."""
        return self.policy.to_env(actions, context)[:, self.policy.executed].cpu().numpy()

    def save(self, folder: Path) -> None:
        self.policy.save(folder)

    @torch.no_grad()
    def _plan(self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps) -> np.ndarray:
        context, rngs = self.look(observation), [each.rng for each in memories]
        if self.takes_overlaps and any(overlaps) and isinstance(self.sampler, FlowSampler):
            actions = self.sampler.continue_from(context, rngs, overlaps)
        else:
            actions = self.sampler.act(context, rngs)
        return self.policy.to_env(actions, context)[:, self.policy.lead :].cpu().numpy()


def deploy(policy: Model, sampler: SamplerConfig) -> Agent:
    """`sampler` serves only a policy that needs one."""
    return policy if isinstance(policy, Agent) else SampledPolicy(sampler.build(require_open(policy, "A sampler")))
