"""The policy process's end of the bridge: connecting, arming, and waiting for the arm or the operator."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.driver import Frame
from vla_rl_robot.rpc import RpcProcess
from vla_rl_robot.safety import Mode, Reason
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.teleop.inputs import LocalInputs
from vla_rl_robot.teleop.operator import OperatorInput

_POLL_S = 0.03
_RESTING_SPEED, _FOLLOWING_S = 0.004, 1.0  # m/s, and the longest wait for that speed, which noise may hide
# ROS 2 tells of a reflex only after its state has fallen silent or its controller has stopped.
MAYBE_REFLEX = Reason.STALE_STATE, Reason.UNAVAILABLE


class Clock(Protocol):
    """The `time` module, or simulated time."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class BridgeClient:
    """Polls the bridge, and passes the operator's input on to `operator`.

    The `wait_*` methods and `grip` return False if the safety layer holds the arm meanwhile.
    """

    def __init__(
        self, config: FrankaSettings, bridge: RpcProcess, inputs: LocalInputs | None = None, clock: Clock = time
    ) -> None:
        self._config, self.bridge, self._inputs = config, bridge, inputs or LocalInputs()
        self.now, self.sleep, self.simulated = clock.monotonic, clock.sleep, clock is not time
        self.operator = OperatorInput(config.deadband, config.period_s, _fastest_action(config))
        self.epoch = -1  # in which the arm was last seen to be armed
        self.holds: Counter[str] = Counter()  # by reason
        self._held_by: Reason | None = None  # at the latest hold
        self._halted: str | None = None
        self._announced = ""
        self._frames: dict[str, Frame] = {}  # the latest of each camera

    def announce(self, text: str) -> None:
        """Print `text`, unless it was also the last text."""
        if text != self._announced:
            print(text, flush=True)
        self._announced = text

    def status(self, frames: bool = False) -> BridgeStatus:
        """Fetch the bridge's report, and count any new hold. With `frames`, fetch the newest frames too."""
        if self._halted is not None:
            raise RunError(self._halted)
        status: BridgeStatus = self.bridge.ask("report", frames)
        if self._halted is not None:
            raise RunError(self._halted)
        self.operator.update(status.time, status.words, status.twist, self._inputs.twist)
        if self.epoch >= 0 and status.epoch != self.epoch:
            self.epoch = -1
            if status.fault is not None:
                self._held_by = status.fault.reason
                self.holds[self._held_by.value] += 1
                self.announce(f"Holding. {status.fault}")
        elif self.epoch < 0 and status.mode is Mode.REFLEX and self._held_by in MAYBE_REFLEX:
            self.holds = self.holds + Counter([Reason.REFLEX.value]) - Counter([self._held_by.value])
            self._held_by = Reason.REFLEX
        self._frames = self._frames | status.frames
        return replace(status, frames=self._frames)

    def halt(self, reason: str) -> None:
        """From any thread: hold the arm, and make every later `status` raise a RunError with `reason`."""
        self._halted = reason
        with suppress(RunError):
            self.bridge.tell("stop", "an error")

    def connect(self) -> None:
        """Wait for the first state, gripper width and frames. Raise an InputError that names what stays silent."""
        config, deadline = self._config, self.now() + self._config.connect_s
        while True:
            status = self.status(frames=True)
            parts = {"state": status.state, "gripper": status.width, **dict.fromkeys(config.sources()), **status.frames}
            missing = [name for name, value in parts.items() if value is None]
            if not missing:
                break
            if self.now() > deadline:
                what = f"The arm's {missing[0]}" if missing[0] in ("state", "gripper") else f"The {missing[0]} camera"
                raise InputError(f"{what} was silent for {config.connect_s:g} s. {config.advice(missing[0])}")
            self.sleep(_POLL_S)
        if self._inputs.help:
            self.announce(self._inputs.help)

    def arm(self) -> bool:
        """Wait until the operator has armed the robot, which moves nothing. Return False if it was armed already."""
        unattended, deadline, asked = self._config.unattended, self.now() + self._config.connect_s, False
        while (status := self.status()).mode is not Mode.RUNNING:
            asked = True
            word, key = ("recover", "'*'") if status.mode in (Mode.REFLEX, Mode.RECOVERING) else ("arm", "'!'")
            if not unattended:
                fault = f"{status.fault} " if status.fault else ""
                self.announce(f"{fault}{self._prompt(word, key)}")
            elif self.now() < deadline:
                self.bridge.tell("say", word)
            else:
                raise RunError(f"The arm cannot be armed. {status.fault}")
            self.sleep(_POLL_S)
        self.epoch = status.epoch
        return asked

    def wait_until(self, done: Callable[[BridgeStatus], bool]) -> bool:
        while (status := self.status()).epoch == self.epoch:
            if done(status):
                return True
            self.sleep(_POLL_S)
        return False

    def wait_for_rest(self) -> bool:
        """Wait until the command has braked and the tool has followed it."""
        deadline = self.now() + _FOLLOWING_S

        def rests(status: BridgeStatus) -> bool:
            slow = status.velocity is None or np.linalg.norm(status.velocity[:3]) < _RESTING_SPEED
            return not status.settling and (slow or status.time > deadline)

        return self.wait_until(rests)

    def wait_for_go(self, announcement: str, meanwhile: Callable[[BridgeStatus], None] = lambda _: None) -> bool:
        """Print `announcement` and wait for the operator's "go". Each status is passed to `meanwhile`."""

        def answered(status: BridgeStatus) -> bool:
            meanwhile(status)
            return "go" in self.operator.said

        self.status()  # a go from before the announcement is no answer to it
        self.operator.reset()
        self.announce(f"{announcement} {self._prompt('go', 'ENTER')}")
        self._announced = ""
        return self.wait_until(answered)

    def wait_for_frames(self, after: float) -> bool:
        """Wait for a state and frames that were captured after the time `after`."""
        while (status := self.status(frames=True)).epoch == self.epoch:
            frames = status.frames.values()
            if status.state and status.state.stamp > after and all(each.stamp > after for each in frames):
                return True
            self.sleep(_POLL_S / 3)
        return False

    def grip(self, close: bool) -> bool:
        """Close or open the gripper, and wait until the fingers have stopped."""
        self.bridge.tell("grip", self.epoch, close)
        return self.wait_until(lambda status: not status.gripping)

    def _prompt(self, word: str, key: str) -> str:
        if self._inputs.keyboard:
            return f"To {word}, press {key}."
        if topic := self._config.words_topic:
            return f"To {word}, publish '{word}' on {topic}."
        return f"To {word}, a key must be pressed, and there is no terminal. End this command and start it in one."


def _fastest_action(config: FrankaSettings) -> np.ndarray:
    """Return the Cartesian action `[6]` that moves the tool at its speed limits."""
    action, safety = config.action, config.safety
    speeds = safety.translation_speed / action.metres_per_unit, safety.rotation_speed / action.radians_per_unit
    return np.minimum(np.repeat(speeds, 3) * config.period_s, 1.0)
