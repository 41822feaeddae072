"""The settings of `train`, in a simulator or on a robot."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from vla_rl.algorithms.base import AlgorithmConfig
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.config.sections import EvalConfig, TrainRunConfig, ValidationConfig
from vla_rl.contracts import InputError, RobotConfig, SimConfig, bounded, require
from vla_rl.data.config import DataConfig, OptionalDataConfig
from vla_rl.distributed.config import RayRuntime, RuntimeConfig
from vla_rl.policy import PolicyConfig
from vla_rl.rewards.config import RewardConfig
from vla_rl.runs.loggers import LoggerConfig
from vla_rl.sampling.base import SamplerConfig


@dataclass(kw_only=True)
class RLSettings(ABC):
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
        return {"data.video": "only `collect` writes videos"}

    def check_runtime(self) -> None:
        runtime, algo, learners = self.runtime, self.algo, self.runtime.count_learners()
        if not algo.distributes and (learners > 1 or getattr(runtime, "placement", "shared") != "shared"):
            raise InputError(
                "Off-policy RL has one small learner, which also acts. Start it without torchrun, and leave out "
                "runtime.learners and runtime.placement. Only PPO and GRPO use several."
            )
        require(algo.episodes >= learners, "algo.episodes", algo.episodes, f"at least the {learners} learners")

    @property
    def demonstrations(self) -> DataConfig | None:
        """Those that the algorithm learns from. A recipe's may be meant for `sft` alone."""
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

    @property
    def place(self) -> SimConfig:
        return self.sim


@dataclass(kw_only=True)
class RobotTrainSettings(RLSettings, _OnRobot):
    def __post_init__(self) -> None:
        if not isinstance(self.algo, OffPolicyConfig):
            raise InputError(
                "On-policy RL needs more episodes than a robot can play. Choose algo=residual, rlpd or dsrl."
            )
        if isinstance(self.runtime, RayRuntime):
            raise InputError("A robot is driven from the operator's terminal. Leave out runtime=ray.")

    @property
    def place(self) -> SimConfig:
        spec = self.robot.spec()
        expected = "delta or velocity: learning takes actions from -1 to 1"
        require(spec.action.mode != "absolute", "robot.action.mode", "absolute", expected)
        return self.robot
