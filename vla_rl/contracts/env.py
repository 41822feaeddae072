"""The environment contract: `Env` steps a batch of episodes by whole chunks, and `SimConfig` opens one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.contracts.errors import MAX_STEPS, InputError, bounded, require, unknown
from vla_rl.contracts.observation import Array, Observation
from vla_rl.contracts.specs import EnvSpec, Episode, Task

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
    trails: tuple[Observation, ...] = ()  # if `frames` > 1: each slot's last observations, with time as the batch axis
    intervened: Array | None = None  # [B, C]: where a person's action replaced the policy's; None: nobody can
    ages: Mapping[str, float] | None = None  # on a robot: seconds since each camera and the "state" were captured
    diverged: Array | None = None  # [B]: terminated because the physics broke down; None: nowhere
    env_rewards: Array | None = None  # [B, C]: the simulator's own numbers, for `reward=env`; None: it has none
    env_success: Array | None = None  # [B]: the environment's own verdict, where `success` is a detector's


@dataclass(frozen=True)
class Video:
    frames: Array  # uint8 [T, H, W, 3]
    fps: float


class Env(ABC):
    """An environment with `slots` places, each of which runs one episode at a time and never resets by itself.

    A method acts on any B of the slots, and its rows are in the order given. If the simulator steps all its slots
    together, an episode that is left out of a step is over.
    """

    spec: EnvSpec
    slots: int
    workers = 0  # the number of processes that hold the slots; 0: this one does
    gpu_bytes = 0  # the most that it may take on the policy's GPU; the memory plan leaves that free
    host_bytes = 0  # the same for the host's memory
    slot_groups = 1  # groups of slots that take turns: one steps while the policy acts for another

    @abstractmethod
    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        """Start `episodes` in `slots`, and return their first observations. The slots in `film` record a `video`."""

    def begin_reset(
        self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()
    ) -> Callable[[], Observation]:
        """Start a `reset` that may run in the background, and return a function that waits for its result."""
        first = self.reset(slots, episodes, film)
        return lambda: first

    @abstractmethod
    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        """Start executing `actions` `[B, C, D]`, and observe after each of the chunk's last `frames` actions.

        Where the step limit shortens a chunk, its last executed actions are observed. A success cannot be foreseen, so
        it may leave fewer observations in `Step.trails`.
        """

    def submit_without_final_frames(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        """Like `submit`, but the last observation of an episode may be zeros, which saves rendering it."""
        self.submit(slots, actions, frames)

    @abstractmethod
    def wait(self) -> Step:
        """Wait for the oldest submission, and return its outcome."""

    def step(self, slots: Sequence[int], actions: Array, frames: int = 1) -> Step:
        """Execute `actions` `[B, C, D]`, and return the outcome: `submit`, then `wait`."""
        self.submit(slots, actions, frames)
        return self.wait()

    def accept(self, slot: int) -> None:  # noqa: B027 - optional
        """Note that a success detector has ended the episode in `slot` as a success."""

    def video(self, slot: int) -> Video | None:
        """Return the video of the episode in `slot` so far, or None if it is not filmed."""
        return None

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> Array:
        """Return a scripted expert's next actions `[B, D]`. It reads privileged state, so only demonstrations may."""
        raise InputError(f"sim={self.spec.simulator} has no scripted expert. sim=tabletop has one.")

    def landmarks(self, slots: Sequence[int]) -> Array:
        """Return (x, y, z, yaw) `[B, 2, 4]` of the named object and of its goal, as labels for training perception."""
        raise InputError(f"sim={self.spec.simulator} does not label its objects. sim=tabletop does.")

    def close(self) -> None:  # noqa: B027 - optional
        """Release processes and devices."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(frozen=True)
class Download:
    """Files of one Hub repository that are not on this machine yet."""

    what: str  # such as "the checkpoint"
    name: str
    nbytes: int | None = None  # None: unknown
    gated: bool = False  # whether its licence must be accepted, and the user logged in


@dataclass
class SimConfig(ABC):
    """The `sim.*` settings. A simulator is a subclass, named by `sim._target_`."""

    settings_group: ClassVar[str] = "sim"
    distinct_starts: ClassVar[bool] = False  # True: no two episodes start alike, so a run need not check that

    suite: str = ""
    tasks: Any = None  # an index, a name, SUITE/either, or a list of them; null: the whole suite
    max_steps: int | None = bounded(None, ge=1, le=MAX_STEPS)  # null: the suite's own limit

    def __post_init__(self) -> None:  # noqa: B027 - optional
        """Refuse settings that do not go together."""

    def unused_keys(self) -> dict[str, str]:
        """Return the reason for each key that has no effect under these settings. A user who sets one is refused."""
        return {}

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return values for keys that an older run's `stored` section lacks, where the default would change it."""
        return {}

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
        """Return what `open` would download, without downloading it."""
        return ()

    def by_suite(self) -> tuple[SimConfig, ...]:
        """Return the settings of each suite. There are several only after `join_suites`."""
        return (self,)

    def join_suites(self, sims: Sequence[SimConfig], tasks: Any) -> SimConfig:
        """Return the settings of one environment for all of `sims`. `tasks` is `sim.tasks` as the user gave it."""
        raise InputError(
            f"sim.suite is a list, but the slots of {type(self).__name__} are built for one suite, so several "
            "cannot share its workers. Name one. sim=libero and sim=tabletop train on several."
        )

    def stored_values(self) -> dict[str, Any]:
        """Return the values that a run stores for this section, and from which it is built again."""
        return asdict(self)

    def for_one_pass(self) -> SimConfig:
        """Return the settings for a command that plays each task once, so that no task need stay loaded."""
        return self

    def exemptions(self) -> dict[str, str]:
        """Return the reason for each check of `vla-rl conform` that this simulator cannot meet."""
        return {}

    def choose_tasks(self, suite: Sequence[Task]) -> tuple[Task, ...]:
        """Return the tasks that `sim.tasks` names, in the suite's order, with `sim.max_steps` applied."""
        chosen = list(suite)
        if self.tasks is not None:
            wanted = self.tasks if isinstance(self.tasks, (list, tuple)) else [self.tasks]
            require(
                len(wanted) > 0,
                f"{self.settings_group}.tasks",
                self.tasks,
                "at least one index or name, or null for all",
            )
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
                f"{self.settings_group}.tasks={found[0].index} for the first, or "
                f"{self.settings_group}.tasks=[{indices}] for all."
            )
        if found:
            return found[0]
        error = unknown(f"{self.suite} task", plain, [task.name for task in suite])
        raise InputError(f"{error} Or give an index from 0 to {len(suite) - 1}.")
