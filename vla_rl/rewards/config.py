"""The `reward.*` settings: who judges success, and what learning maximises."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from vla_rl.contracts import Env, EnvSpec, bounded, require
from vla_rl.rewards.base import ClassifiedEnv, Discount, ModelRewardEnv, OwnRewardEnv, RewardModel, SuccessDetector
from vla_rl.rewards.classifier import Classifier

REWARDS_ONLY = "A classifier gives the reward while exploring. The val and test scores are the environment's own."
EXPLOITED = (
    "Most episodes that the classifier rewards are no success to the environment, so the policy may learn to fool it. "
    "Train the classifier again on this policy's own episodes: give `vla-rl classifier` this run's policy.path=."
)
JUDGES = "Success is a classifier's verdict, and not the environment's own."


@dataclass
class RewardConfig:
    """`reward=success`: 1 for a success, and nothing else. Every subclass may also take a success classifier."""

    sparse: ClassVar[bool] = True  # whether 1 for a success is the only reward
    uses_env_rewards: ClassVar[bool] = False

    path: str | None = None  # a run of `vla-rl classifier`, or its `classifier/`; null: the environment's own success
    threshold: float | None = bounded(None, gt=0, lt=1)  # the probability above which it accepts; null: as stored
    evaluates: bool = False  # `train` also validates and tests by its verdict, as `eval` always does

    def __post_init__(self) -> None:
        require(self.detects_success or not self.evaluates, "reward.path", None, "a classifier with reward.evaluates")
        if self.threshold is not None:
            require(self.path is not None, "reward.path", self.path, "a classifier where reward.threshold is set")

    @property
    def detects_success(self) -> bool:
        """Whether a detector judges success in the environment's place."""
        return self.path is not None

    def load_detector(self, spec: EnvSpec, device: torch.device) -> SuccessDetector:
        """Return the detector on `device`. Refuses one that cannot be read, or that cannot judge this environment."""
        classifier = Classifier.load(str(self.path), device, self.threshold)
        classifier.inputs.check(spec)
        return classifier

    def check(self, spec: EnvSpec) -> None:
        """Refuse a classifier that does not suit `spec`, before anything is started."""
        if self.path is not None:
            self.load_detector(spec, torch.device("cpu"))

    def with_detector(self, env: Env, device: torch.device) -> Env:
        """Return `env` with the detector's verdicts, or `env` itself if there is none. The caller closes `env`."""
        return ClassifiedEnv(env, self.load_detector(env.spec, device)) if self.detects_success else env

    def with_rewards(self, env: Env, device: torch.device, discount: Discount) -> Env:
        """Return `env` with the rewards that learning uses. The caller closes `env`."""
        return env


@dataclass
class EnvRewardConfig(RewardConfig):
    """`reward=env`: the environment's own numbers."""

    sparse: ClassVar[bool] = False
    uses_env_rewards: ClassVar[bool] = True

    success_pays_rest: bool = True  # a success also earns twice what waiting beside the goal would have

    def with_rewards(self, env: Env, device: torch.device, discount: Discount) -> Env:
        return OwnRewardEnv(env, self.success_pays_rest, discount)


@dataclass
class RewardModelConfig(RewardConfig, ABC):
    """The settings of a `RewardModel`. Name a subclass with `reward._target_`."""

    sparse: ClassVar[bool] = False

    @abstractmethod
    def load_model(self, spec: EnvSpec, device: torch.device) -> RewardModel:
        """Return the model on `device`. Raise `InputError` if it does not suit `spec`."""

    def with_rewards(self, env: Env, device: torch.device, discount: Discount) -> Env:
        return ModelRewardEnv(env, self.load_model(env.spec, device), discount)


@dataclass
class SuccessDetectorConfig(RewardConfig, ABC):
    """The settings of a `SuccessDetector` of your own. Name a subclass with `reward._target_`."""

    def __post_init__(self) -> None:
        require(self.path is None, "reward.path", self.path, f"null, since {type(self).__name__} judges success")
        super().__post_init__()

    @property
    def detects_success(self) -> bool:
        return True

    @abstractmethod
    def load_detector(self, spec: EnvSpec, device: torch.device) -> SuccessDetector:
        """Return the detector on `device`. Raise `InputError` if it does not suit `spec`."""
