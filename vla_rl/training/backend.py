"""Whoever plays one learner's episodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vla_rl.contracts import Env, EnvSpec, Episode
from vla_rl.envs.pool import WorkerPool
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.evaluation.starts import start_digests
from vla_rl.policy import Agent, Model
from vla_rl.rewards.base import ClassifiedEnv, joint_agreement
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.training.preflight import measured_spec, preflight
from vla_rl.training.settings import RLSettings


@dataclass(frozen=True)
class EnvStats:
    """What has happened in the environments, besides the episodes."""

    restarts: int = 0  # of workers and of inference actors
    agreement: dict[str, float] | None = None  # of a classifier that rewards, with the environment
    exploited: bool = False

    @staticmethod
    def of(parts: Sequence["EnvStats"]) -> "EnvStats":
        judged = [part.agreement for part in parts if part.agreement is not None]
        agreement = joint_agreement(judged) if judged else None
        return EnvStats(sum(part.restarts for part in parts), agreement, any(part.exploited for part in parts))

    def metrics(self) -> dict[str, float]:
        return (self.agreement or {}) | ({"restarts": self.restarts} if self.restarts else {})


class RolloutBackend(ABC):
    env: Env
    rewarding: Env  # the same, as an algorithm explores it

    @abstractmethod
    def preflight(self, policy: Model) -> tuple[str, ...]: ...

    @abstractmethod
    def measured_spec(self) -> EnvSpec:
        """The spec with its shares, to store with the policy."""

    def start_digests(self, episodes: Sequence[Episode]) -> list[str]:
        """A hash of each episode's first observation."""
        return start_digests(self.env, episodes)

    @abstractmethod
    def evaluate(self, trial: EvalRequest, agent: Agent, on_finish: OnFinish) -> list[Outcome]: ...

    @abstractmethod
    def tally(self) -> EnvStats:
        """Since the last call."""

    @abstractmethod
    def close(self) -> None: ...


class LocalBackend(RolloutBackend):
    """This process acts. It owns `env`."""

    def __init__(self, settings: RLSettings, env: Env, device: torch.device) -> None:
        self._settings, self.env, self._restarts = settings, env, 0
        try:
            self.rewarding = settings.reward.with_detector(env, device)
        except BaseException:
            env.close()
            raise
        self._judge = env
        if settings.reward.evaluates and isinstance(self.rewarding, ClassifiedEnv):
            self._judge = ClassifiedEnv(env, self.rewarding.detector)  # its verdicts stay out of the tally

    def preflight(self, policy: Model) -> tuple[str, ...]:
        return preflight(policy, self._settings.place, self.env)

    def measured_spec(self) -> EnvSpec:
        return measured_spec(self._settings.place, self.env)

    def evaluate(self, trial: EvalRequest, agent: Agent, on_finish: OnFinish) -> list[Outcome]:
        return trial.play(self._judge, agent, on_finish)

    def tally(self) -> EnvStats:
        earlier, self._restarts = self._restarts, self.env.restarts if isinstance(self.env, WorkerPool) else 0
        if isinstance(self.rewarding, ClassifiedEnv):
            return EnvStats(self._restarts - earlier, self.rewarding.agreement(), self.rewarding.exploited)
        return EnvStats(self._restarts - earlier)

    def close(self) -> None:
        self.env.close()
