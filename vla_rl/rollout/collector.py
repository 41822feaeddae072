"""Playing exploratory episodes and keeping what an on-policy learner needs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Env, EnvSpec, Episode, Observation, Step
from vla_rl.policy import Batch, Policy
from vla_rl.rollout.contexts import ContextCache
from vla_rl.rollout.play import Actor, Outcome, Playing, play
from vla_rl.sampling.base import Sampler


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
    """`chunks` run episode by episode, in order of time."""

    chunks: Chunks
    episode: Tensor  # [N]: each chunk's place in `outcomes`
    rows: Tensor  # [N]: each chunk's row in `contexts`
    contexts: ContextCache
    outcomes: list[Outcome]


def chunks_per_episode(spec: EnvSpec, policy: Policy) -> int:
    """At most."""
    return math.ceil(max(task.max_steps for task in spec.tasks) / policy.chunk)


class Collector(Actor):
    """Numbered places for `episodes` episodes. A chunk's row depends on its place and time, never on the batch."""

    def __init__(
        self,
        env: Env,
        sampler: Sampler,
        contexts: ContextCache,
        episodes: int,
        seed: int,
        annealed: float,
        final_features: bool = False,
    ) -> None:
        self._env, self._sampler, self._policy = env, sampler, sampler.policy
        self._seed, self._annealed, self._final_features = seed, annealed, final_features
        self._contexts, self._stride = contexts, chunks_per_episode(env.spec, self._policy)
        self._chunks: Chunks | None = None
        self._rows: list[list[int]] = [[] for _ in range(episodes)]
        self._outcomes: dict[int, Outcome] = {}
        self.history = self._policy.history
        self.inference_s = self.reward = 0.0  # of all that was played, replaced episodes too

    def play(
        self,
        plan: Sequence[Episode],
        places: Sequence[int] | None = None,
        on_finish: Callable[[Outcome], None] = lambda outcome: None,
    ) -> list[Outcome]:
        """Each episode replaces whatever was in its place."""
        self._places = range(len(plan)) if places is None else places
        for place in self._places:
            self._contexts.forget(self._rows[place])
            self._rows[place] = []
        outcomes = play(self._env, plan, self, self._seed, on_finish=on_finish)
        self._outcomes |= zip(self._places, outcomes, strict=True)
        return outcomes

    def rollout(self, places: Sequence[int] | None = None) -> Rollout:
        assert self._chunks is not None, "nothing was played"
        places = sorted(self._outcomes) if places is None else places
        rows = torch.tensor([row for place in places for row in self._rows[place]])
        episode = torch.tensor([number for number, place in enumerate(places) for _ in self._rows[place]])
        return Rollout(self._chunks[rows], episode, rows, self._contexts, [self._outcomes[place] for place in places])

    @torch.no_grad()
    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        policy, started = self._policy, time.perf_counter()
        encoded = policy.encode(observation)
        context = policy.condition(encoded)
        self._sample = self._sampler.explore(context, [each.rng for each in playing], self._annealed)
        self._features = policy.features(context)
        chunk = policy.to_env(self._sample.actions, context)[:, policy.executed].cpu().numpy()
        self._contexts.put([self._row(each) for each in playing], encoded, observation)
        self.inference_s += time.perf_counter() - started
        return chunk

    @torch.no_grad()
    def witness(self, step: Step, playing: Sequence[Playing]) -> None:
        policy, final = self._policy, torch.zeros_like(self._features)
        if self._final_features and (cut := np.flatnonzero(step.truncated).tolist()):
            final[cut] = policy.features(policy.condition(policy.encode(step.observation.take(cut))))
        limits = [self._env.spec.task(each.episode.task).max_steps for each in playing]
        chunks = Chunks(
            trace=self._sample.trace,
            log_probs=self._sample.log_probs,
            features=self._features,
            time_left=torch.tensor([1 - each.steps / limit for each, limit in zip(playing, limits, strict=True)]),
            reward=torch.as_tensor(step.rewards).sum(dim=1).float(),
            steps=torch.as_tensor(step.steps),
            terminated=torch.as_tensor(step.terminated),
            truncated=torch.as_tensor(step.truncated),
            final_features=final,
        )
        self.reward += float(chunks.reward.sum())
        if self._chunks is None:
            self._chunks = chunks.allocate(len(self._rows) * self._stride)
        self._chunks[torch.tensor([self._row(each) for each in playing])] = chunks
        for each in playing:
            self._rows[self._places[each.number]].append(self._row(each))

    def _row(self, each: Playing) -> int:
        return self._places[each.number] * self._stride + each.chunks
