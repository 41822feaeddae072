"""Exploring in another process, which holds a copy of the policy and sends back all that the learner needs."""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch

from vla_rl.contracts import Array, Env, Episode, Observation, Step
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.policy import Batch, concatenate
from vla_rl.rollout.collector import ChunkRecorder, Chunks, Collector, RolloutRequest
from vla_rl.rollout.contexts import ContextCache
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.sampling.base import Sampler, micro_batches

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class EpisodeResult:
    """One episode that was played elsewhere."""

    outcome: Outcome
    chunks: Chunks
    seen: Batch | Observation  # what `Policy.encode` gave for each chunk, or what it was given


class RemoteEnv(Env):
    """Simulators with a copy of the policy beside them. It plays whole plans, and takes no single actions."""

    staleness = 0  # updates that may lie between a request and learning from it

    @abstractmethod
    def request(
        self, request: RolloutRequest, sampler: Sampler, needs_observations: bool
    ) -> Callable[[OnFinish], list[EpisodeResult]]:
        """Begin to play with the weights that `sampler` has now. Returns a function that waits for the episodes.

        With `needs_observations` the learner cannot keep all contexts, so it gets observations even if larger.
        """

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        raise self._elsewhere()

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        raise self._elsewhere()

    def wait(self) -> Step:
        raise self._elsewhere()

    def _elsewhere(self) -> TypeError:
        return TypeError("These simulators are stepped by inference actors. Use runtime.placement=shared.")


class RemoteCollector(Collector):
    """Has a `RemoteEnv` play its rollouts. With staleness, that goes on to later iterations during an update."""

    def __init__(self, sampler: Sampler, contexts: ContextCache, ranks: LearnerGroup = SINGLE_RANK) -> None:
        super().__init__(sampler, contexts, ranks)
        self._ahead: deque[Callable[[OnFinish], list[EpisodeResult]]] = deque()  # requests for the next iterations
        self._begun: Callable[[OnFinish], list[EpisodeResult]] | None = None  # the request for this one

    def play(
        self, env: Env, request: RolloutRequest, on_finish: OnFinish = noop, upcoming: Iterable[RolloutRequest] = ()
    ) -> list[Outcome]:
        def begin(whole: RolloutRequest) -> Callable[[OnFinish], list[EpisodeResult]]:
            return self._send(env, replace(whole, plan=whole.plan[self._ranks.rank :: self._ranks.size]))

        assert isinstance(env, RemoteEnv)
        self._stale = bool(self._ahead)
        self._begun = self._ahead.popleft() if self._ahead else begin(request)
        self._ahead.extend(map(begin, islice(upcoming, len(self._ahead), env.staleness)))
        return super().play(env, request, on_finish)

    def _send(self, env: Env, request: RolloutRequest) -> Callable[[OnFinish], list[EpisodeResult]]:
        assert isinstance(env, RemoteEnv)
        return env.request(request, self._sampler, self._contexts.needs_observations)

    def _play_own(self, env: Env, plan: list[Episode], places: list[int], on_finish: OnFinish) -> list[Outcome]:
        wait, self._begun = self._begun or self._send(env, replace(self._request, plan=plan)), None
        return [self._accept(place, result) for place, result in zip(places, wait(on_finish), strict=True)]

    @torch.no_grad()
    def _accept(self, place: int, result: EpisodeResult) -> Outcome:
        rows = self._recorder.adopt(place, result.chunks)
        if not isinstance(result.seen, Observation):
            self._contexts.put(rows, result.seen, None)
            return result.outcome
        began = time.perf_counter()
        for part, observation in micro_batches(self._sampler, result.seen):
            self._contexts.put(rows[part], self._sampler.policy.encode(observation), observation)
        self._recorder.inference_s += time.perf_counter() - began
        return result.outcome


def play_request(
    env: Env, request: RolloutRequest, sampler: Sampler, needs_observations: bool, on_finish: OnFinish
) -> list[EpisodeResult]:
    """Play a `RemoteEnv.request` in the process that holds the simulators and the copy of the policy."""
    kept, count = _Smaller(needs_observations), len(request.plan)
    recorder = ChunkRecorder(env.spec, sampler, kept, count, request)
    outcomes = recorder.play(env, request.plan, range(count), on_finish)
    return [
        EpisodeResult(outcome, recorder.chunks(rows), kept.take(rows))
        for outcome, rows in zip(outcomes, recorder.rows, strict=True)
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
