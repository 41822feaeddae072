"""The settings of `train`, in a simulator or on a robot."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch

from vla_rl.algorithms.base import AlgorithmConfig, Setup
from vla_rl.config.sections import EvalConfig, TrainRunConfig, ValidationConfig
from vla_rl.contracts import EnvSpec, InputError, RobotConfig, SimConfig, bounded, require
from vla_rl.data.config import DataConfig, OptionalDataConfig
from vla_rl.distributed.config import RuntimeConfig
from vla_rl.policy import PolicyConfig
from vla_rl.rewards.config import RewardConfig
from vla_rl.runs.loggers import LoggerConfig
from vla_rl.sampling.base import SamplerConfig


@dataclass(kw_only=True)
class RLSettings(ABC):
    """What `train` takes in a simulator and on a robot alike."""

    policy: PolicyConfig
    algo: AlgorithmConfig
    sampler: SamplerConfig
    data: OptionalDataConfig
    reward: RewardConfig
    eval: EvalConfig
    val: ValidationConfig
    logger: LoggerConfig
    runtime: RuntimeConfig
    run: TrainRunConfig
    seed: int = bounded(0, ge=0, lt=2**32)
    device: str = "auto"

    def unused_keys(self) -> dict[str, str]:
        unused = {"data.video": "only `collect` writes videos"}
        unused |= {f"sampler.{key}": "this algorithm explores otherwise" for key in self.algo.unused_sampler_keys}
        if not self.reward.sparse:
            unused |= {f"algo.{key}": "the reward is not success alone" for key in self.algo.unused_with_dense_reward()}
        return unused

    def check_runtime(self) -> None:
        """Refuse a runtime that the algorithm cannot use."""
        runtime, algo, learners = self.runtime, self.algo, self.runtime.count_learners()
        name = type(algo).__name__.removesuffix("Config")
        if learners > 1 and not algo.runs_on_ranks:
            raise InputError(
                f"The {name} algorithm runs on one learner. Start it without torchrun, and leave out runtime.learners."
            )
        if runtime.acts_remotely and not algo.uses_collector:
            raise InputError(f"The {name} algorithm acts in its own learner. Leave out runtime.placement.")
        if runtime.acts_remotely and self.run.record_gib is not None:
            raise InputError("Inference actors do not record episodes. Leave out run.record_gib or runtime.placement.")
        if runtime.allowed_staleness() and not algo.corrects_staleness:
            raise InputError(f"The {name} algorithm learns only from its present weights. Leave out runtime.staleness.")
        if algo.most_episodes():
            require(algo.episodes >= learners, "algo.episodes", algo.episodes, f"at least the {learners} learners")

    def check_budget(self, spec: EnvSpec) -> None:
        """Refuse an `algo.max_actions` that allows no iteration."""
        budget, longest = self.algo.max_actions, self.algo.most_actions(spec)
        expected = f"at least the {longest} actions that an iteration of algo.episodes={self.algo.episodes} may take"
        require(budget is None or budget >= longest, "algo.max_actions", budget, expected)

    def setup(self, spec: EnvSpec, device: torch.device, replay: Path) -> Setup:
        """Return what the algorithm starts from, on one rank and in a simulator."""
        setup = Setup(spec, self.policy, self.sampler, self.demonstrations, self.seed, device, replay)
        return replace(setup, validates=self.val.episodes > 0, sparse_reward=self.reward.sparse)

    @property
    def demonstrations(self) -> DataConfig | None:
        """The demonstrations that the algorithm learns from. A recipe's may be meant for `sft` alone."""
        return self.data if self.data.path is not None and self.algo.takes_demonstrations else None

    @property
    @abstractmethod
    def place(self) -> SimConfig:
        """The simulator or the robot."""


@dataclass
class _InSimulator:
    sim: SimConfig


@dataclass
class _OnRobot:
    robot: RobotConfig


@dataclass(kw_only=True)
class TrainSettings(RLSettings, _InSimulator):
    joins_suites = True  # sim.suite may be a list

    def __post_init__(self) -> None:
        if self.reward.uses_env_rewards:
            self.sim = self.sim.with_rewards()

    @property
    def place(self) -> SimConfig:
        return self.sim


@dataclass(kw_only=True)
class RobotTrainSettings(RLSettings, _OnRobot):
    def __post_init__(self) -> None:
        if not self.algo.runs_on_robots:
            raise InputError(
                "On-policy RL needs more episodes than a robot can play. Choose algo=residual, ogpo, dsrl or rlpd."
            )
        if self.algo.explores_in_chunks and (setting := self.robot.needs_pacing()):
            raise InputError(
                f"This algorithm explores without {setting}, so it would learn other actions. Leave it out."
            )
        if self.runtime.uses_ray:
            raise InputError("A robot is driven from the operator's terminal. Leave out runtime=ray.")
        require(self.run.record_gib is None, "run.record_gib", self.run.record_gib, "null: a robot keeps every episode")
        if self.reward.uses_env_rewards:
            self.robot = cast(RobotConfig, self.robot.with_rewards())

    @property
    def place(self) -> SimConfig:
        spec = self.robot.spec()
        expected = "delta or velocity: learning takes actions from -1 to 1"
        require(spec.action.mode != "absolute", "robot.action.mode", "absolute", expected)
        return self.robot
