"""The rules that every simulator shares: clipping, the step limit, the sparse reward and filming."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import Env, EnvSpec, Observation, RunError, Step, Task, Verdict, Video
from vla_rl.contracts.arrays import Array, to_numpy

if TYPE_CHECKING:
    Observe = Callable[[Sequence[int]], Observation]

_LARGEST_STATE = 1e19  # the square of more overflows float32


@dataclass
class Running:
    """The episode in a slot."""

    task: Task
    film_every: int | None  # None: not filmed
    pictures: list[np.ndarray] = field(default_factory=list)
    steps: int = 0
    verdict: int = Verdict.GOING
    drawn_at_end: bool = True

    def count(self, returned: object) -> None:
        """Note an action, and what `act` returned for it."""
        verdict = as_verdict(returned)
        self.steps += 1
        self.verdict = verdict or (Verdict.TIMEOUT if self.steps >= self.task.max_steps else Verdict.GOING)

    def film(self, picture: Callable[[], np.ndarray | None]) -> None:
        due = self.film_every is not None and (self.verdict or self.steps % self.film_every == 0)
        if due and (frame := picture()) is not None:
            self.pictures.append(frame)

    def unobserved(self, chunk: int, frames: int) -> int:
        """How many of a chunk's actions come before the last `frames`."""
        return max(min(chunk, self.task.max_steps - self.steps) - frames, 0)


def as_verdict(returned: Any) -> Verdict:
    """Any other number is refused: a reward or a distance would pass for a verdict."""
    value = returned.item() if hasattr(returned, "item") and np.prod(returned.shape) == 1 else returned
    if not isinstance(value, int) or not 0 <= value <= Verdict.DIVERGED:
        raise RunError(
            f"The simulator's `act` returned {returned!r}, but it must return True for success, False, or a Verdict. "
            "It gives no reward: compare yours with a threshold."
        )
    return Verdict(value)


class ChunkEnv(Env):
    """An environment in this process. A subclass fills `_running` on reset, and executes chunks."""

    def __init__(self, spec: EnvSpec, slots: int) -> None:
        self.spec, self.slots = spec, slots
        self._running: dict[int, Running] = {}
        self._submitted: deque[tuple[list[int], np.ndarray, int]] = deque()
        self._blank: Observation | None = None  # of one slot

    @abstractmethod
    def _execute(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        """Run each chunk up to its episode's end. Returns the last observations, and per slot the asked-for others."""

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        if actions.ndim != 3 or (len(actions), actions.shape[2]) != (len(slots), self.spec.action.size):
            raise ValueError(f"Expected actions [{len(slots)}, C, {self.spec.action.size}]: {actions.shape}.")
        if not np.isfinite(actions).all():
            raise RunError("The policy produced a non-finite action. Check its weights and statistics.")
        if idle := [slot for slot in slots if slot not in self._running or self._running[slot].verdict]:
            raise ValueError(f"Slots {idle} have no running episode; reset them first.")
        self._submitted.append((list(slots), self.spec.action.clip(actions.astype(np.float32)), frames))
        for slot in slots:
            self._running[slot].drawn_at_end = True

    def _submit_without_final_frames(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        self.submit(slots, actions, frames)
        for slot in slots:
            self._running[slot].drawn_at_end = False

    def wait(self) -> Step:
        slots, actions, frames = self._submitted.popleft()
        running = [self._running[slot] for slot in slots]
        before = np.array([each.steps for each in running], dtype=np.int64)
        observation, trails = self._execute(slots, actions, frames)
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
            trails=tuple(
                Observation.concat([*trail, observation.take([row])])
                for row, trail in enumerate(trails if frames > 1 else ())
            ),
        )

    def video(self, slot: int) -> Video | None:
        running = self._running[slot]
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
        """After a chunk. The row of an episode that has ended is zeros, if nobody will read it."""
        drawn = [slot for slot in slots if self._running[slot].drawn_at_end or not self._running[slot].verdict]
        if len(drawn) == len(slots):
            return observe(slots)
        assert self._blank is not None
        seen = Observation.concat([observe(drawn), self._blank]) if drawn else self._blank
        rows = {slot: row for row, slot in enumerate(drawn)}
        padded = seen.take([rows.get(slot, len(drawn)) for slot in slots])
        return replace(padded, instructions=self._instructions(slots))

    def _instructions(self, slots: Sequence[int]) -> tuple[str, ...]:
        return tuple(self._running[slot].task.instruction for slot in slots)

    def _observation(
        self, slots: Sequence[int], images: Mapping[str, Array], state: Mapping[str, Array]
    ) -> Observation:
        """What the spec lists, if it is as promised."""
        self._check_shapes(images, state)
        return Observation(
            {role: images[role] for role in self.spec.cameras},
            {name: self._sound(slots, name, to_numpy(state[name])) for name in self.spec.state},
            self._instructions(slots),
        )

    def _sound(self, slots: Sequence[int], name: str, values: np.ndarray) -> np.ndarray:
        """A policy would turn anything else into a non-finite action and take the blame, or be scored on it."""
        sound = np.abs(values) < _LARGEST_STATE
        if sound.all():
            return values
        for row, column in np.argwhere(~sound):
            running = self._running[slots[row]]
            if running.verdict != Verdict.DIVERGED:
                raise RunError(
                    f"The simulator's state field '{name}' holds {values[row, column]:g} after {running.steps} "
                    f"actions of the task '{running.task.name}'. Correct the simulator, or leave that field out."
                )
        return np.where(sound, values, 0)

    def _check_shapes(self, images: Mapping[str, Array], state: Mapping[str, Array]) -> None:
        """Shared memory would silently cast or broadcast anything else."""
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
