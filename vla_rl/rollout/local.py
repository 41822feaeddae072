"""An environment of `World`s in this process."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import Env, EnvSpec, Episode, Observation, RunError, Step, Task, Video, World
from vla_rl.contracts.world import WorldConfig


@dataclass
class _Running:
    task: Task
    pictures: list[np.ndarray] | None
    steps: int = 0
    ended: bool = False


class LocalEnv(Env):
    """Owns the rules that every CPU simulator shares: clipping, the step limit and the sparse reward."""

    def __init__(self, config: WorldConfig, spec: EnvSpec, slots: int) -> None:
        self.spec, self.slots = spec, slots
        self._config = config
        self._worlds: dict[int, World] = {}  # built on first use, so idle slots cost nothing
        self._running: dict[int, _Running] = {}
        self._submitted: deque[tuple[list[int], np.ndarray, int]] = deque()

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        for slot, episode in zip(slots, episodes, strict=True):
            if slot not in self._worlds:
                self._worlds[slot] = self._config.make_world()
            world = self._worlds[slot]
            world.reset(episode)
            pictures = [world.picture()] if slot in film else None
            self._running[slot] = _Running(self.spec.task(episode.task), pictures)
        return self._observe(slots)

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        if actions.ndim != 3 or (len(actions), actions.shape[2]) != (len(slots), self.spec.action.size):
            raise ValueError(f"Expected actions [{len(slots)}, C, {self.spec.action.size}]: {actions.shape}.")
        if not np.isfinite(actions).all():
            raise RunError("The policy produced a non-finite action. Check its weights and statistics.")
        if idle := [slot for slot in slots if slot not in self._running or self._running[slot].ended]:
            raise ValueError(f"Slots {idle} have no running episode; reset them first.")
        self._submitted.append((list(slots), np.clip(actions, -1.0, 1.0).astype(np.float32), frames))

    def wait(self) -> Step:
        slots, actions, frames = self._submitted.popleft()
        steps = np.zeros(len(slots), dtype=np.int64)
        success = np.zeros(len(slots), dtype=bool)
        trails: list[list[Observation]] = [[] for _ in slots]
        for row, slot in enumerate(slots):
            steps[row], success[row] = self._execute(slot, actions[row], frames, trails[row])
        observation = self._observe(slots)
        position = np.arange(actions.shape[1])
        actions[position >= steps[:, None]] = 0.0
        return Step(
            observation,
            rewards=((position == steps[:, None] - 1) & success[:, None]).astype(np.float32),
            actions=actions,
            steps=steps,
            success=success,
            terminated=success.copy(),
            truncated=np.array([self._running[slot].ended for slot in slots]) & ~success,
            trails=tuple(
                Observation.concat([*trail, observation.take([row])])
                for row, trail in enumerate(trails if frames > 1 else ())
            ),
        )

    def video(self, slot: int) -> Video | None:
        pictures = self._running[slot].pictures
        if pictures is None:
            return None
        return Video(np.stack(pictures), self.spec.action.rate_hz / self._worlds[slot].film_every)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return np.stack([self._worlds[slot].expert_action(imperfection) for slot in slots])

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return np.stack([self._worlds[slot].landmarks() for slot in slots])

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()

    def _execute(self, slot: int, chunk: np.ndarray, frames: int, trail: list[Observation]) -> tuple[int, bool]:
        """Run a chunk up to the episode's end. Adds the asked-for observations but the last to `trail`."""
        world, running = self._worlds[slot], self._running[slot]
        done, success, planned = 0, False, min(len(chunk), running.task.max_steps - running.steps)
        while done < len(chunk) and not running.ended:
            if done > max(planned - frames, 0):
                trail.append(self._observe([slot]))
            success = bool(world.act(chunk[done]))
            done += 1
            running.steps += 1
            running.ended = success or running.steps >= running.task.max_steps
            if running.pictures is not None and (running.ended or running.steps % world.film_every == 0):
                running.pictures.append(world.picture())
        return done, success

    def _observe(self, slots: Sequence[int]) -> Observation:
        seen = [self._worlds[slot].observe() for slot in slots]
        return Observation(
            {role: np.array([images[role] for images, _ in seen]) for role in self.spec.cameras},
            {name: np.array([state[name] for _, state in seen]) for name in self.spec.state},
            tuple(self._running[slot].task.instruction for slot in slots),
        )
