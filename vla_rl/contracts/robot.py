"""A real robot: an environment of one slot, which runs in real time and has a person beside it."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.contracts.env import Env, SimConfig
from vla_rl.contracts.errors import InputError

if TYPE_CHECKING:
    from vla_rl.policy import Agent


class Robot(Env):
    """A real robot. Opening it moves nothing, and the first `reset` waits until the operator arms it.

    All its episodes are recorded, for which a step of several actions must fill `Step.trails`.
    """

    dry_run = False  # True: no command is sent to the arm

    def pace(self, agent: Agent) -> Agent:
        """Return the agent to play, which may infer its next chunk while the arm moves. By default the arm waits."""
        return agent

    def teleoperate(self) -> None:
        """From now on an episode begins with a person's first input, and `expert_actions` stands still."""
        raise InputError(f"{type(self).__name__} cannot be teleoperated. Give it a `teleoperate` method.")

    @abstractmethod
    def halt(self, reason: str) -> None:
        """Hold the arm at once, and end the command with `reason`. Any thread may call it."""

    def facts(self) -> dict[str, Any]:
        """Return the timing, holds and restarts so far for `summary.json`, with any sentences under `caveats`."""
        return {}


@dataclass(frozen=True)
class Calibration:
    settings: dict[str, Any]  # plain values by their key below `robot.`, such as "safety.max_tare"
    findings: tuple[str, ...]  # what was measured, in sentences


@dataclass
class RobotConfig(SimConfig):
    """The `robot.*` settings."""

    settings_group: ClassVar[str] = "robot"

    @abstractmethod
    def open(self) -> Robot: ...

    def needs_pacing(self) -> str | None:
        """Return a setting under which actions mean something else unless they pass through `Robot.pace`."""
        return None

    def with_rewards(self) -> SimConfig:
        raise InputError(
            "A robot gives no reward of its own. Leave out reward=env, or name a model with reward._target_."
        )

    def calibrate(self, step_m: float) -> Calibration:
        """Open the robot, measure it by motions of `step_m` metres once the operator agrees, and close it."""
        raise InputError(f"{type(self).__name__} has no calibration. Give it a `calibrate` method.")
