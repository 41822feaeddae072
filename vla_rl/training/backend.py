"""Where one rank's episodes are played: in this process or, on a cluster, by inference actors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vla_rl.contracts import Env, EnvSpec, Episode, EpisodeLost, Robot
from vla_rl.distributed.group import LearnerGroup
from vla_rl.envs.pool import WorkerPool
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.evaluation.overlap import start_digests
from vla_rl.evaluation.plans import training_plan
from vla_rl.policy import Agent, Model
from vla_rl.rewards.base import ClassifiedEnv, ModelRewardEnv, OwnRewardEnv, RewardModel, joint_agreement
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.rollout.recording import Recorder
from vla_rl.runs.recording import TrainingRecording
from vla_rl.training.preflight import measured_spec, preflight
from vla_rl.training.settings import RLSettings


@dataclass(frozen=True)
class EnvStats:
    """What has happened in the environments, besides the episodes."""

    restarts: int = 0  # of workers and of inference actors
    agreement: dict[str, float] | None = None  # of a classifier that rewards, with the environment
    exploited: bool = False
    recording_full: bool = False  # whether `run.record_gib` is used up

    @staticmethod
    def of(parts: Sequence["EnvStats"]) -> "EnvStats":
        judged = [part.agreement for part in parts if part.agreement is not None]
        agreement = joint_agreement(judged) if judged else None
        exploited, full = any(part.exploited for part in parts), any(part.recording_full for part in parts)
        return EnvStats(sum(part.restarts for part in parts), agreement, exploited, full)

    def metrics(self) -> dict[str, float]:
        return (self.agreement or {}) | ({"restarts": self.restarts} if self.restarts else {})


class RolloutBackend(ABC):
    env: Env  # with its own success
    rewarded_env: Env  # the same with the verdicts and rewards of the `reward.*` settings, as an algorithm explores it
    reward_model: RewardModel | None = None
    robot: Robot | None = None  # `env`, if it is one
    collector: type[Collector] = Collector
    agent: Agent  # what `evaluate` plays

    def use(self, agent: Agent, run: Path, ranks: LearnerGroup) -> None:
        """Evaluate `agent` from now on. Any episodes that are to be recorded go into the folder `run`."""
        self.agent = agent

    def env_of(self, iteration: int) -> Env:
        """Return the environment that `iteration` explores: `rewarded_env`, within a recorder if there is one."""
        return self.rewarded_env

    def publish_recording(self) -> None:  # noqa: B027 - optional
        """Bring the index of the recorded episodes up to date."""

    @abstractmethod
    def preflight(self, policy: Model) -> tuple[str, ...]:
        """Refuse a policy or a reward that cannot work in the environment. Returns caveats."""

    @abstractmethod
    def measured_spec(self) -> EnvSpec:
        """Return the spec with its measured shares, to store with the policy."""

    def start_digests(self, episodes: Sequence[Episode]) -> list[str]:
        """Return a hash of each episode's first observation."""
        return start_digests(self.env, episodes)

    @abstractmethod
    def evaluate(self, request: EvalRequest, on_finish: OnFinish) -> list[Outcome]: ...

    @abstractmethod
    def take_stats(self) -> EnvStats:
        """Return what has happened since the last call."""

    @abstractmethod
    def close(self) -> None: ...


class LocalBackend(RolloutBackend):
    """The policy acts in this process. The backend owns `env`, and closes it."""

    def __init__(self, settings: RLSettings, env: Env, device: torch.device) -> None:
        self._settings, self.env, self._restarts = settings, env, 0
        self.robot = env if isinstance(env, Robot) else None
        try:
            detected = settings.reward.with_detector(env, device)
            self.rewarded_env = settings.reward.with_rewards(detected, device, settings.algo.endless_discount)
        except BaseException:
            env.close()
            raise
        if isinstance(self.rewarded_env, ModelRewardEnv | OwnRewardEnv):
            self.reward_model = self.rewarded_env.model
        self._detected = detected if isinstance(detected, ClassifiedEnv) else None
        self._judged = env
        if self._detected and settings.reward.evaluates:
            self._judged = ClassifiedEnv(env, self._detected.detector)  # its verdicts stay out of the statistics
        self._recording: TrainingRecording | None = None
        self._recorder: Recorder | None = None

    def use(self, agent: Agent, run: Path, ranks: LearnerGroup) -> None:
        robot, gib = self.robot, self._settings.run.record_gib
        self.agent = agent if robot is None else robot.pace(agent)
        if gib is not None or (robot is not None and not robot.dry_run):
            self._recording = TrainingRecording(run, self.env.spec, gib, ranks.rank, ranks.size)
            trusts_detector = robot is not None or self._settings.reward.evaluates
            self._recorder = Recorder(self.rewarded_env, self._recording.add, "policy", trusts_detector)
            if robot is not None:
                self._judged = Recorder(self._judged, self._recording.add, "policy", trusts_detector)

    def env_of(self, iteration: int) -> Env:
        if self._recorder is None or self._recording is None or self._recording.full:
            return self.rewarded_env
        self._recorder.version = iteration
        return self._recorder

    def publish_recording(self) -> None:
        if self._recording is not None:
            self._recording.publish()

    def preflight(self, policy: Model) -> tuple[str, ...]:
        if not self._settings.reward.sparse and self.robot is None:
            self._try_reward()
        return preflight(policy, self._settings.place, self.env)

    def measured_spec(self) -> EnvSpec:
        return measured_spec(self._settings.place, self.env)

    def evaluate(self, request: EvalRequest, on_finish: OnFinish) -> list[Outcome]:
        return request.play(self._judged, self.agent, on_finish)

    def take_stats(self) -> EnvStats:
        earlier, self._restarts = self._restarts, self.env.restarts if isinstance(self.env, WorkerPool) else 0
        full = self._recording is not None and self._recording.full
        if self._detected is None:
            return EnvStats(self._restarts - earlier, recording_full=full)
        return EnvStats(self._restarts - earlier, self._detected.agreement(), self._detected.exploited, full)

    def close(self) -> None:
        self.env.close()

    def _try_reward(self) -> None:
        """Take one action, so that a reward which cannot be had fails before the first test and not after it."""
        spec = self.env.spec
        with suppress(EpisodeLost):
            self.rewarded_env.reset([0], training_plan(spec, self._settings.seed, range(1)))
            self.rewarded_env.step([0], np.zeros((1, 1, spec.action.size), np.float32))
        if self._detected is not None:
            self._detected.agreement()  # which forgets this verdict
