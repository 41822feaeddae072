"""Observations with the action that a demonstrator took there: from a dataset, or from the simulator's expert."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from vla_rl.contracts import Env, Episode, Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.recording import Expert
from vla_rl.policy import Agent, Memory
from vla_rl.rollout.play import Playing, play

_KEPT_PER_EPISODE = 48  # of the expert's, at most: an episode's length is not known beforehand


@dataclass(frozen=True)
class Moments:
    """In order of episode and time. `source` names the demonstrator for people."""

    source: str
    observation: Observation
    actions: np.ndarray  # [N, D]


def from_dataset(
    demonstrations: Sequence[Demonstration], count: int, history: int, sizes: Mapping[str, tuple[int, int]]
) -> Moments:
    """`count` of them, evenly spaced, with frames of the simulator's `sizes`."""
    wanted, number = set(spaced(sum(map(len, demonstrations)), count)), 0
    seen, actions = [], []
    for each in demonstrations:
        for observation, action in zip(each.with_history(history), each.actions, strict=True):
            if number in wanted:
                seen.append(resized(observation, sizes))
                actions.append(action)
            number += 1
    return Moments("the demonstrations", Observation.concat(seen), np.stack(actions))


def from_expert(env: Env, plan: Sequence[Episode], count: int, history: int) -> Moments | None:
    """Of the expert's successes, if it has any. Raises `InputError` if the simulator has no expert."""
    watched = _Watched(env, history)
    kept = [
        pair for outcome in play(env, plan, watched, 0) if outcome.success for pair in watched.kept[outcome.episode]
    ]
    if not kept:
        return None
    seen, actions = zip(*(kept[number] for number in spaced(len(kept), count)), strict=True)
    return Moments("the scripted expert", Observation.concat(seen), np.stack(actions))


def first_actions(agent: Agent, observation: Observation, at_once: int) -> np.ndarray:
    """`[N, D]`. Row n always gets the same noise, so that two calls differ only by what the agent saw."""
    rows = range(len(observation))
    batches = (rows[first : first + at_once] for first in rows[::at_once])
    chunks = [agent.act(observation.take(each), [Memory(np.random.default_rng(n)) for n in each]) for each in batches]
    return np.concatenate(chunks)[:, 0].astype(np.float64)


def spaced(total: int, count: int) -> list[int]:
    """At most `count` numbers below `total`, evenly spread."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def resized(observation: Observation, sizes: Mapping[str, tuple[int, int]]) -> Observation:
    """With only the cameras in `sizes`."""
    images = {
        role: np.array([Image.fromarray(frame).resize(sizes[role][::-1], Image.Resampling.BOX) for frame in frames])
        for role, frames in observation.images.items()
        if role in sizes
    }
    return replace(observation, images=images, earlier=tuple(resized(each, sizes) for each in observation.earlier))


class _Watched(Expert):
    def __init__(self, env: Env, history: int) -> None:
        super().__init__(env, imperfection=0.0)
        self.history = history
        self._every = -(-max(task.max_steps for task in env.spec.tasks) // _KEPT_PER_EPISODE)
        self.kept: dict[Episode, list[tuple[Observation, np.ndarray]]] = defaultdict(list)

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        actions = super().act(observation, playing)
        for row, each in enumerate(playing):
            if not each.chunks:
                self.kept[each.episode].clear()
            if each.steps % self._every == 0:
                self.kept[each.episode].append((observation.take([row]).on_host(), actions[row, 0]))
        return actions
