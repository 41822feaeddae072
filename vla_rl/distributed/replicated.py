"""DDP: every learner holds all weights, gradients and moments."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts import Observation
from vla_rl.distributed.group import LearnerGroup
from vla_rl.rollout.collector import Rollout
from vla_rl.sampling.base import Sampler, Scores


class Together(Scorer):
    """A learner with nothing to score must still take part in a pass. It scores a probe, and keeps no row of that."""

    def __init__(self, sampler: Sampler, ranks: LearnerGroup, probe: Observation) -> None:
        super().__init__(sampler, ranks)
        with torch.no_grad():
            encoded = sampler.policy.encode(probe)
            trace = sampler.explore(sampler.policy.condition(encoded), [np.random.default_rng(0)], 0.0).trace
        self._probe = encoded, trace

    @contextmanager
    def learning(self) -> Iterator[None]:
        with self.ranks.communicating():
            yield

    def score(self, rollout: Rollout, index: Tensor) -> Scores:
        if len(index):
            return super().score(rollout, index)
        return Scores(*(each[:0] for each in self._pass(*self._probe)))


class Replicated(Together):
    """The learners start from equal weights, which the run checks by their hash, so none are sent."""

    def __init__(self, sampler: Sampler, ranks: LearnerGroup, probe: Observation) -> None:
        super().__init__(sampler, ranks, probe)
        self._pass = self._ddp = DistributedDataParallel(
            self._pass,
            broadcast_buffers=False,
            init_sync=False,
            find_unused_parameters=True,  # such as the last layer of a backbone whose keys alone are read
            gradient_as_bucket_view=True,
        )

    def passes(self, index: Tensor, micro_batch: int) -> Iterator[Tensor]:
        *earlier, last = index.split(micro_batch)
        with self._ddp.no_sync():
            yield from earlier
        yield last
