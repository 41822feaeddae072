"""The environment contract: batches of slots that step whole chunks and never reset by themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.contracts.errors import MAX_STEPS, InputError, bounded, require, unknown
from vla_rl.contracts.observation import Array, Observation
from vla_rl.contracts.specs import EnvSpec, Episode, Task


@dataclass(frozen=True)
class Download:
    """Files of one Hub repository that are not on this machine yet."""

    what: str  # such as "the checkpoint"
    name: str
    nbytes: int | None = None  # None: unknown
    gated: bool = False  # whether its licence must be accepted, and the user logged in


if TYPE_CHECKING:
    from typing import Self


@dataclass(frozen=True)
class Step:
    """The outcome of one chunk of C actions in each of B slots."""

    observation: Observation  # after the last executed action, also where the episode ended
    rewards: Array  # [B, C]: what learning uses, by default 1 for a success; zero past the episode's end
    actions: Array  # [B, C, D] as really executed; zero past the episode's end
    steps: Array  # [B]: how many actions were executed
    success: Array  # [B]
    terminated: Array  # [B]
    truncated: Array  # [B]: out of time, and not terminated
    trails: tuple[Observation, ...] = ()  # if `frames` > 1: per slot, oldest first, time as the batch axis
    intervened: Array | None = None  # [B, C]: where a person's action replaced the policy's; None: nobody can
    ages: Mapping[str, float] | None = None  # on a robot: seconds since each camera and the "state" were captured
    diverged: Array | None = None  # [B]: terminated because the physics broke down; None: nowhere
    env_rewards: Array | None = None  # [B, C]: the simulator's own numbers, for `reward=env`; None: it has none


@dataclass(frozen=True)
class Video:
    frames: Array  # uint8 [T, H, W, 3]
    fps: float


class Env(ABC):
    """`slots` independent episodes. Every method acts on any subset of them, in the order given.

    Where the simulator steps all its slots together, an episode that is left out of a step is over.
    """

    spec: EnvSpec
    slots: int
    workers = 0  # processes that hold the slots; 0: this one does
    gpu_bytes = 0  # that it may come to take on the policy's GPU, which the memory plan leaves free
    host_bytes = 0  # likewise of the host's memory
    slot_groups = 1  # of slots, which step while the policy acts for the others

    @abstractmethod
    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        """Start episodes. The slots in `film` also keep pictures for `video`."""

    def begin_reset(
        self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()
    ) -> Callable[[], Observation]:
        """`reset`, which may go on beside the caller until the result is called for."""
        first = self.reset(slots, episodes, film)
        return lambda: first

    @abstractmethod
    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        """Start executing `actions` `[B, C, D]`, observing after each of the chunk's last `frames`.

        The step limit shortens a chunk beforehand. A success cannot be foreseen, so its trail may be shorter.
        """

    def submit_without_final_frames(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        """`submit`, for a caller that reads no last observation of an episode. Those may then be zeros."""
        self.submit(slots, actions, frames)

    @abstractmethod
    def wait(self) -> Step:
        """The outcome of the oldest submission."""

    def step(self, slots: Sequence[int], actions: Array, frames: int = 1) -> Step:
        self.submit(slots, actions, frames)
        return self.wait()

    def accept(self, slot: int) -> None:  # noqa: B027 - optional
        """Another judge has ended the episode of `slot` as a success."""

    def video(self, slot: int) -> Video | None:
        """The filmed episode of `slot` so far."""
        return None

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> Array:
        """A scripted expert's next action `[B, D]`. It is privileged: only demonstrations may use it."""
        raise InputError(f"sim={self.spec.simulator} has no scripted expert. sim=tabletop has one.")

    def landmarks(self, slots: Sequence[int]) -> Array:
        """(x, y, z, yaw) `[B, 2, 4]` of the named object and of its goal: labels for teaching perception."""
        raise InputError(f"sim={self.spec.simulator} does not label its objects. sim=tabletop does.")

    def close(self) -> None:  # noqa: B027 - optional
        """Release processes and devices."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass
class SimConfig(ABC):
    """The `sim.*` settings. A simulator is a subclass, named by `sim._target_`."""

    _group: ClassVar[str] = "sim"
    distinct_starts: ClassVar[bool] = False  # each episode is known to have its own start; if not, runs compare some

    suite: str = ""
    tasks: Any = None  # an index, a name, SUITE/either, or a list of them; null: the whole suite
    max_steps: int | None = bounded(None, ge=1, le=MAX_STEPS)  # null: the suite's own limit

    def __post_init__(self) -> None:  # noqa: B027 - optional
        """Refuse settings that do not go together."""

    @abstractmethod
    def spec(self) -> EnvSpec:
        """Describe the environment without starting it. Refuses unknown suites and tasks."""

    @abstractmethod
    def open(self) -> Env:
        """Start the environment."""

    def with_rewards(self) -> SimConfig:
        """Return the settings under which the environment fills `Step.env_rewards`, which `reward=env` needs.

        Override it where computing rewards must be switched on, or to refuse where there are none.
        """
        return self

    def downloads(self) -> tuple[Download, ...]:
        """What `open` would fetch. It fetches nothing itself."""
        return ()

    def by_suite(self) -> tuple[SimConfig, ...]:
        """The settings of each of its suites."""
        return (self,)

    def for_one_pass(self) -> SimConfig:
        """The settings for a command that plays each task's episodes once, and never comes back to it."""
        return self

    def exemptions(self) -> dict[str, str]:
        """The checks of `vla-rl conform` that this simulator cannot meet, each with the reason."""
        return {}

    def choose_tasks(self, suite: Sequence[Task]) -> tuple[Task, ...]:
        """The tasks that `sim.tasks` names, in the suite's order, with `sim.max_steps` applied."""
        chosen = list(suite)
        if self.tasks is not None:
            wanted = self.tasks if isinstance(self.tasks, (list, tuple)) else [self.tasks]
            require(len(wanted) > 0, f"{self._group}.tasks", self.tasks, "at least one index or name, or null for all")
            indices = {self._find_task(suite, str(name)).index for name in wanted}
            chosen = [task for task in suite if task.index in indices]
        return tuple(replace(task, max_steps=self.max_steps or task.max_steps) for task in chosen)

    def _find_task(self, suite: Sequence[Task], name: str) -> Task:
        plain = name[len(self.suite) + 1 :] if name.startswith(f"{self.suite}/") else name
        found = [task for task in suite if name == task.name or plain in (str(task.index), task.name)]
        found = [task for task in found if plain == str(task.index)] or found
        if len(found) > 1:
            indices = ",".join(str(task.index) for task in found)
            raise InputError(
                f"{len(found)} tasks of {self.suite} are named '{plain}'. Choose by index: "
                f"{self._group}.tasks={found[0].index} for the first, or {self._group}.tasks=[{indices}] for all."
            )
        if found:
            return found[0]
        error = unknown(f"{self.suite} task", plain, [task.name for task in suite])
        raise InputError(f"{error} Or give an index from 0 to {len(suite) - 1}.")
