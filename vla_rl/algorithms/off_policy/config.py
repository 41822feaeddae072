"""The settings of `algo=residual`, `algo=dsrl` and `algo=rlpd`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig, Setup
from vla_rl.contracts import MAX_PIXELS, MAX_WIDTH, bounded, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_EPISODES, MAX_STEPS

_MAX_ACTIONS = 10**10
_LOWEST_GAMMA = 0.95
_HORIZONS_PER_EPISODE = 2.5  # a success at the step limit is then worth about exp(-2.5) = 0.08: four bins of a critic


@dataclass
class OffPolicyConfig(AlgorithmConfig):
    """A step is one decision and what came of it: an action or, for DSRL, a chunk."""

    takes_demonstrations: ClassVar[bool] = True

    iterations: int = 100_000
    episodes: int = 16
    patience: int | None = 15
    max_actions: int = bounded(60_000, ge=1, le=_MAX_ACTIONS)  # the run ends before an iteration that could pass it
    warmup_actions: int = bounded(3_000, ge=0, le=_MAX_ACTIONS)  # played before the first update
    critic_only_updates: int = bounded(1_000, ge=0, le=_MAX_ACTIONS)  # come first
    update_ratio: float = bounded(0.5, gt=0, le=1000)  # critic updates per step
    actor_every: int = bounded(2, ge=1)  # critic updates per actor update
    batch_size: int = bounded(128, ge=2, le=MAX_BATCH)
    learner_timeout_s: float = bounded(2.0, gt=0)  # the silence of the learner's process that halts a robot

    replay_steps: int = bounded(100_000, ge=1, le=_MAX_ACTIONS)
    replay_on_disk: bool = False  # frames are read from the run folder as they are drawn
    gamma: float | None = bounded(None, ge=0, le=1)  # per step; null: follows the step limit
    n_step: int = bounded(3, ge=1, le=MAX_STEPS)

    encoder: Literal["frozen", "trained"] | None = None  # the policy's features, or our own on pixels; null: as suits
    image_size: int = bounded(96, ge=8, le=MAX_PIXELS)  # the most pixels a side for the trained encoder
    random_shift: int = bounded(2, ge=0, le=MAX_PIXELS)  # pixels
    task_state: bool = True  # whether that encoder also reads the fields beyond the arm's, such as a goal
    # Whether force, torque and velocity are among those. null: unless the demonstrations lack them.
    contact_state: bool | None = None

    hidden: int = bounded(128, ge=1, le=MAX_WIDTH)
    critics: int = bounded(2, ge=1, le=100)
    critic_subset: int = bounded(2, ge=1)  # a target is the least of so many, drawn at random
    value_head: Literal["hl_gauss", "scalar"] = "hl_gauss"  # the scalar head has a squared error
    target_rate: float = bounded(0.01, gt=0, le=1)
    actor_learning_rate: float = bounded(3e-4, gt=0)
    critic_learning_rate: float = bounded(1e-3, gt=0)
    max_grad_norm: float = bounded(10.0, gt=0)

    def __post_init__(self) -> None:
        subset = self.critic_subset
        require(subset <= self.critics, "algo.critic_subset", subset, f"at most the {self.critics} of algo.critics")

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"task_state": False, "contact_state": False}

    def unused_keys(self) -> dict[str, str]:
        if self.encoder == "frozen":
            return dict.fromkeys(
                ("image_size", "random_shift", "task_state", "contact_state"), "algo.encoder is frozen"
            )
        return {} if self.task_state else {"contact_state": "algo.task_state is false"}

    @property
    def discount(self) -> float:
        """`gamma`, once it is resolved."""
        return _LOWEST_GAMMA if self.gamma is None else self.gamma

    def resolve_gamma(self, steps: int) -> None:
        """Fit a `gamma` of null to episodes of up to `steps` steps. The run stores the result, and resumes with it."""
        if self.gamma is None:
            self.gamma = max(_LOWEST_GAMMA, 1 - _HORIZONS_PER_EPISODE / steps)

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """An on-policy iteration is far larger, its discount is per chunk, and its critic is another network."""
        foreign = "iterations", "episodes", "gamma", "value_head", "critic_learning_rate", "max_grad_norm"
        return () if issubclass(other, OffPolicyConfig) else foreign


@dataclass
class ResidualConfig(OffPolicyConfig):
    base_episodes: int = bounded(16, ge=0, le=MAX_EPISODES)  # that measure the base; 0: nothing is compared with it
    search_episodes: int = bounded(192, ge=0, le=_MAX_ACTIONS)  # that look for an affine term before the actor learns
    search_gains: bool = True  # whether that term has gains and dampings besides its offsets
    # The deviations by which its gain must show. More than for a single test, since it was chosen for its gain.
    search_proof: float = bounded(2.3, ge=1, le=6)
    critic_skill: float | None = bounded(3.0, ge=0, le=6)  # the z-score that the actor waits for; null: it does not

    # On each coordinate of the correction, as a share of half its range. null: follows the base's motion.
    bound: float | None = bounded(None, gt=0)
    rotation_bound: float | None = bounded(None, ge=0)
    gripper_bound: float = bounded(0.0, ge=0)
    bounds: Any = None  # a list with one for each coordinate, in place of the three above
    motion_bound: float = bounded(1.0, gt=0)  # a bound that follows the base's motion, as a multiple of its RMS
    drift_steps: float | None = bounded(3.0, gt=0)  # the bounds that corrections may add up to; null: any number
    rotation_drift_steps: float | None = bounded(12.0, gt=0)
    gain_bound: float = bounded(0.0, ge=0)  # on a learnt multiple of the base's action, which is part of the correction
    noise: float = bounded(0.4, ge=0)  # the deviation while exploring, as a share of the bound
    target_noise: float = bounded(0.1, ge=0)  # the same in the critic's target
    penalty: float = bounded(0.03, ge=0)  # on the correction's mean squared share of its bound, without the gain

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bounds is not None:
            numbers = isinstance(self.bounds, list) and all(isinstance(each, int | float) for each in self.bounds)
            valid = numbers and any(self.bounds) and all(0 <= each <= 2 for each in self.bounds)
            require(valid, "algo.bounds", self.bounds, "a list of numbers from 0 to 2, not all of them 0")

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().migrate(stored) | {
            "base_episodes": 0,
            "critic_skill": None,
            "drift_steps": None,
            "rotation_drift_steps": None,
        }

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.bounds is not None:
            replaced = "bound", "rotation_bound", "gripper_bound", "motion_bound"
            unused |= dict.fromkeys(replaced, "algo.bounds sets every bound")
        elif self.bound is not None and self.rotation_bound is not None:
            unused["motion_bound"] = "algo.bound and algo.rotation_bound are given"
        searching = "search_gains", "search_proof"
        if not self.base_episodes:
            unused |= dict.fromkeys((*searching, "search_episodes", "motion_bound"), "algo.base_episodes is 0")
        elif not self.search_episodes:
            unused |= dict.fromkeys(searching, "algo.search_episodes is 0")
        return unused

    def start(self, setup: Setup) -> Algorithm:
        from vla_rl.algorithms.off_policy.residual import start

        return start(self, setup)


@dataclass
class SACConfig(OffPolicyConfig):
    """Of soft actor-critic."""

    temperature: float = bounded(0.01, gt=0)  # the weight of entropy, at first
    target_entropy: float = bounded(-0.5, lt=0.69)  # nats per coordinate, for the temperature; ln 2 is the most


@dataclass
class DSRLConfig(SACConfig):
    takes_demonstrations: ClassVar[bool] = False  # they do not say which noise would have led to them

    max_actions: int = 200_000
    episodes: int = 32
    base_episodes: int = bounded(16, ge=0, le=MAX_EPISODES)  # the fewest that measure the base; 0: it never returns
    noise_bound: float = bounded(2.0, gt=0)
    tied_noise: bool = True  # one vector serves every action of the horizon

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().migrate(stored) | {"base_episodes": 0}

    def start(self, setup: Setup) -> Algorithm:
        from vla_rl.algorithms.off_policy.dsrl import start

        return start(self, setup)


@dataclass
class RLPDConfig(SACConfig):
    patience: int | None = None  # it starts from nothing, and learns from the demonstrations meanwhile
    warmup_actions: int = 1_000
    critic_only_updates: int = 0
    range_scale: float | None = bounded(1.25, ge=1)  # widens the demonstrated range of actions; null: all of it

    def start(self, setup: Setup) -> Algorithm:
        from vla_rl.algorithms.off_policy.rlpd import start

        return start(self, setup)
