"""Playing exploratory episodes and keeping what an on-policy learner needs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor

from vla_rl.contracts import Env, EnvSpec, Episode, InputError, Observation, Step
from vla_rl.policy import Batch, Policy
from vla_rl.rollout.play import Actor, Outcome, Playing, play
from vla_rl.sampling.base import Sampler


@dataclass(frozen=True)
class Decisions(Batch):
    """One row per chunk: all that is needed to score it again without the frozen backbone."""

    context: Batch
    trace: Batch


@dataclass(frozen=True)
class Chunks(Batch):
    """The small facts about the same chunks."""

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
    """`chunks` run episode by episode, in order of time. Chunk n is row `rows[n]` of `store`."""

    chunks: Chunks
    store: Decisions
    rows: Tensor
    outcomes: list[Outcome]
    inference_s: float

    def decisions(self, index: Tensor) -> Decisions:
        return self.store[self.rows[index]]


def collect_rollout(
    env: Env,
    plan: Sequence[Episode],
    sampler: Sampler,
    seed: int,
    annealed: float,
    final_features: bool = False,
    on_finish: Callable[[Outcome], None] = lambda outcome: None,
) -> Rollout:
    limits = [env.spec.task(episode.task).max_steps for episode in plan]
    explorer = _Explorer(sampler, annealed, limits, final_features)
    outcomes = play(env, plan, explorer, seed, on_finish=on_finish)
    assert explorer.store is not None, "the plan was empty"
    decisions, chunks = explorer.store
    rows = torch.tensor(sorted(explorer.written))
    return Rollout(chunks[rows], decisions, rows, outcomes, explorer.inference_s)


class _Explorer(Actor):
    """Writes each chunk to a row that depends on its episode and time alone, never on the batch."""

    def __init__(self, sampler: Sampler, annealed: float, limits: list[int], final_features: bool) -> None:
        self._sampler, self._policy = sampler, sampler.policy
        self._annealed, self._limits, self._final_features = annealed, limits, final_features
        self._first_rows = np.cumsum([0] + [math.ceil(limit / self._policy.chunk) for limit in limits]).tolist()
        self.store: tuple[Decisions, Chunks] | None = None
        self.written: list[int] = []
        self.inference_s = 0.0

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        started = time.perf_counter()
        self._context = self._policy.encode(observation)
        self._sample = self._sampler.explore(self._context, [each.rng for each in playing], self._annealed)
        chunk = self._policy.to_env(self._sample.actions, self._context)[:, : self._policy.chunk].cpu().numpy()
        self.inference_s += time.perf_counter() - started
        return chunk

    def witness(self, step: Step, playing: Sequence[Playing]) -> None:
        features = self._policy.features(self._context)
        final = torch.zeros_like(features)
        if self._final_features and (cut := np.flatnonzero(step.truncated).tolist()):
            final[cut] = self._policy.features(self._policy.encode(step.observation.take(cut)))
        decisions = Decisions(self._context, self._sample.trace)
        chunks = Chunks(
            log_probs=self._sample.log_probs,
            features=features,
            time_left=torch.tensor([1 - each.steps / self._limits[each.number] for each in playing]),
            reward=torch.as_tensor(step.rewards).sum(dim=1).float(),
            steps=torch.as_tensor(step.steps),
            terminated=torch.as_tensor(step.terminated),
            truncated=torch.as_tensor(step.truncated),
            final_features=final,
        )
        if self.store is None:
            self.store = decisions.allocate(self._first_rows[-1]), chunks.allocate(self._first_rows[-1])
        rows = [self._first_rows[each.number] + each.chunks for each in playing]
        self.store[0][torch.tensor(rows)] = decisions
        self.store[1][torch.tensor(rows)] = chunks
        self.written += rows


def check_memory(policy: Policy, spec: EnvSpec, episodes: int) -> None:
    """Refuse a rollout whose contexts would not fit if every episode ran to its limit."""
    blank = Observation(
        {role: np.zeros((1, *size, 3), np.uint8) for role, size in spec.cameras.items()},
        {name: np.zeros((1, size)) for name, size in spec.state.items()},
        (spec.tasks[0].instruction,),
    )
    chunks = math.ceil(max(task.max_steps for task in spec.tasks) / policy.chunk)
    needed, free = episodes * chunks * policy.encode(blank).nbytes, psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"The frozen contexts of {episodes} episodes can take {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} "
            f"GiB of memory is free. Lower algo.episodes to {max(1, int(0.8 * episodes * free / needed))}."
        )
