"""Playing an iteration's episodes with exploration, and keeping what an on-policy update needs."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Env, EnvSpec, Episode, Observation, Step
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.policy import Batch, Policy, concatenate
from vla_rl.rollout.contexts import ContextCache
from vla_rl.rollout.play import EpisodeState, OnFinish, Outcome, Player, noop, play
from vla_rl.sampling.base import Sampler, micro_batches


@dataclass(frozen=True)
class Chunks(Batch):
    """All that is kept of N chunks but their contexts. It is on the host."""

    trace: Batch  # the sampler's record of its noise, from which it scores the actions again
    log_probs: Tensor  # [N, S, C, D] when acting
    features: Tensor  # [N, F]: the policy's summary of the observation, for a critic
    time_left: Tensor  # [N] as a fraction of the step limit
    reward: Tensor  # [N] summed over the chunk
    steps: Tensor  # [N] actions executed
    terminated: Tensor  # [N]
    truncated: Tensor  # [N]
    final_features: Tensor  # [N, F] of the last observation where truncated, if asked for; else zero


@dataclass(frozen=True)
class Rollout:
    """One iteration's episodes. `outcomes` are those of all ranks, and the N `chunks` are this rank's alone."""

    chunks: Chunks  # episode by episode, in order of time
    episode: Tensor  # [N]: each chunk's place in `outcomes`
    rows: Tensor  # [N]: each chunk's row in `contexts`
    contexts: ContextCache
    outcomes: list[Outcome]
    cut_short: Tensor  # [N]: whether each chunk's episode ended before its step limit
    stale: bool = False  # whether earlier weights than the present ones may have played it

    @property
    def returns(self) -> Tensor:
        """`[len(outcomes)]`: each episode's sum of rewards. Index it with `episode` to get one for each chunk."""
        return torch.tensor([outcome.reward for outcome in self.outcomes])


@dataclass(frozen=True)
class RolloutRequest:
    """What to play for a rollout."""

    plan: Sequence[Episode]
    seed: int
    progress: float = 0.0  # of the annealing of the sampler's noise, from 0 to 1
    final_features: bool = False  # whether to encode the last observation of a truncated episode


class Collector:
    """Plays rollouts in this process. Each episode has a place, and the places are dealt to the ranks in turn.

    Every rank learns all outcomes, and keeps the chunks of its own episodes.
    """

    def __init__(self, sampler: Sampler, contexts: ContextCache, ranks: LearnerGroup = SINGLE_RANK) -> None:
        self._sampler, self._contexts, self._ranks = sampler, contexts, ranks
        self._stale = False

    @property
    def inference_s(self) -> float:
        """The seconds that the policy has taken in this process, for the present rollout."""
        return self._recorder.inference_s

    def play(
        self, env: Env, request: RolloutRequest, on_finish: OnFinish = noop, upcoming: Iterable[RolloutRequest] = ()
    ) -> list[Outcome]:
        """Drop the last rollout and play a new one. Returns the outcomes of all ranks, in the plan's order.

        `upcoming` are the requests of the next iterations, which a collector on a cluster may begin already.
        """
        self._contexts.clear()
        self._request, self._spec = request, env.spec
        self._outcomes: dict[int, Outcome] = {}
        places = math.ceil(len(request.plan) / self._ranks.size)
        self._recorder = ChunkRecorder(env.spec, self._sampler, self._contexts, places, request)
        return self.play_instead(env, dict(enumerate(request.plan)), on_finish)

    def play_instead(self, env: Env, episodes: Mapping[int, Episode], on_finish: OnFinish = noop) -> list[Outcome]:
        """Play `episodes`, each in place of the rollout's episode under its key. Returns their outcomes."""
        ranks = self._ranks
        own = {place: episode for place, episode in episodes.items() if place % ranks.size == ranks.rank}
        plan, own_places = list(own.values()), [place // ranks.size for place in own]
        with ranks.shared_errors():
            outcomes = self._play_own(env, plan, own_places, on_finish)
        for theirs in ranks.all_gather(dict(zip(own, outcomes, strict=True))):
            self._outcomes |= theirs
        return [self._outcomes[place] for place in episodes]

    def rollout(self, places: Sequence[int] | None = None) -> Rollout:
        """Return the rollout of the episodes at `places`, by default all."""
        ranks, places = self._ranks, sorted(self._outcomes) if places is None else places
        numbers: list[int] = []
        rows: list[int] = []
        for number, place in enumerate(places):
            if place % ranks.size == ranks.rank:
                rows += self._recorder.rows[place // ranks.size]
                numbers += [number] * (len(rows) - len(numbers))
        episode, outcomes = torch.tensor(numbers, dtype=torch.long), [self._outcomes[place] for place in places]
        cut_short = torch.tensor([each.steps < self._spec.task_of(each.episode).max_steps for each in outcomes])
        chunks, context_rows = self._recorder.chunks(rows), torch.tensor(rows, dtype=torch.long)
        return Rollout(chunks, episode, context_rows, self._contexts, outcomes, cut_short[episode], self._stale)

    def _play_own(self, env: Env, plan: list[Episode], places: list[int], on_finish: OnFinish) -> list[Outcome]:
        return self._recorder.play(env, plan, places, on_finish)


@dataclass(frozen=True)
class _Choice(Batch):
    """What acting gave, until its outcome is known."""

    actions: Tensor  # [B, C, D], the environment's
    trace: Batch
    log_probs: Tensor
    features: Tensor


def chunks_per_episode(spec: EnvSpec, policy: Policy) -> int:
    """Return the most chunks that an episode can take."""
    return math.ceil(max(task.max_steps for task in spec.tasks) / policy.chunk)


class Contexts(Protocol):
    def put(self, rows: list[int], encoded: Batch, observation: Observation) -> None: ...

    def forget(self, rows: Iterable[int]) -> None: ...


class ChunkRecorder(Player):
    """Explores, and records the chunks of up to `places` episodes.

    A chunk's row depends on its episode's place and on its time, never on the batch in which it was played.
    """

    overlaps = True

    def __init__(
        self, spec: EnvSpec, sampler: Sampler, contexts: Contexts, places: int, request: RolloutRequest
    ) -> None:
        self._spec, self._sampler, self._policy, self._request = spec, sampler, sampler.policy, request
        self._contexts, self._stride = contexts, chunks_per_episode(spec, self._policy)
        self._chunks: Chunks | None = None
        self._acted: dict[int, _Choice] = {}  # by the first slot of a batch
        self.rows: list[list[int]] = [[] for _ in range(places)]  # by place
        self.history, self.final_frames = self._policy.history, request.final_features
        self.inference_s = 0.0

    def play(self, env: Env, plan: Sequence[Episode], places: Sequence[int], on_finish: OnFinish) -> list[Outcome]:
        """Play `plan`. Each episode replaces whatever was in its entry of `places`."""
        self._places = places
        for place in places:
            self._empty(place)
        return play(env, plan, self, self._request.seed, on_finish=on_finish)

    def adopt(self, place: int, chunks: Chunks) -> list[int]:
        """Take in an episode that another recorder played. Returns the rows where its contexts belong."""
        self._empty(place)
        self.rows[place] = [place * self._stride + number for number in range(len(chunks))]
        self._write(self.rows[place], chunks)
        return self.rows[place]

    def chunks(self, rows: list[int]) -> Chunks:
        assert self._chunks is not None, "nothing was played"
        return self._chunks[torch.tensor(rows, dtype=torch.long)]

    @torch.no_grad()
    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        started = time.perf_counter()
        for each in playing:
            if not each.chunks:
                self._empty(self._places[each.number])
        parts = micro_batches(self._sampler, observation)
        choice = concatenate([self._choose(part, playing[rows]) for rows, part in parts])
        self._acted[playing[0].slot] = choice
        self.inference_s += time.perf_counter() - started
        return choice.actions.numpy()

    def _choose(self, observation: Observation, playing: Sequence[EpisodeState]) -> _Choice:
        """Explore, and return the result on the host. The contexts are stored first, to travel meanwhile."""
        policy, rows = self._policy, [self._row(each) for each in playing]
        encoded = policy.encode(observation)
        self._contexts.put(rows, encoded, observation)
        for each, row in zip(playing, rows, strict=True):
            self.rows[self._places[each.number]].append(row)
        context = policy.condition(encoded)
        sample = self._sampler.explore(context, [each.rng for each in playing], self._request.progress)
        actions = policy.to_env(sample.actions, context)[:, policy.executed]
        return _Choice(actions, sample.trace, sample.log_probs, policy.features(context)).to(torch.device("cpu"))

    @torch.no_grad()
    def on_step(self, step: Step, playing: Sequence[EpisodeState]) -> None:
        choice = self._acted.pop(playing[0].slot)
        policy, final = self._policy, torch.zeros_like(choice.features)
        if self.final_frames and (cut := np.flatnonzero(step.truncated).tolist()):
            for rows, part in micro_batches(self._sampler, step.observation.take(cut)):
                final[cut[rows]] = policy.features(policy.condition(policy.encode(part))).cpu()
        limits = [self._spec.task_of(each.episode).max_steps for each in playing]
        chunks = Chunks(
            trace=choice.trace,
            log_probs=choice.log_probs,
            features=choice.features,
            time_left=torch.tensor([1 - each.steps / limit for each, limit in zip(playing, limits, strict=True)]),
            reward=torch.as_tensor(step.rewards).sum(dim=1).float(),
            steps=torch.as_tensor(step.steps),
            terminated=torch.as_tensor(step.terminated),
            truncated=torch.as_tensor(step.truncated),
            final_features=final,
        )
        self._write([self._row(each) for each in playing], chunks)

    def _write(self, rows: list[int], chunks: Chunks) -> None:
        if self._chunks is None:
            self._chunks = chunks.allocate(len(self.rows) * self._stride)
        self._chunks[torch.tensor(rows)] = chunks

    def _empty(self, place: int) -> None:
        self._contexts.forget(self.rows[place])
        self.rows[place] = []

    def _row(self, each: EpisodeState) -> int:
        return self._places[each.number] * self._stride + each.chunks
