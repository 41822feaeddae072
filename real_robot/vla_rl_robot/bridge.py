"""The process beside the driver. Every command passes its supervisor, and it never waits for the policy's process."""

from __future__ import annotations

import math
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_robot.channel import Channel
from vla_rl_robot.driver import WORDS, Driver, Frame, Twist
from vla_rl_robot.safety import ArmState, Fault, Mode, Space, Supervisor
from vla_rl_robot.safety.hold import BRAKING_S
from vla_rl_robot.settings import FrankaSettings

_LAST_TICKS = 10  # of the hold, before the process ends: one message may be lost


@dataclass(frozen=True, eq=False)
class BridgeStatus:
    """All that the policy's process learns of the arm."""

    time: float
    mode: Mode
    epoch: int  # counts changes of mode. An action is obeyed only in the epoch of its observation.
    fault: Fault | None
    command: np.ndarray | None  # the latest, sent or not
    state: ArmState | None
    width: float | None
    frames: dict[str, Frame]  # if asked for, those that no earlier report had
    twist: Twist | None
    words: tuple[str, ...]  # since the last report
    velocity: np.ndarray | None = None  # [6]: the tool's, linear and angular, on the base's axes
    gripping: bool = False  # the hand has not finished what it was asked for
    holds_object: bool = False  # the fingers have closed on something


class Bridge:
    """It *rests* after arming and between episodes: the arm stays where it is, and no action is awaited."""

    def __init__(self, config: FrankaSettings, connect: Callable[[Callable[[str], None]], Driver]) -> None:
        self._config, self._space = config, config.action.commanded
        self._supervisor = Supervisor(config.safety, self._space, list(config.sources()))
        self._words: deque[str] = deque(maxlen=256)
        self.driver = connect(self.say)
        self._decision = self._supervisor.tick(0.0, None)
        self._epoch = 0
        self._reported: dict[str, Frame] = {}
        self._action: Any = None  # for the next tick
        self._latest: Any = None
        self._rest: np.ndarray | None = None
        self._close: bool | None = None  # what the gripper is to do,
        self._gripped: tuple[bool | None, float] = None, -math.inf  # and what it was last told, and when

    def say(self, word: str) -> None:
        """An operator's word, from any thread. Any other text is ignored."""
        if word in ("arm", "stop", "recover"):
            getattr(self._supervisor, word)()
        elif word in WORDS:
            self._words.append(word)

    def stop(self, by: str) -> None:
        self._supervisor.stop(by)

    def act(self, epoch: int, target: Any, close: bool | None = None) -> None:
        if epoch == self._epoch:
            self._action, self._latest, self._rest = target, target, None
            self.grip(epoch, close)

    def keep_alive(self, epoch: int) -> None:
        """The last action stays in force, and counts as new."""
        if epoch == self._epoch and self._rest is None:
            self._action = self._latest

    def comply(self, phase: str) -> None:
        """Take the stiffness of the "task" or of the "reset"."""
        self.driver.set_stiffness(getattr(self._config.compliance, phase))

    def grip(self, epoch: int, close: bool | None) -> None:
        if epoch == self._epoch and close is not None:
            self._close = close

    def rest(self) -> None:
        still = self._space is Space.JOINT_VELOCITY
        self._action, self._close, self._rest = None, None, np.zeros(7) if still else self._decision.preview

    def report(self, now: float, with_frames: bool) -> BridgeStatus:
        driver, decision = self.driver, self._decision
        words = tuple(self._words.popleft() for _ in range(len(self._words)))
        latest = dict(driver.frames) if with_frames else {}
        frames = {role: frame for role, frame in latest.items() if frame is not self._reported.get(role)}
        self._reported.update(frames)
        sensed = driver.state, driver.width, frames, driver.twist
        return BridgeStatus(now, decision.mode, self._epoch, decision.fault, decision.preview, *sensed, words)

    def tick(self, now: float) -> None:
        driver = self.driver
        driver.refresh()
        action, self._action = self._action if self._rest is None else self._rest, None
        stamps = {role: frame.stamp for role, frame in dict(driver.frames).items()}
        decision = self._decision = self._supervisor.tick(now, driver.state, action, stamps)
        if decision.clear_queue:
            self._epoch, self._gripped = self._epoch + 1, (None, self._gripped[1])
            self.rest()
        if decision.command is not None:
            driver.command(decision.command, holding=not decision.live)
        if decision.recover:
            driver.recover()
        told, when = self._gripped
        if decision.live and self._close not in (None, told) and now - when >= self._config.gripper.interval_s:
            driver.grip(bool(self._close))
            self._gripped = self._close, now


def serve(descriptor: int, virtual_arm: int = -1) -> None:
    """The process. However it ends, short of a kill, its last commands are a hold."""
    channel = Channel(descriptor)
    (config,) = channel.receive()
    try:
        if virtual_arm < 0:
            bridge = Bridge(config, config.connect)
        else:
            from vla_rl_robot.virtual_franka.relay import ChannelDriver

            bridge = Bridge(config, lambda say: ChannelDriver(say, Channel(virtual_arm), config.action.commanded))
    except (InputError, RunError) as error:
        channel.send(error, None)
        return
    leaving = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: bridge.stop("Ctrl-C"))
    signal.signal(signal.SIGTSTP, lambda *_: bridge.stop("Ctrl-Z"))
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: leaving.set())
    try:
        with suppress(EOFError, ConnectionResetError):
            _run(bridge, channel, 1 / config.control_hz, leaving)
    finally:
        try:
            bridge.stop("the end of the command")
            for _ in range(math.ceil(BRAKING_S * config.control_hz) + _LAST_TICKS):
                bridge.tick(time.monotonic())
                time.sleep(1 / config.control_hz)
        finally:
            bridge.driver.close()


def _run(bridge: Bridge, channel: Channel, period: float, leaving: threading.Event) -> None:
    answers: queue.SimpleQueue[BridgeStatus | None] = queue.SimpleQueue()
    threading.Thread(target=_answer, args=(channel, answers), daemon=True).start()
    answers.put(None)
    due = time.monotonic()
    while not leaving.is_set():
        if channel.waiting(due - time.monotonic()):
            method, *arguments = channel.receive()
            if method == "report":
                answers.put(bridge.report(time.monotonic(), *arguments))
            else:
                getattr(bridge, method)(*arguments)
                due = time.monotonic()  # neither an action nor a stop waits for the next tick
        if (now := time.monotonic()) >= due:
            bridge.tick(now)
            due = max(due + period, now)


def _answer(channel: Channel, answers: queue.SimpleQueue[BridgeStatus | None]) -> None:
    """On a thread, since frames fill the socket of a process that is frozen."""
    with suppress(OSError):
        while True:
            channel.send(None, answers.get())
