"""The update schedule: which episodes are admitted, and how many updates they make due."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import torch

from vla_rl.algorithms.off_policy.buffers import ReplayBuffers
from vla_rl.algorithms.off_policy.learner import Learner
from vla_rl.algorithms.optimizer import not_finite
from vla_rl.algorithms.parts import Parts


@dataclass
class Tally:
    """The metrics of some updates."""

    updates: int = 0
    found: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def note(self, metrics: dict[str, float]) -> None:
        self.updates += 1
        for name, value in metrics.items():
            self.found[name].append(value)

    def merge(self, other: "Tally") -> None:
        self.updates += other.updates
        for name, values in other.found.items():
            self.found[name] += values

    def means(self) -> dict[str, float]:
        if self.updates and "value_loss" not in self.found:
            raise not_finite("critic")
        return {name: fmean(values) for name, values in self.found.items()}


class UpdateSchedule:
    """All of the learning, in whichever process it happens. It needs neither an environment nor the base."""

    def __init__(self, learner: Learner, buffers: ReplayBuffers) -> None:
        self.learner, self.buffers, self._config = learner, buffers, learner.config
        self._actions = 0
        self._steps = 0  # since the warm-up

    def admit(self, stop: int) -> None:
        """Admit the episodes before number `stop`. If they end the warm-up, all of their steps earn updates."""
        replay, steps = self.buffers.online, 0
        self.learner.has_demonstrations = self.buffers.demonstrations is not None
        while replay.next < stop:
            episode = replay.admit()
            steps, self._actions = steps + len(episode), self._actions + episode.actions
            # A rescue counts as a failure. Beside a person who rescues every episode, there would be no other.
            if self.learner.updates and episode.unaided_steps:
                self.learner.test_critics(partial(replay.newest, episode.unaided_steps), episode.unaided)
        if self._actions >= self._config.warmup_actions:
            if not self._steps:
                self.learner.network.encoder.fit(*self.buffers.numbers())
            self._steps += steps

    @property
    def due(self) -> int:
        config = self._config
        earned = config.critic_only_updates + math.floor(config.update_ratio * self._steps) if self._steps else 0
        return max(earned - self.learner.updates, 0)

    def update(self, generator: torch.Generator) -> dict[str, float]:
        return self.learner.update(self.buffers.draw(self._config.batch_size, generator), generator)

    def parts(self) -> Parts:
        replay = self.buffers.online
        counts = {"actions": torch.tensor(self._actions), "steps": torch.tensor(self._steps)}
        held = {"episodes": torch.tensor([replay.oldest, replay.next])}
        return self.learner.parts() | {"counts": counts, "replay": held}

    def load_parts(self, parts: Parts) -> None:
        """Replay stays empty: `held_episodes` says what to restore."""
        self.learner.load_parts(parts)
        self._actions, self._steps = int(parts["counts"]["actions"]), int(parts["counts"]["steps"])


def held_episodes(parts: Parts) -> tuple[int, int]:
    """The number of the oldest episode that replay held, and of the next."""
    oldest, following = parts["replay"]["episodes"].tolist()
    return oldest, following
