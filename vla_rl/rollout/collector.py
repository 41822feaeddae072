"""Playing exploratory episodes and keeping what an on-policy learner needs."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Env, EnvSpec, Episode, Observation, Step
from vla_rl.policy import Batch, Policy, concatenate
from vla_rl.rollout.contexts import ContextCache
from vla_rl.rollout.play import EpisodeState, OnFinish, Outcome, Player, noop, play
from vla_rl.sampling.base import Sampler, micro_batches


@dataclass(frozen=True)
class Chunks(Batch):
    """All that is kept of N chunks but their contexts."""

    trace: Batch
    log_probs: Tensor  # [N, S, C, D] when acting
    features: Tensor  # [N, F]
    time_left: Tensor  # [N] as a fraction of the step limit
    reward: Tensor  # [N] summed over the chunk
    steps: Tensor  # [N] actions executed
    terminated: Tensor  # [N]
    truncated: Tensor  # [N]
    final_features: Tensor  # [N, F] of the last observation where truncated, if asked for; else zero


@dataclass(frozen=True)
class Rollout:
    """`chunks` run episode by episode, in order of time. They are this learner's, and `outcomes` everyone's."""

    chunks: Chunks
    episode: Tensor  # [N]: each chunk's place in `outcomes`
    rows: Tensor  # [N]: each chunk's row in `contexts`
    contexts: ContextCache
    outcomes: list[Outcome]
    stale: bool = False  # whether earlier weights than the present ones may have played it


@dataclass(frozen=True)
class _Choice(Batch):
    """What acting gave, until its outcome is known."""

    actions: Tensor  # [B, C, D], the environment's
    trace: Batch
    log_probs: Tensor
    features: Tensor


def chunks_per_episode(spec: EnvSpec, policy: Policy) -> int:
    """At most."""
    return math.ceil(max(task.max_steps for task in spec.tasks) / policy.chunk)


class Contexts(Protocol):
    def put(self, rows: list[int], encoded: Batch, observation: Observation) -> None: ...

    def forget(self, rows: Iterable[int]) -> None: ...


class Collector(Player):
    """Numbered places for `episodes` episodes. A chunk's row depends on its place and time, never on the batch."""

    overlaps = True

    def __init__(
        self,
        env: Env,
        sampler: Sampler,
        contexts: Contexts,
        episodes: int,
        seed: int,
        progress: float,
        final_features: bool = False,
    ) -> None:
        self._env, self._sampler, self._policy = env, sampler, sampler.policy
        self._seed, self._annealed, self.final_frames = seed, progress, final_features
        self._contexts, self._stride = contexts, chunks_per_episode(env.spec, self._policy)
        self._chunks: Chunks | None = None
        self._acted: dict[int, _Choice] = {}  # by the first slot of a batch
        self._outcomes: dict[int, Outcome] = {}
        self.rows: list[list[int]] = [[] for _ in range(episodes)]  # by place
        self.history = self._policy.history
        self.inference_s = self.reward = 0.0  # of all that was played, replaced episodes too

    def play(
        self, plan: Sequence[Episode], places: Sequence[int] | None = None, on_finish: OnFinish = noop
    ) -> list[Outcome]:
        """Each episode replaces whatever was in its place."""
        self._places = range(len(plan)) if places is None else places
        for place in self._places:
            self._empty(place)
        outcomes = play(self._env, plan, self, self._seed, on_finish=on_finish)
        for place, outcome in zip(self._places, outcomes, strict=True):
            self._close(place, outcome)
        return outcomes

    def adopt(self, place: int, outcome: Outcome, chunks: Chunks) -> list[int]:
        """Take in an episode that another collector played. Returns the rows where its contexts belong."""
        self._empty(place)
        self.rows[place] = [place * self._stride + number for number in range(len(chunks))]
        self._write(self.rows[place], chunks)
        self._close(place, outcome)
        return self.rows[place]

    def chunks(self, rows: list[int]) -> Chunks:
        assert self._chunks is not None, "nothing was played"
        return self._chunks[torch.tensor(rows, dtype=torch.long)]

    def rollout(self, places: Sequence[int] | None = None) -> Rollout:
        assert isinstance(self._contexts, ContextCache)
        places = sorted(self._outcomes) if places is None else places
        rows = [row for place in places for row in self.rows[place]]
        episode = [number for number, place in enumerate(places) for _ in self.rows[place]]
        numbers = torch.tensor([episode, rows], dtype=torch.long)
        outcomes = [self._outcomes[place] for place in places]
        return Rollout(self.chunks(rows), numbers[0], numbers[1], self._contexts, outcomes)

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
        """On the host. The contexts are put away first, so that they travel while the head denoises."""
        policy, rows = self._policy, [self._row(each) for each in playing]
        encoded = policy.encode(observation)
        self._contexts.put(rows, encoded, observation)
        for each, row in zip(playing, rows, strict=True):
            self.rows[self._places[each.number]].append(row)
        context = policy.condition(encoded)
        sample = self._sampler.explore(context, [each.rng for each in playing], self._annealed)
        actions = policy.to_env(sample.actions, context)[:, policy.executed]
        return _Choice(actions, sample.trace, sample.log_probs, policy.features(context)).to(torch.device("cpu"))

    @torch.no_grad()
    def on_step(self, step: Step, playing: Sequence[EpisodeState]) -> None:
        choice = self._acted.pop(playing[0].slot)
        policy, final = self._policy, torch.zeros_like(choice.features)
        if self.final_frames and (cut := np.flatnonzero(step.truncated).tolist()):
            for rows, part in micro_batches(self._sampler, step.observation.take(cut)):
                final[cut[rows]] = policy.features(policy.condition(policy.encode(part))).cpu()
        limits = [self._env.spec.task_of(each.episode).max_steps for each in playing]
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

    def _close(self, place: int, outcome: Outcome) -> None:
        assert self._chunks is not None
        self._outcomes[place] = outcome
        self.reward += float(self._chunks.reward[self.rows[place]].sum())

    def _row(self, each: EpisodeState) -> int:
        return self._places[each.number] * self._stride + each.chunks
