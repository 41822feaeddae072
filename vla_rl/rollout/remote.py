"""Exploring in another process, which holds a copy of the policy and sends back all that the learner needs."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from vla_rl.contracts import Array, Env, Episode, Observation, Step
from vla_rl.policy import Batch, concatenate
from vla_rl.rollout.collector import Chunks, Collector
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.sampling.base import Sampler

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class RolloutRequest:
    plan: Sequence[Episode]
    seed: int
    progress: float
    final_features: bool
    needs_observations: bool = False  # even where contexts are smaller, since the learner cannot keep them all


@dataclass(frozen=True)
class EpisodeResult:
    """One episode."""

    outcome: Outcome
    chunks: Chunks
    seen: Batch | Observation  # what `Policy.encode` gave for each chunk, or what it was given


class RemoteEnv(Env):
    """It plays whole plans, and takes no single actions."""

    staleness = 0  # updates that may lie between an order and learning from it

    @abstractmethod
    def order(self, order: RolloutRequest, sampler: Sampler) -> Callable[[OnFinish], list[EpisodeResult]]:
        """Begin with the weights that `sampler` has now. Returns what waits for the episodes, in the plan's order."""

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        raise self._elsewhere()

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        raise self._elsewhere()

    def wait(self) -> Step:
        raise self._elsewhere()

    def _elsewhere(self) -> TypeError:
        return TypeError("These simulators are stepped by inference actors. Use runtime.placement=shared.")


def fulfil(order: RolloutRequest, env: Env, sampler: Sampler, on_finish: OnFinish) -> list[EpisodeResult]:
    kept = _Smaller(order.needs_observations)
    collector = Collector(env, sampler, kept, len(order.plan), order.seed, order.progress, order.final_features)
    outcomes = collector.play(order.plan, on_finish=on_finish)
    return [
        EpisodeResult(outcome, collector.chunks(rows), kept.take(rows))
        for outcome, rows in zip(outcomes, collector.rows, strict=True)
    ]


class _Smaller:
    """Keeps contexts or observations, whichever are less to send."""

    def __init__(self, needs_observations: bool) -> None:
        self._observations = True if needs_observations else None
        self._contexts: dict[int, Batch] = {}
        self._views: dict[int, Observation] = {}

    def put(self, rows: list[int], encoded: Batch, observation: Observation) -> None:
        if self._observations is None:
            self._observations = observation.nbytes < encoded.nbytes
        if self._observations:
            observation = observation.on_host()
            self._views |= {row: observation.take([place]) for place, row in enumerate(rows)}
        else:
            encoded = encoded.to(_HOST)
            self._contexts |= {row: encoded[torch.tensor([place])] for place, row in enumerate(rows)}

    def forget(self, rows: Iterable[int]) -> None:
        """They will be written over, or never taken."""

    def take(self, rows: list[int]) -> Batch | Observation:
        if self._observations:
            return Observation.concat([self._views.pop(row) for row in rows])
        return concatenate([self._contexts.pop(row) for row in rows])
