"""The learner's passes through the policy. `vla_rl.distributed` has the same for several learners."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vla_rl.contracts import Observation
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.policy import Batch
from vla_rl.rollout.collector import Rollout
from vla_rl.sampling.base import Sampler, Scores


class Pass(nn.Module):
    """All that is trained, behind one `forward`."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler = sampler
        self.parts = nn.ModuleDict({name: each for name, each in vars(sampler).items() if isinstance(each, nn.Module)})

    def forward(self, encoded: Batch, trace: Batch) -> tuple[Tensor, Tensor]:
        scores = self.sampler.score(self.sampler.policy.condition(encoded), trace)
        return scores.log_probs, scores.entropy


class Scorer:
    """Use it within `learning`, and on the micro-batches that `passes` gives."""

    def __init__(self, sampler: Sampler, ranks: LearnerGroup = SINGLE_RANK) -> None:
        self.sampler, self.ranks = sampler, ranks
        self.weights = sampler.trainable()  # what the optimiser steps
        self._pass: nn.Module = Pass(sampler)

    @staticmethod
    def of(sampler: Sampler, ranks: LearnerGroup, probe: Observation) -> "Scorer":
        """`probe` is any one observation."""
        if ranks.size == 1:
            return Scorer(sampler, ranks)
        from vla_rl.distributed.replicated import Replicated
        from vla_rl.distributed.sharded import Sharded

        return (Sharded if ranks.sharded else Replicated)(sampler, ranks, probe)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Afterwards the sampler's policy has whatever the optimiser made of `weights`."""
        yield

    def passes(self, index: Tensor, micro_batch: int) -> Iterator[Tensor]:
        """Once they are through, `weights` hold the gradients of all learners. A pass may be empty."""
        yield from index.split(micro_batch)

    def score(self, rollout: Rollout, index: Tensor) -> Scores:
        trace = rollout.chunks.trace[index].to(self.sampler.policy.device)
        return Scores(*self._pass(rollout.contexts.get(rollout.rows[index]), trace))

    def backward(self, loss: Tensor) -> None:
        """`loss` is a share of the whole. DDP and FSDP average over the learners, where we want the sum."""
        (loss * self.ranks.size).backward()

    def whole_norm(self, norm: Tensor) -> Tensor:
        """Of the gradient, given that of `weights`."""
        return norm

    @torch.no_grad()
    def rescore(self, rollout: Rollout, chunks: Tensor, micro_batch: int, weights: Mapping[str, Tensor]) -> Tensor:
        """The log-likelihoods `[N, S, C, D]` on the host, under earlier `weights` or, with none, the present ones."""
        present = self.copy_weights() if weights else {}
        try:
            self._put(weights)
            rollout.contexts.announce(rollout.rows[chunks].split(micro_batch))
            return torch.cat([self.score(rollout, index).log_probs for index in self.passes(chunks, micro_batch)]).cpu()
        finally:
            self._put(present)

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    def _put(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self.weights[name].copy_(values)
