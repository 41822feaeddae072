"""The settings of `algo=residual`, `algo=dsrl` and `algo=rlpd`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig, Setup
from vla_rl.contracts.errors import require


@dataclass
class OffPolicyConfig(AlgorithmConfig):
    """A step is one decision and what came of it: an action or, for DSRL, a chunk."""

    takes_demonstrations: ClassVar[bool] = True

    iterations: int = 100_000
    episodes: int = 16
    patience: int | None = 15
    max_actions: int = 60_000  # the run ends before an iteration that could pass it
    warmup_actions: int = 3_000  # played before the first update
    critic_only_updates: int = 1_000  # come first
    update_ratio: float = 0.5  # critic updates per step
    actor_every: int = 2  # critic updates per actor update
    batch_size: int = 128
    learner_timeout_s: float = 2.0  # on a robot: the silence of the learner's process after which the robot is halted

    replay_steps: int = 100_000
    replay_on_disk: bool = False  # frames are read from the run folder as they are drawn
    gamma: float = 0.95  # per step
    n_step: int = 3

    encoder: str | None = None  # "frozen": the policy's features; "trained": our own, on pixels; null: as suits
    image_size: int = 96  # the trained encoder's frames are shrunk to at most so many pixels a side
    random_shift: int = 2  # pixels

    hidden: int = 128
    critics: int = 2
    critic_subset: int = 2  # a target is the least of so many, drawn at random
    value_head: str = "hl_gauss"  # or "scalar", with a squared error
    target_rate: float = 0.01
    actor_learning_rate: float = 3e-4
    critic_learning_rate: float = 1e-3
    max_grad_norm: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_actions", "update_ratio", "actor_every", "replay_steps", "n_step", "hidden")
        self.require_positive("critics", "critic_subset", "target_rate", "max_grad_norm")
        self.require_positive("actor_learning_rate", "critic_learning_rate", "learner_timeout_s")
        self.require_not_negative("warmup_actions", "critic_only_updates", "random_shift")
        self.require_fraction("gamma", "target_rate")
        self.require_choice("encoder", ("frozen", "trained"))
        self.require_choice("value_head", ("scalar", "hl_gauss"))
        require(self.image_size >= 8, "algo.image_size", self.image_size, "at least 8")
        require(self.batch_size > 1, "algo.batch_size", self.batch_size, "at least 2")
        subset = self.critic_subset
        require(subset <= self.critics, "algo.critic_subset", subset, f"at most the {self.critics} of algo.critics")

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """An on-policy iteration is far larger, its discount is per chunk, and its critic is another network."""
        foreign = "iterations", "episodes", "gamma", "value_head", "critic_learning_rate", "max_grad_norm"
        return () if issubclass(other, OffPolicyConfig) else foreign


@dataclass
class ResidualConfig(OffPolicyConfig):
    bound: float = 0.3  # on each coordinate of the correction, in the environment's units
    rotation_bound: float = 0.1
    gripper_bound: float = 0.0
    bounds: Any = None  # a list with one for each coordinate, in place of the three above
    gain_bound: float = 0.0  # on a learnt multiple of the base's action, which is part of the correction
    noise: float = 0.4  # the deviation while exploring, as a share of the bound
    target_noise: float = 0.1  # the same in the critic's target
    penalty: float = 0.03  # on the mean square of the correction's share of its bound, leaving out the gain

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("bound")
        self.require_not_negative("rotation_bound", "gripper_bound", "gain_bound", "noise", "target_noise", "penalty")
        if self.bounds is not None:
            numbers = isinstance(self.bounds, list) and all(isinstance(each, int | float) for each in self.bounds)
            valid = numbers and any(self.bounds) and all(0 <= each <= 2 for each in self.bounds)
            require(valid, "algo.bounds", self.bounds, "a list of numbers from 0 to 2, not all of them 0")

    def start(self, setup: Setup) -> Algorithm:
        from vla_rl.algorithms.off_policy.residual import start

        return start(self, setup)


@dataclass
class SoftConfig(OffPolicyConfig):
    """Of soft actor-critic."""

    temperature: float = 0.01  # the weight of entropy, at first
    target_entropy: float = -0.5  # nats per coordinate, to which the temperature is tuned

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("temperature")
        require(self.target_entropy < 0.69, "algo.target_entropy", self.target_entropy, "below ln 2, the most there is")


@dataclass
class DSRLConfig(SoftConfig):
    takes_demonstrations: ClassVar[bool] = False  # they do not say which noise would have led to them

    max_actions: int = 200_000
    episodes: int = 32
    noise_bound: float = 2.0
    tied_noise: bool = True  # one vector serves every action of the horizon

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("noise_bound")

    def start(self, setup: Setup) -> Algorithm:
        from vla_rl.algorithms.off_policy.dsrl import start

        return start(self, setup)


@dataclass
class RLPDConfig(SoftConfig):
    patience: int | None = None  # it starts from nothing, and learns from the demonstrations meanwhile
    warmup_actions: int = 1_000
    critic_only_updates: int = 0
    range_scale: float | None = 1.25  # actions stay within the demonstrated range, widened so; null: all of [-1, 1]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            (self.range_scale or 1) >= 1 and self.range_scale != 0, "algo.range_scale", self.range_scale, "at least 1"
        )

    def start(self, setup: Setup) -> Algorithm:
        from vla_rl.algorithms.off_policy.rlpd import start

        return start(self, setup)
