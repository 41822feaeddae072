"""The `labels.*`, `classifier.*` and `reward.*` settings."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from vla_rl.contracts import Env, EnvSpec
from vla_rl.contracts.errors import require
from vla_rl.contracts.ranges import MAX_BATCH, MAX_EPISODES, bounded
from vla_rl.success.classifier import Classifier
from vla_rl.success.reward import ClassifiedEnv

REWARDS_ONLY = "A classifier gives the reward while exploring. The val and test scores are the environment's own."
EXPLOITED = (
    "Most episodes that the classifier rewards are no success to the environment, so the policy may learn to fool it. "
    "Train the classifier again on this policy's own episodes: give `vla-rl classifier` this run's policy.path=."
)
JUDGES = "Success is a classifier's verdict, and not the environment's own."


@dataclass
class LabelsConfig:
    path: Any = None  # a robot's recording or a folder of pictures, or a list of either; null: play the simulator
    actor: Literal["policy", "expert"] = "policy"  # who plays; the expert adds to a policy's scarce successes
    episodes: int = bounded(600, ge=3, le=MAX_EPISODES)  # to play, over all tasks
    disturbed: float = bounded(0.5, ge=0, le=1)  # the share of played episodes whose actions are upset
    reaction_s: float = bounded(0.5, ge=0, le=3600)  # a recording's frames this shortly before a success are left out

    def __post_init__(self) -> None:
        named = bool(self.paths) and all(isinstance(path, str | int) and path != "" for path in self.paths)
        require(self.path is None or named, "labels.path", self.path, "a recording or pictures, or a list of them")

    def unused_keys(self) -> dict[str, str]:
        if self.path is None:
            return {"reaction_s": "a simulator gives the labels"}
        return dict.fromkeys(("actor", "episodes", "disturbed"), "the labels come from labels.path")

    @property
    def paths(self) -> list[Any]:
        return _listed(self.path) or []


@dataclass
class ClassifierConfig:
    cameras: Any = None  # a role or a list of them; null: all that the labels have
    state: Any = None  # a field or a list of them; null: all that the labels have
    image_size: int = bounded(64, ge=16, le=512)  # every frame is resized to this square
    exclusive_tasks: bool = True  # a frame that shows one task's success shows no other's
    val: float = bounded(0.15, gt=0, lt=1)  # the share of episodes that chooses the threshold
    test: float = bounded(0.25, gt=0, lt=1)  # the share of episodes that is reported
    steps: int = bounded(1000, ge=1, le=10**8)
    batch_size: int = bounded(64, ge=2, le=MAX_BATCH)
    learning_rate: float = bounded(3e-3, gt=0)

    def __post_init__(self) -> None:
        self.cameras, self.state = _listed(self.cameras), _listed(self.state)
        require(self.cameras != [], "classifier.cameras", self.cameras, "at least one role, or null for all")
        require(self.val + self.test < 1, "classifier.val", self.val, "below 1 - classifier.test")
        require(self.batch_size % 2 == 0, "classifier.batch_size", self.batch_size, "even: half of it shows success")


@dataclass
class RewardConfig:
    path: str | None = None  # a run of `vla-rl classifier`, or its `classifier/`; null: the environment's own reward
    threshold: float | None = bounded(None, gt=0, lt=1)  # the probability above which it accepts; null: as stored
    evaluates: bool = False  # `train` also validates and tests by its verdict, as `eval` always does

    def __post_init__(self) -> None:
        require(self.path is not None or not self.evaluates, "reward.path", None, "a classifier with reward.evaluates")
        if self.threshold is not None:
            require(self.path is not None, "reward.path", self.path, "a classifier where reward.threshold is set")

    def check(self, spec: EnvSpec) -> None:
        """Refuse a classifier that cannot be read, or that cannot judge this environment."""
        if self.path is not None:
            Classifier.load(self.path, torch.device("cpu")).inputs.check(spec)

    def wrap(self, env: Env, device: torch.device) -> Env:
        """A `ClassifiedEnv` around `env`, or `env` itself without a path. Closing `env` stays with the caller."""
        if self.path is None:
            return env
        return ClassifiedEnv(env, Classifier.load(self.path, device, self.threshold))


def _listed(value: Any) -> list[Any] | None:
    return value if value is None or isinstance(value, list) else [value]
