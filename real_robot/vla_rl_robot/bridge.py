"""The bridge: a process that runs the driver and the safety layer, and never waits for the policy's process."""

from __future__ import annotations

import copy
import math
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, RunError, require
from vla_rl.process import Channel
from vla_rl_robot.driver import WORDS, Driver, Frame, Stiffness, Twist
from vla_rl_robot.gripper import Gripper
from vla_rl_robot.safety import ArmState, Fault, LimitCounts, Mode, Reason, Supervisor
from vla_rl_robot.safety.hold import BRAKING_S
from vla_rl_robot.safety.monitors import describe_setup
from vla_rl_robot.settings import FrankaSettings

_LAST_TICKS = 10  # for which the hold is repeated before the process ends, since a message may be lost
_RELAXING_S = 0.6  # of rest before the stiffness changes: SERL and franka_ros filter a target over 0.2 s


@dataclass(frozen=True, eq=False)
class BridgeStatus:
    """The bridge's report to the policy's process. Times are in seconds on `time.monotonic`."""

    time: float
    mode: Mode
    epoch: int  # counts changes of mode. An action is obeyed only in the epoch of its observation.
    fault: Fault | None
    command: np.ndarray | None  # [7]: the latest command, also in a dry run
    state: ArmState | None  # with the tare taken off its force and torque
    width: float | None
    frames: dict[str, Frame]  # if asked for, those that no earlier report had
    twist: Twist | None
    words: tuple[str, ...]  # the operator's, since the last report
    velocity: np.ndarray | None = None  # [6]: the tool's, linear and angular, on the base's axes
    gripping: bool = False  # the hand has not finished what it was asked for
    holds_object: bool = False  # the fingers have closed on something
    settling: bool = False  # the arm is braking to rest, or its stiffness has yet to change
    tare: np.ndarray = field(default_factory=lambda: np.zeros(6))  # a force and a torque
    limits: LimitCounts = field(default_factory=LimitCounts)  # since the bridge began


class Bridge:
    """Passes actions through the safety supervisor to the driver, one `tick` at a time.

    After arming and between episodes the arm *rests*: it stays where it is, and no action is awaited. A call whose
    `epoch` is not the present one is ignored, since it was decided before a hold.

    Args:
        connect: makes the driver, given the function to call with each word of the operator.
    """

    def __init__(self, config: FrankaSettings, connect: Callable[[Callable[[str], None]], Driver]) -> None:
        self._config, safety = config, config.safety
        self._delays = {role: camera.delay_s for role, camera in config.sources().items()}
        for role, delay in self._delays.items():
            expected = f"above robot.cameras.{role}.delay_s, {delay:g} s, by at least the time between two frames"
            require(safety.frame_timeout > delay, "robot.safety.frame_timeout", safety.frame_timeout, expected)
        if not config.virtual:
            safety.require_box()
        space, cameras = config.action.commanded, list(self._delays)
        self._supervisor = Supervisor(safety, space, cameras, config.period_s, real=not config.virtual)
        self._words: deque[str] = deque(maxlen=256)
        self.driver = connect(self.say)
        self._gripper = Gripper(config.gripper, self.driver)
        self._decision = self._supervisor.tick(0.0, None)
        self._epoch = 0
        self._reported: dict[str, Frame] = {}
        self._action: Any = None  # for the next tick
        self._described = config.virtual
        self._moved = -math.inf  # when the arm last followed an action
        self._stiffness = self._applied = Stiffness()  # the wanted one, and the last one sent to the controller
        self._stiffness_due = False

    def say(self, word: str) -> None:
        """Take one of the operator's `WORDS`, from any thread. Any other text is ignored."""
        if word in ("arm", "stop", "recover"):
            getattr(self._supervisor, word)()
        elif word in WORDS:
            self._words.append(word)

    def stop(self, by: str) -> None:
        self._supervisor.stop(by)

    def act(self, epoch: int, target: Any, close: bool | None = None) -> None:
        """Give the next tick a `target` `[7]`, and close or open the gripper unless `close` is None."""
        if epoch == self._epoch:
            self._action = target
            self.grip(epoch, close)

    def keep_alive(self, epoch: int) -> None:
        """Keep the last target in force without the policy counting as silent. A joint velocity still expires."""
        if epoch == self._epoch:
            self._supervisor.keep_alive()

    def set_phase(self, phase: str) -> None:
        """Use the stiffness of the "task" or of the "reset". A change rests the arm, and actions wait for it.

        A stiffer spring on a command that leads the tool would throw it forwards.
        """
        stiffness = getattr(self._config.compliance, phase)
        if stiffness != self._stiffness:
            self._stiffness, self._stiffness_due, self._action = stiffness, True, None
            self._supervisor.rest()

    def grip(self, epoch: int, close: bool | None) -> None:
        if epoch == self._epoch and close is not None and self._decision.live:
            self._gripper.want(close)

    def rest(self) -> None:
        """Drop the last action and stay at the measured pose. The fingers stay as they are."""
        self._action = None
        self._gripper.want(None)
        self._supervisor.rest()

    def report(self, now: float, with_frames: bool) -> BridgeStatus:
        driver, decision, supervisor = self.driver, self._decision, self._supervisor
        words = tuple(self._words.popleft() for _ in range(len(self._words)))
        latest = dict(driver.frames) if with_frames else {}
        frames = {role: frame for role, frame in latest.items() if frame is not self._reported.get(role)}
        self._reported.update(frames)
        return BridgeStatus(
            time=now,
            mode=decision.mode,
            epoch=self._epoch,
            fault=decision.fault,
            command=decision.preview,
            state=supervisor.estimator.for_policy(driver.state),
            width=driver.width,
            frames={role: self._as_captured(role, frame) for role, frame in frames.items()},
            twist=driver.twist,
            words=words,
            velocity=supervisor.tool_velocity(),
            gripping=decision.live and self._gripper.busy,
            holds_object=self._gripper.holds_object,
            settling=supervisor.settling or (decision.live and self._stiffness_due),
            tare=supervisor.estimator.tare,
            limits=supervisor.counts,
        )

    def tick(self, now: float) -> None:
        """Read the driver, let the supervisor decide, and send its command."""
        driver, supervisor = self.driver, self._supervisor
        driver.refresh()
        action = None
        if not (self._stiffness_due and self._decision.live):
            action, self._action = self._action, None
        stamps = {role: frame.stamp - self._delays.get(role, 0.0) for role, frame in dict(driver.frames).items()}
        trouble, unavailable = self._gripper.tick(now), driver.unavailable
        if unavailable is not None:
            trouble = Fault(Reason.UNAVAILABLE, unavailable)
        decision = self._decision = supervisor.tick(now, driver.state, action, stamps, trouble, driver.following)
        if decision.clear_queue:
            self._epoch, self._action = self._epoch + 1, None
            self._gripper.want(None)
            self._stiffness_due |= self._stiffness != Stiffness()  # the controller may be restarted during a hold
        if decision.command is not None:
            driver.command(decision.command, holding=not decision.live)
        if decision.recover:
            driver.recover()
        if not supervisor.resting:
            self._moved = now
        if decision.live:
            self._gripper.send(now)
            if self._stiffness_due and now - self._moved >= _RELAXING_S:
                self._change_stiffness()
        if not self._described and supervisor.estimator.state is not None:
            self._described = True
            print(describe_setup(self._config.safety, supervisor.estimator.state), file=sys.stderr, flush=True)

    def _change_stiffness(self) -> None:
        old, new = (each.diagonal(np.full(6, np.nan))[2] for each in (self._applied, self._stiffness))
        if math.isfinite(old / new):  # the vertical stiffness is known before and after
            self._supervisor.rescale_sag(old / new)
        self._applied, self._stiffness_due = self._stiffness, False
        self.driver.set_stiffness(self._stiffness)

    def _as_captured(self, role: str, frame: Frame) -> Frame:
        """Return the frame with the camera's `delay_s` taken off its stamp."""
        if delay := self._delays.get(role):
            frame = copy.copy(frame)  # `replace` would read the data, which a virtual camera draws only on demand
            object.__setattr__(frame, "stamp", frame.stamp - delay)
        return frame


def serve(descriptor: int, virtual_arm: int = -1) -> None:
    """Run the bridge's process. However it ends, short of a kill, its last commands hold the arm.

    Args:
        descriptor: of the channel to the policy's process.
        virtual_arm: of the channel to the virtual Franka, or -1 to use `config.connect`.
    """
    channel = Channel(descriptor)
    (config,) = channel.receive()
    try:
        if virtual_arm < 0:
            bridge = Bridge(config, config.connect)
        else:
            from vla_rl_robot.virtual_franka.relay import ChannelDriver

            bridge = Bridge(config, lambda say: ChannelDriver(say, Channel(virtual_arm), config))
    except (InputError, RunError) as error:
        channel.send((error, None))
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
    threading.Thread(target=_send_reports, args=(channel, answers), daemon=True).start()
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


def _send_reports(channel: Channel, answers: queue.SimpleQueue[BridgeStatus | None]) -> None:
    """Send from a thread, since frames would fill the socket and block if the policy's process froze."""
    with suppress(OSError):
        while True:
            channel.send((None, answers.get()))
