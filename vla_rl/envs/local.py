"""Environments in this process, which step `World`s or a `WorldBatch` through whole chunks."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import (
    Array,
    Env,
    EnvSpec,
    Episode,
    Observation,
    RunError,
    Step,
    Task,
    Verdict,
    Video,
    World,
    WorldBatch,
    to_numpy,
)

if TYPE_CHECKING:
    from vla_rl.envs.config import WorldConfig

    Observe = Callable[[Sequence[int]], Observation]

_LARGEST_STATE = 1e19  # the square of anything larger overflows float32


@dataclass
class RunningEpisode:
    """The progress of the episode in one slot."""

    task: Task
    film_every: int | None  # None: not filmed
    pictures: list[np.ndarray] = field(default_factory=list)
    steps: int = 0
    verdict: int = Verdict.GOING
    drawn_at_end: bool = True  # whether the episode's last observation is rendered
    rewards: list[float] = field(default_factory=list)  # the simulator's own, for the actions of the present chunk

    def count(self, returned: object, reward: float | None = None) -> None:
        """Note an action, what `act` returned for it, and its reward if the simulator gives one."""
        verdict = as_verdict(returned)
        if reward is not None:
            if np.ndim(reward):
                raise RunError(f"The simulator's reward has the shape {list(np.shape(reward))}. Return one number.")
            self.rewards.append(0.0 if verdict == Verdict.DIVERGED else float(reward))
        self.steps += 1
        if verdict == Verdict.GOING and self.steps >= self.task.max_steps:
            verdict = Verdict.TIMEOUT
        self.verdict = verdict

    def film(self, picture: Callable[[], np.ndarray | None]) -> None:
        """Keep a frame from `picture` if the episode is filmed, and one is due or the episode has ended."""
        due = self.film_every is not None and (self.verdict or self.steps % self.film_every == 0)
        if due and (frame := picture()) is not None:
            self.pictures.append(frame)

    def unobserved(self, chunk: int, frames: int) -> int:
        """Return how many of a chunk's actions come before the last `frames`, which are observed."""
        return max(min(chunk, self.task.max_steps - self.steps) - frames, 0)


def as_verdict(returned: Any) -> Verdict:
    """Return what `act` returned as a `Verdict`. Refuses other numbers, since a reward could pass for one."""
    value = returned.item() if hasattr(returned, "item") and np.prod(returned.shape) == 1 else returned
    if not isinstance(value, int) or not 0 <= value <= Verdict.DIVERGED:
        raise RunError(
            f"The simulator's `act` returned {returned!r}, but it must return True for success, False, or a Verdict. "
            "Return a reward from `reward` (or a batch's `rewards`), and train with reward=env."
        )
    return Verdict(value)


def _take_rewards(running: Sequence[RunningEpisode], chunk: int) -> np.ndarray | None:
    """Return the simulator's rewards `[B, C]` of the chunk that has ended, and forget them. None: it gives none."""
    rewards = np.zeros((len(running), chunk), np.float32)
    given = all(each.rewards for each in running)
    for row, each in enumerate(running):
        rewards[row, : len(each.rewards)] = each.rewards
        each.rewards.clear()
    return rewards if given else None


class ChunkEnv(Env):
    """The base of environments in this process. A subclass fills `running` in `reset`, and has `execute_chunks`."""

    def __init__(self, spec: EnvSpec, slots: int) -> None:
        self.spec, self.slots = spec, slots
        self.running: dict[int, RunningEpisode] = {}  # by slot
        self._submitted: deque[tuple[list[int], np.ndarray, int]] = deque()
        self._blank: Observation | None = None  # an observation of zeros, for one slot

    @abstractmethod
    def execute_chunks(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        """Execute `actions` `[B, C, D]`, each row until its episode ends, and `count` each action in `running`.

        Returns the last observations and, for each slot, those after the other actions among its last `frames`.
        """

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        if actions.ndim != 3 or (len(actions), actions.shape[2]) != (len(slots), self.spec.action.size):
            raise ValueError(f"Expected actions [{len(slots)}, C, {self.spec.action.size}]: {actions.shape}.")
        if not np.isfinite(actions).all():
            raise RunError("The policy produced a non-finite action. Check its weights and statistics.")
        if idle := [slot for slot in slots if slot not in self.running or self.running[slot].verdict]:
            raise ValueError(f"Slots {idle} have no running episode; reset them first.")
        self._submitted.append((list(slots), self.spec.action.clip(actions.astype(np.float32)), frames))
        for slot in slots:
            self.running[slot].drawn_at_end = True

    def submit_without_final_frames(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self.submit(slots, actions, frames)
        for slot in slots:
            self.running[slot].drawn_at_end = False

    def wait(self) -> Step:
        slots, actions, frames = self._submitted.popleft()
        running = [self.running[slot] for slot in slots]
        before = np.array([each.steps for each in running], dtype=np.int64)
        observation, trails = self.execute_chunks(slots, actions, frames)
        steps = np.array([each.steps for each in running], dtype=np.int64) - before
        verdicts = np.array([each.verdict for each in running], dtype=np.int64)
        success, position = verdicts == Verdict.SUCCESS, np.arange(actions.shape[1])
        diverged = verdicts == Verdict.DIVERGED
        actions[position >= steps[:, None]] = 0.0
        return Step(
            observation,
            rewards=((position == steps[:, None] - 1) & success[:, None]).astype(np.float32),
            actions=actions,
            steps=steps,
            success=success,
            terminated=success | diverged | (verdicts == Verdict.FAILURE),
            truncated=verdicts == Verdict.TIMEOUT,
            diverged=diverged,
            env_rewards=_take_rewards(running, actions.shape[1]),
            trails=tuple(
                Observation.concat([*trail, observation.take([row])])
                for row, trail in enumerate(trails if frames > 1 else ())
            ),
        )

    def video(self, slot: int) -> Video | None:
        running = self.running[slot]
        if running.film_every is None or not running.pictures:
            return None
        return Video(np.stack(running.pictures), self.spec.action.rate_hz / running.film_every)

    def _observe_first(self, slots: Sequence[int], observe: Observe) -> Observation:
        first = observe(slots)
        if self._blank is None:  # of the same types as real ones, and on their device
            images = {role: frames[:1] * 0 for role, frames in first.images.items()}
            self._blank = Observation(images, {name: np.zeros_like(v[:1]) for name, v in first.state.items()}, ("",))
        return first

    def _observe_last(self, slots: Sequence[int], observe: Observe) -> Observation:
        """Observe after a chunk. An ended episode's row is zeros if the caller has asked for no final frames."""
        drawn = [slot for slot in slots if self.running[slot].drawn_at_end or not self.running[slot].verdict]
        if len(drawn) == len(slots):
            return observe(slots)
        assert self._blank is not None
        seen = Observation.concat([observe(drawn), self._blank]) if drawn else self._blank
        rows = {slot: row for row, slot in enumerate(drawn)}
        padded = seen.take([rows.get(slot, len(drawn)) for slot in slots])
        return replace(padded, instructions=self._instructions(slots))

    def _instructions(self, slots: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.running[slot].task.instruction for slot in slots)

    def _observation(
        self, slots: Sequence[int], images: Mapping[str, Array], state: Mapping[str, Array]
    ) -> Observation:
        """Return the cameras and state fields that the spec lists, after checking them against it."""
        self._check_shapes(images, state)
        return Observation(
            {role: images[role] for role in self.spec.cameras},
            {name: self._checked_state(slots, name, to_numpy(state[name])) for name in self.spec.state},
            self._instructions(slots),
        )

    def _checked_state(self, slots: Sequence[int], name: str, values: np.ndarray) -> np.ndarray:
        """Refuse a huge or non-finite state, which would be blamed on the policy. A diverged one becomes zeros."""
        in_range = np.abs(values) < _LARGEST_STATE
        if in_range.all():
            return values
        for row, column in np.argwhere(~in_range):
            running = self.running[slots[row]]
            if running.verdict != Verdict.DIVERGED:
                raise RunError(
                    f"The simulator's state field '{name}' holds {values[row, column]:g} after {running.steps} "
                    f"actions of the task '{running.task.name}'. Correct the simulator, or leave that field out."
                )
        return np.where(in_range, values, 0)

    def _check_shapes(self, images: Mapping[str, Array], state: Mapping[str, Array]) -> None:
        """Refuse a shape or dtype that differs from the spec, which shared memory would silently convert."""
        for what, found, shapes in (
            ("camera", images, {role: (*size, 3) for role, size in self.spec.cameras.items()}),
            ("state field", state, {name: (size,) for name, size in self.spec.state.items()}),
        ):
            for name, shape in shapes.items():
                if name not in found:
                    raise RunError(f"The simulator's spec lists the {what} '{name}', which `observe` does not return.")
                dtype, size = str(found[name].dtype).rpartition(".")[2], list(found[name].shape[1:])
                if size != list(shape) or (what == "camera" and dtype != "uint8"):
                    wanted = f"{'uint8 ' if what == 'camera' else ''}{list(shape)}"
                    raise RunError(f"The simulator's {what} '{name}' is {dtype} {size}, and its spec needs {wanted}.")


class LocalEnv(ChunkEnv):
    """An environment with one `World` in each slot. They step one after another."""

    def __init__(self, make_world: Callable[[], World], spec: EnvSpec, slots: int) -> None:
        super().__init__(spec, slots)
        self._make_world = make_world
        self._worlds: dict[int, World] = {}  # built on first use, so idle slots cost nothing

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        for row, slot in enumerate(slots):
            if slot not in self._worlds:
                self._worlds[slot] = self._make_world()
            world = self._worlds[slot]
            world.reset(episodes[row])
            self.running[slot] = RunningEpisode(
                self.spec.task_of(episodes[row]), world.film_every if slot in film else None
            )
            self.running[slot].film(world.picture)
        return self._observe_first(slots, self._observe)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return np.stack([self._worlds[slot].expert_action(imperfection) for slot in slots])

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return np.stack([self._worlds[slot].landmarks() for slot in slots])

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()

    def execute_chunks(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        trails: list[list[Observation]] = [[] for _ in slots]
        for row, slot in enumerate(slots):
            world, running = self._worlds[slot], self.running[slot]
            unobserved = running.unobserved(actions.shape[1], frames)
            for time, action in enumerate(actions[row]):
                if time > unobserved:
                    trails[row].append(self._observe([slot]))
                running.count(world.act(action), world.reward())
                running.film(world.picture)
                if running.verdict:
                    break
        last = self._observe_last(slots, self._observe)
        for slot in slots:
            if self.running[slot].verdict:
                self._worlds[slot].finish()
        return last, trails

    def _observe(self, slots: Sequence[int]) -> Observation:
        seen = [self._worlds[slot].observe() for slot in slots]
        for each in seen:  # one by one, since unequal shapes cannot be stacked
            self._check_shapes(*({name: np.asarray(values)[None] for name, values in part.items()} for part in each))
        images = {role: np.array([each[0][role] for each in seen]) for role in self.spec.cameras}
        state = {name: np.array([each[1][name] for each in seen]) for name in self.spec.state}
        return self._observation(slots, images, state)


class LockstepEnv(ChunkEnv):
    """An environment on a `WorldBatch`. All slots step at once, so an episode that is left out of a step is over."""

    def __init__(self, batch: WorldBatch, spec: EnvSpec, slots: int) -> None:
        super().__init__(spec, slots)
        self._batch = batch

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        batch = self._batch
        batch.reset(list(slots), list(episodes))
        for row, slot in enumerate(slots):
            self.running[slot] = RunningEpisode(
                self.spec.task_of(episodes[row]), batch.film_every if slot in film else None
            )
            self.running[slot].film(partial(batch.picture, slot))
        return self._observe_first(slots, self._observe)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return self._batch.expert_actions(list(slots), imperfection)

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        return self._batch.landmarks(list(slots))

    def close(self) -> None:
        self._batch.close()

    def execute_chunks(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        for slot in self.running.keys() - set(slots):
            self.running[slot].verdict = self.running[slot].verdict or Verdict.TIMEOUT
        running, chunk = [self.running[slot] for slot in slots], actions.shape[1]
        unobserved = [each.unobserved(chunk, frames) for each in running]
        trails: list[list[Observation]] = [[] for _ in slots]
        last_seen, last_rows = [], []
        going = list(range(len(slots)))
        for time in range(chunk):
            verdicts = self._act([slots[row] for row in going], actions[going, time])
            rewards = self._batch.rewards()
            rewards = None if rewards is None else to_numpy(rewards)
            for row in going:
                running[row].count(verdicts[slots[row]], None if rewards is None else rewards[slots[row]])
                running[row].film(partial(self._batch.picture, slots[row]))
            # A slot goes on moving after its end, so its last observation is taken now or never.
            stopping = [row for row in going if running[row].verdict or time == chunk - 1]
            going = [row for row in going if not running[row].verdict and time < chunk - 1]
            if stopping:
                last_seen.append(self._observe_last([slots[row] for row in stopping], self._observe))
                last_rows += stopping
            if watched := [row for row in going if time >= unobserved[row]]:
                seen = self._observe([slots[row] for row in watched])
                for place, row in enumerate(watched):
                    trails[row].append(seen.take([place]))
            if not going:
                break
        if len(last_seen) == 1:
            return last_seen[0], trails
        return Observation.concat(last_seen).take(np.argsort(last_rows).tolist()), trails

    def _act(self, slots: list[int], actions: np.ndarray) -> np.ndarray:
        everyone, running = np.zeros((self.slots, actions.shape[1]), np.float32), np.zeros(self.slots, bool)
        everyone[slots], running[slots] = actions, True
        return to_numpy(self._batch.act(everyone, running))

    def _observe(self, slots: Sequence[int]) -> Observation:
        return self._observation(slots, *self._batch.observe(list(slots)))


class BatchOfOne(World):
    """Presents a `WorldBatch` of size 1 as a `World`."""

    def __init__(self, batch: WorldBatch) -> None:
        self._batch, self.film_every = batch, batch.film_every

    def reset(self, episode: Episode) -> None:
        self._batch.reset([0], [episode])

    def act(self, action: np.ndarray) -> Verdict:
        return as_verdict(self._batch.act(action[None], np.ones(1, bool))[0])

    def reward(self) -> float | None:
        rewards = self._batch.rewards()
        return None if rewards is None else float(rewards[0])

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        images, state = ({name: to_numpy(rows[0]) for name, rows in part.items()} for part in self._batch.observe([0]))
        return images, state

    def picture(self) -> np.ndarray | None:
        return self._batch.picture(0)

    def expert_action(self, imperfection: float) -> np.ndarray:
        return self._batch.expert_actions([0], imperfection)[0]

    def landmarks(self) -> np.ndarray:
        return self._batch.landmarks([0])[0]

    def close(self) -> None:
        self._batch.close()


class JointWorld(World):
    """Plays each episode in a `World` of its suite, which is built when it is first needed."""

    def __init__(self, sims: dict[str, WorldConfig]) -> None:
        self._sims = sims
        self._worlds: dict[str, World] = {}
        self._suite = ""

    def reset(self, episode: Episode) -> None:
        if self._suite in self._worlds:
            self.finish()
        self._suite = episode.suite
        if episode.suite not in self._worlds:
            self._worlds[episode.suite] = self._sims[episode.suite].make_world()
        self.film_every = self._world.film_every
        self._world.reset(episode)

    def act(self, action: np.ndarray) -> bool | Verdict:
        return self._world.act(action)

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return self._world.observe()

    def reward(self) -> float | None:
        return self._world.reward()

    def picture(self) -> np.ndarray | None:
        return self._world.picture()

    def expert_action(self, imperfection: float) -> np.ndarray:
        return self._world.expert_action(imperfection)

    def landmarks(self) -> np.ndarray:
        return self._world.landmarks()

    def finish(self) -> None:
        self._world.finish()

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()

    @property
    def _world(self) -> World:
        return self._worlds[self._suite]
