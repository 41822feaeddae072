"""The algorithm contract: all that the training loop knows about learning.

Each iteration calls `Algorithm.collect` and then `Algorithm.update`. An algorithm that collects nothing, such as
supervised fine-tuning, only updates.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from vla_rl.contracts import Env, EnvSpec, bounded
from vla_rl.contracts.errors import MAX_EPISODES
from vla_rl.data.config import DataConfig
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.policy import Agent, Model, PolicyConfig
from vla_rl.rewards.base import RewardModel
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.sampling.base import SamplerConfig

MAX_ACTIONS = 10**10

StateDict = dict[str, dict[str, Tensor]]
"""An algorithm's state: tensors by name, within parts such as "critic". A part's name has no colon."""


@dataclass(frozen=True)
class Setup:
    """What an algorithm starts from."""

    spec: EnvSpec
    policy: PolicyConfig
    sampler: SamplerConfig
    data: DataConfig | None  # demonstrations, for an algorithm that `takes_demonstrations`
    seed: int
    device: torch.device
    replay: Path  # a folder of the algorithm's own, which it must not make before its first iteration
    # A robot's thread-safe emergency hold, which takes the reason. With it, acting must not wait for updates.
    halt: Callable[[str], None] | None = None
    ranks: LearnerGroup = SINGLE_RANK
    validates: bool = False  # whether `val` episodes choose the policy that the run keeps
    sparse_reward: bool = True  # whether 1 for a success is the only reward
    reward_model: RewardModel | None = None  # the one that rewards the environment, to label stored episodes too
    collector: type[Collector] = Collector  # a cluster's plays on inference actors


@dataclass(frozen=True)
class Collected:
    """The result of `Algorithm.collect`."""

    outcomes: Sequence[Outcome] = ()  # of every episode that any rank played
    data: Any = None  # what `Algorithm.update` is given
    inference_s: float = 0.0  # the part of the time that the policy took
    metrics: Mapping[str, float] = field(default_factory=dict)


class Algorithm(ABC):
    """With several ranks, each has an instance, and all get the same calls in the same order.

    Derive all randomness from the seed and the iteration, so that a resumed run equals one that never stopped.
    """

    policy: Model  # what learns, and is saved
    agent: Agent  # the same, as it is evaluated
    sharded_part: ClassVar[str | None] = None  # the part of the state of which FSDP leaves each rank only its rows
    deploys_only_gains = False  # whether `policy` leaves out what has not beaten the start, whatever exploring does

    def collect(self, env: Env, iteration: int, on_finish: OnFinish) -> Collected:
        """Play the episodes of `iteration`, which counts from 0, and call `on_finish` as each ends. By default none."""
        return Collected()

    @abstractmethod
    def update(self, data: Any, iteration: int) -> dict[str, float]:
        """Learn from the `data` that `collect` returned. Returns metrics, which reach the logs and the report."""

    @abstractmethod
    def state_dict(self) -> StateDict:
        """Return what resuming needs besides `weights`, which are read afterwards."""

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None:
        """Continue from `state`. Its tensors are mapped from a file, so copy what is kept."""

    def weights(self) -> Mapping[str, Tensor]:
        """Return the tensors that training changes. Loading a checkpoint copies into them."""
        return self.policy.learned()

    def save_policy(self, folder: Path) -> None:
        """Fill the empty `folder` with the run's result, which must be a `policy.path`."""
        self.policy.save(folder)

    def prepare(self, env: Env) -> tuple[str, ...]:
        """Refuse a plan that cannot work, before anything is written. Returns sentences to print."""
        return ()

    def chosen_sizes(self) -> dict[str, int]:
        """Return the sizes that `prepare` fitted to the machine, for the run's record."""
        return {}

    def caveats(self) -> tuple[str, ...]:
        """Return warnings about the iterations so far. Each is printed once, and shown in the report."""
        return ()

    def warming_up(self, done: int) -> str | None:
        """Return the setting that has kept the loaded policy, that of `done` iterations, unchanged, if one has."""
        return None

    def describe_change(self) -> str | None:
        """Return how the loaded policy differs from the starting policy, if a sentence can say it."""
        return None

    def check_files(self, state: StateDict) -> tuple[list[str], int]:
        """Return what is wrong with the episode files that `state` refers to, and how many it refers to."""
        return [], 0

    def on_checkpoint(self) -> None:  # noqa: B027 - optional
        """The latest state is on disk, so files that neither it nor the one before needs can be deleted."""

    def finish_updates(self) -> None:  # noqa: B027 - optional
        """Wait for updates that run in the background, and give `policy` their result."""

    def close(self) -> None:  # noqa: B027 - optional
        """End whatever runs in the background. `policy` and `agent` stay usable, and closing again does nothing."""


@dataclass
class AlgorithmConfig(ABC):
    """The `algo.*` settings. An algorithm is a subclass, named by `algo._target_`, which declares what it can do."""

    takes_demonstrations: ClassVar[bool] = False  # whether it reads `Setup.data`
    runs_on_ranks: ClassVar[bool] = False  # whether it shares its work among `Setup.ranks`
    uses_collector: ClassVar[bool] = False  # whether it plays only through `Setup.collector`, as inference actors need
    corrects_staleness: ClassVar[bool] = False  # whether it can learn from episodes that earlier weights played
    runs_on_robots: ClassVar[bool] = True  # false if it needs more episodes than a robot can play
    explores_in_chunks: ClassVar[bool] = False  # whether a robot waits for each chunk, and `Robot.pace` has no part
    unused_sampler_keys: ClassVar[tuple[str, ...]] = ()
    learning_rate_key: ClassVar[str | None] = None  # the setting to lower when training does harm

    iterations: int = bounded(180, ge=1)
    episodes: int = bounded(128, ge=1, le=MAX_EPISODES)  # per iteration
    # The run ends before an iteration that could pass it. null: only `iterations` limits the run.
    max_actions: int | None = bounded(None, ge=1, le=MAX_ACTIONS)
    patience: int | None = bounded(5, ge=1)  # iterations in a row with no reward that stop the run; null: never

    def __post_init__(self) -> None:  # noqa: B027 - optional
        """Refuse keys that do not go together."""

    @abstractmethod
    def start(self, setup: Setup) -> Algorithm:
        """Load what is needed, refuse what does not fit, and return the algorithm. It must write nothing."""

    def start_from(self, model: Model, setup: Setup) -> Algorithm | None:
        """As `start`, with the policy that `doctor` has loaded already. None: it must load its own."""
        return None

    def most_episodes(self) -> int:
        """Return the most episodes that one iteration can play."""
        return self.episodes

    def most_actions(self, spec: EnvSpec) -> int:
        """Return the most actions that one iteration can take. A curriculum may choose the longest task."""
        return self.most_episodes() * max(task.max_steps for task in spec.tasks)

    def endless_discount(self) -> float | None:
        """Return the discount per chunk, if the critic looks past the step limit. None: a timeout is a true ending."""
        return None

    def episodes_per_start(self) -> int:
        """Return how many of an iteration's episodes share each start state."""
        return 1

    def shifts_tasks(self) -> bool:
        """Return whether it moves on to harder tasks, so that a fall in success while exploring shows no harm."""
        return False

    def changed_policy(self, metrics: Mapping[str, float]) -> bool:
        """Return whether the iteration with these metrics changed the policy."""
        return True

    def needs_policy(self) -> bool:
        """Return whether it starts from the policy of the `policy.*` settings."""
        return True

    def unused_with_dense_reward(self) -> tuple[str, ...]:
        """Return its keys that have no effect unless success is the only reward."""
        return ()

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """Return the keys that this class shares with `other`, but for which values tuned for `other` do not suit."""
        return ()


def flatten_state(state: StateDict) -> dict[str, Tensor]:
    """Return the tensors under the names that they have in a file."""
    return {f"{part}:{name}": tensor for part, tensors in state.items() for name, tensor in tensors.items()}


def unflatten_state(tensors: Mapping[str, Tensor]) -> StateDict:
    """The inverse of `flatten_state`. A part without tensors reads as empty."""
    state: StateDict = defaultdict(dict)
    for key, tensor in tensors.items():
        part, name = key.split(":", 1)
        state[part][name] = tensor
    return state
