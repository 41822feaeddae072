"""The policy process's end of the bridge: connecting, arming, waiting for the operator, and scripted moves."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.channel import ChildProcess
from vla_rl_robot.driver import OPEN_WIDTH, Frame
from vla_rl_robot.safety import Mode, Space
from vla_rl_robot.safety.geometry import separation
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.teleop.keyboard import HELP
from vla_rl_robot.teleop.operator import OperatorInput

_POLL_S = 0.03
_ARRIVED = 0.002  # metres or radians between the command and a waypoint
_SETTLED, _SETTLE_S = 0.005, 0.5  # the arm is given so long to come so near: an impedance controller may never
_STUCK_S = 2.0
OPEN = 0.9 * OPEN_WIDTH  # wider than this, the gripper counts as open
_GAIN = 3.0  # per second, with joint velocities


class BridgeClient:
    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def __init__(self, config: FrankaSettings, bridge: ChildProcess, keyboard: bool) -> None:
        self._config, self.bridge, self._keyboard = config, bridge, keyboard
        self.operator = OperatorInput(config.deadband)
        self.epoch = -1  # in which the arm was last seen to be armed
        self.holds: Counter[str] = Counter()  # by reason
        self._halted: str | None = None
        self._told = ""
        self._frames: dict[str, Frame] = {}  # the latest of each camera

    def tell(self, text: str) -> None:
        if text != self._told:
            print(text, flush=True)
        self._told = text

    def status(self, frames: bool = False) -> BridgeStatus:
        if self._halted is not None:
            raise RunError(self._halted)
        report: BridgeStatus = self.bridge.ask("report", frames)
        if self._halted is not None:
            raise RunError(self._halted)
        self.operator.hear(report)
        if self.epoch >= 0 and report.epoch != self.epoch:
            self.epoch = -1
            if report.fault is not None:
                self.holds[report.fault.reason.value] += 1
                self.tell(f"Holding. {report.fault}")
        self._frames = self._frames | report.frames
        return replace(report, frames=self._frames)

    def halt(self, reason: str) -> None:
        self._halted = reason
        with suppress(RunError):
            self.bridge.tell("stop", "an error")

    def connect(self) -> None:
        """Wait for everything that an observation needs."""
        config, deadline = self._config, self.now() + self._config.connect_s
        while True:
            report = self.status(frames=True)
            heard = {"state": report.state, "gripper": report.width, **dict.fromkeys(config.sources()), **report.frames}
            if not (missing := [name for name, value in heard.items() if value is None]):
                break
            if self.now() > deadline:
                what = f"The arm's {missing[0]}" if missing[0] in ("state", "gripper") else f"The {missing[0]} camera"
                raise InputError(f"{what} was silent for {config.connect_s:g} s. {config.advice(missing[0])}")
            self.sleep(_POLL_S)
        if self._keyboard:
            self.tell(HELP)

    def arm(self, then: str = "") -> bool:
        """Wait until the operator has armed the arm, and tell them what happens `then`. False if it was armed."""
        unattended, deadline, asked = self._config.unattended, self.now() + self._config.connect_s, False
        while (report := self.status()).mode is not Mode.RUNNING:
            asked = True
            word, key = ("recover", "'*'") if report.mode in (Mode.REFLEX, Mode.RECOVERING) else ("arm", "'!'")
            if not unattended:
                fault = f"{report.fault} " if report.fault else ""
                self.tell(f"{fault}{self._prompt(word, key)} {then * (word == 'arm')}".strip())
            elif self.now() < deadline:
                self.bridge.tell("say", word)
            else:
                raise RunError(f"The arm cannot be armed. {report.fault}")
            self.sleep(_POLL_S)
        self.epoch = report.epoch
        return asked

    def wait_until(self, done: Callable[[BridgeStatus], bool]) -> bool:
        """False if the arm is held meanwhile."""
        while (report := self.status()).epoch == self.epoch:
            if done(report):
                return True
            self.sleep(_POLL_S)
        return False

    def wait_for_go(self, news: str) -> bool:
        self.operator.forget()
        self.tell(f"{news} {self._prompt('go', 'ENTER')}")
        self._told = ""
        return self.wait_until(lambda _: "go" in self.operator.said)

    def wait_for_frames(self, after: float) -> bool:
        """For a state and frames that were captured `after` a time."""
        while (report := self.status(frames=True)).epoch == self.epoch:
            if (
                report.state
                and min(report.state.stamp, *(each.stamp for each in report.frames.values()), math.inf) > after
            ):
                return True
            self.sleep(_POLL_S / 3)
        return False

    def grip(self, close: bool) -> None:
        """Wait until the fingers are through, or for as long as that takes."""
        self.bridge.tell("grip", self.epoch, close)
        gripper, began = self._config.gripper, self.now()
        longest = gripper.interval_s + OPEN_WIDTH / gripper.speed
        self.wait_until(lambda report: report.time - began > longest or (not close and (report.width or 0) > OPEN))

    def move(self, goal: np.ndarray) -> bool:
        """Drive to a pose or to joint angles, through the safety layer. False if the arm is held on the way."""
        space = self._config.action.commanded
        nearest, progressed, arrived = math.inf, self.now(), math.inf
        while (report := self.status()).epoch == self.epoch:
            assert report.command is not None and report.state is not None
            left, lag = (self._distance(goal, each) for each in (report.command, self._measured(report)))
            if left < nearest - _ARRIVED:
                nearest, progressed = left, report.time
            arrived = min(arrived, report.time) if left < _ARRIVED else math.inf
            target = _GAIN * (goal - report.command) if space is Space.JOINT_VELOCITY else goal
            self.bridge.tell("act", self.epoch, target)
            if left < _ARRIVED and (lag < _SETTLED or report.time - arrived > _SETTLE_S):
                self.bridge.tell("rest")
                return True
            if report.time - progressed > _STUCK_S:
                self.bridge.tell("stop", "a reset that is blocked")
            self.sleep(_POLL_S)
        return False

    def _measured(self, report: BridgeStatus) -> np.ndarray:
        assert report.state is not None
        return report.state.pose if self._config.action.commanded is Space.POSE else report.state.joints

    def _distance(self, goal: np.ndarray, values: np.ndarray) -> float:
        if self._config.action.commanded is not Space.POSE:
            return float(np.abs(goal - values).max())
        metres, radians = separation(goal, values)
        return float(metres + radians / 5)  # at the fingertips' distance from the wrist

    def _prompt(self, word: str, key: str) -> str:
        if self._keyboard:
            return f"To {word}, press {key}."
        if topic := getattr(self._config, "operator_topic", None):
            return f"To {word}, publish '{word}' on {topic}."
        return f"To {word}, a key must be pressed, and there is no terminal. End this command and start it in one."
