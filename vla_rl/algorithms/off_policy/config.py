"""The settings that the off-policy algorithms share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vla_rl.algorithms.base import MAX_ACTIONS, AlgorithmConfig
from vla_rl.contracts import MAX_PIXELS, MAX_WIDTH, bounded, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_STEPS

MAX_SAMPLES = 256  # of one state
_LOWEST_GAMMA = 0.95
_HORIZONS_PER_EPISODE = 2.5  # a success at the step limit is then worth about exp(-2.5) = 0.08: four bins of a critic


@dataclass
class OffPolicyConfig(AlgorithmConfig):
    """A step is one decision and what came of it: an action or, for DSRL and OGPO, a chunk."""

    takes_demonstrations: ClassVar[bool] = True
    learning_rate_key: ClassVar[str | None] = "actor_learning_rate"

    iterations: int = 100_000
    episodes: int = 16
    patience: int | None = 15
    max_actions: int | None = 60_000
    warmup_actions: int = bounded(3_000, ge=0, le=MAX_ACTIONS)  # played before the first update
    critic_only_updates: int = bounded(1_000, ge=0, le=MAX_ACTIONS)  # come first
    update_ratio: float = bounded(0.5, gt=0, le=1000)  # critic updates per step
    actor_every: int = bounded(2, ge=1)  # critic updates per actor update
    batch_size: int = bounded(128, ge=2, le=MAX_BATCH)
    learner_timeout_s: float = bounded(2.0, gt=0)  # the silence of the learner's process that halts a robot

    replay_steps: int = bounded(100_000, ge=1, le=MAX_ACTIONS)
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
    # The scalar head has a squared error. null: hl_gauss where success is the only reward, and else scalar.
    value_head: Literal["hl_gauss", "scalar"] | None = None
    lookahead: bool = False  # whether the critics judge an action by the features that it is predicted to lead to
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

    def endless_discount(self) -> float | None:
        return self.discount

    def window_bytes(self) -> int:
        """Return the room for the policy's contexts, of which demonstrations may take half."""
        return 0

    def changed_policy(self, metrics: Mapping[str, float]) -> bool:
        return "policy_loss" in metrics

    @property
    def discount(self) -> float:
        """`gamma`, once it is resolved."""
        return _LOWEST_GAMMA if self.gamma is None else self.gamma

    def resolve_gamma(self, steps: int) -> None:
        """Fit a `gamma` of null to episodes of up to `steps` steps. The run stores the result, and resumes with it."""
        if self.gamma is None:
            self.gamma = max(_LOWEST_GAMMA, 1 - _HORIZONS_PER_EPISODE / steps)

    def resolve_value_head(self, sparse_reward: bool) -> None:
        """Choose a `value_head` of null by the reward. The run stores the result too."""
        self.value_head = self.value_head or ("hl_gauss" if sparse_reward else "scalar")
        expected = "scalar or null, since hl_gauss holds only the values from 0 to 1 that a reward for success gives"
        require(sparse_reward or self.value_head == "scalar", "algo.value_head", self.value_head, expected)

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """An on-policy iteration is far larger, its discount is per chunk, and its critic is another network."""
        foreign = "iterations", "episodes", "gamma", "value_head", "critic_learning_rate", "max_grad_norm"
        return () if issubclass(other, OffPolicyConfig) else foreign
