"""The base of environments that watch or change the steps of another."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from vla_rl.contracts import Array, Env, Episode, EpisodeLost, Observation, Step, Video


class EnvWrapper(Env):
    """Changes the steps of `env`. It does not own `env`, so closing it leaves that open."""

    def __init__(self, env: Env) -> None:
        self.env, self.spec, self.slots, self.slot_groups = env, env.spec, env.slots, env.slot_groups
        self.workers, self.host_bytes, self.gpu_bytes = env.workers, env.host_bytes, env.gpu_bytes
        self._submitted: deque[list[int]] = deque()

    @abstractmethod
    def on_reset(self, slots: list[int], episodes: Sequence[Episode], first: Observation) -> None: ...

    @abstractmethod
    def on_step(self, slots: list[int], step: Step) -> Step: ...

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        return self.begin_reset(slots, episodes, film)()

    def begin_reset(
        self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()
    ) -> Callable[[], Observation]:
        with self._dropping_lost():
            wait = self.env.begin_reset(slots, episodes, film)

        def finish() -> Observation:
            with self._dropping_lost():
                first = wait()
            self.on_reset(list(slots), episodes, first)
            return first

        return finish

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        with self._dropping_lost():
            self.env.submit(slots, actions, frames)
        self._submitted.append(list(slots))

    def wait(self) -> Step:
        with self._dropping_lost():
            slots, step = self._submitted.popleft(), self.env.wait()
        return self.on_step(slots, step)

    def video(self, slot: int) -> Video | None:
        with self._dropping_lost():
            return self.env.video(slot)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> Array:
        return self.env.expert_actions(slots, imperfection)

    def landmarks(self, slots: Sequence[int]) -> Array:
        return self.env.landmarks(slots)

    @contextmanager
    def _dropping_lost(self) -> Iterator[None]:
        """An environment that loses episodes drops all submissions."""
        try:
            yield
        except EpisodeLost:
            self._submitted.clear()
            raise
