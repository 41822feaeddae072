"""Sending a target to the bridge, and waiting until the arm is there."""

import math
from collections.abc import Callable
from enum import Enum

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.execution.contact import Contact
from vla_rl_robot.execution.coordinates import coordinates_of
from vla_rl_robot.execution.glide import Glide
from vla_rl_robot.safety import Space
from vla_rl_robot.settings import FrankaSettings

_POLL_S, _INSTANT_S = 0.02, 1e-6
_STILL_M = 0.001  # an arm that moves less within `pace.stall_s` has stalled
_MOST_DEFLECTION = 0.5  # of the lead
_ARRIVED_M, _NEAR_M = 0.003, 0.02  # a waypoint is reached; and it will do, if friction allows no better
_STALLS = 3  # on the way to one waypoint, each of which corrects the deflection
_GAIN = 3.0  # per second, with joint velocities


class Progress(Enum):
    ARRIVED = "arrived"
    STALLED = "stalled"  # by friction, a load or a limit
    BLOCKED = "blocked"  # by something that it touches
    TIMED_OUT = "timed_out"
    INTERRUPTED = "interrupted"  # by a hold, or by the caller


class Tracker:
    """An impedance controller is a spring, which a load or friction keeps from its command.

    Whenever the arm has stalled in free space, that *deflection* is measured, and added to the later targets. So it is
    the measured pose that reaches a target, and an unknown payload does not lower the tool. If the tool does not follow
    such a correction, it is against something too light to feel, and the correction is taken back.
    """

    def __init__(self, config: FrankaSettings, client: BridgeClient) -> None:
        self._config, self._client = config, client
        self.space = coordinates_of(config.action.commanded, config.safety)
        self._velocities = config.action.commanded is Space.JOINT_VELOCITY
        self._target = np.empty(0)
        self._deflection = np.empty(0)
        self._glide: Glide | None = None
        self._close = self._braking = False  # while gliding
        self.contact, self._strikes = Contact(config.safety), 0
        self._correction: np.ndarray | None = None  # the last change of the deflection, until the tool has followed it
        self._stuck = False  # it did not, and has not arrived since

    def start(self, status: BridgeStatus) -> np.ndarray:
        """Begin with an arm at rest. Returns the target that keeps it there."""
        self._deflection, self._correction, self._stuck = self._measured_deflection(status), None, False
        return self.commanded(status)

    def commanded(self, status: BridgeStatus) -> np.ndarray:
        """Where the bridge's present command will bring the arm."""
        assert status.command is not None
        return self.space.moved(status.command, -self._deflection)

    def send(self, target: np.ndarray, close: bool | None = None) -> None:
        """A pose or joint angles or, for such actions, joint velocities."""
        self._target, self._glide = target, None
        self._command(target, close)

    def glide(self, target: np.ndarray, asked_speed: float, close: bool, seen: BridgeStatus) -> float:
        """Lead the tool to a pose, during `wait`. Returns the seconds that its setpoint needs."""
        now = self._client.now()
        if self._glide is None:
            self._glide = Glide(self._config.safety, self.contact, self.commanded(seen), now)
        self._target = target
        self._glide.aim(target, asked_speed, now - _POLL_S)
        self._close = close
        self.keep_going(seen)
        return self._glide.seconds_left

    def wait(
        self, tolerance: float, since: float, until: tuple[float, float], interrupted: Callable[[], bool]
    ) -> Progress:
        """Until the hand is through, and the tool within `tolerance` metres of the target sent at `since`.

        `until` holds the earliest and the latest time at which to return.
        """
        client, space, epoch = self._client, self.space, self._client.epoch
        (earliest, latest), stall_s, moved_at, was = until, self._config.pace.stall_s, since, None
        while True:
            client.sleep(min(_POLL_S, left) if (left := earliest - client.now()) > _INSTANT_S else _POLL_S)
            status = client.status()
            due = status.time >= earliest - _INSTANT_S
            if status.epoch != epoch or (due and interrupted()):
                return Progress.INTERRUPTED
            assert status.state is not None
            measured = space.measured(status.state)
            if was is None or space.distance(was, measured) > _STILL_M:
                moved_at, was = since if was is None else status.time, measured
            still = status.time - moved_at >= stall_s
            if due and not status.gripping and (progress := self._judge(status, tolerance, still)):
                return progress
            if due and status.time >= latest:
                return Progress.TIMED_OUT
            self.keep_going(status)

    def keep_going(self, status: BridgeStatus) -> None:
        """While the last action lasts."""
        client, glide = self._client, self._glide
        self.contact.update(status)
        struck, self._strikes = self.contact.strikes > self._strikes, self.contact.strikes
        if glide is None:
            client.bridge.tell("keep_alive", client.epoch)
        elif struck:  # the command's lead, which was only lag, would now turn into force
            client.bridge.tell("rest")
            client.bridge.tell("grip", client.epoch, self._close)
            self._braking = True
        elif self._braking:
            glide.restart(self.commanded(status), client.now())
            self._braking = status.settling
        else:
            self._command(glide.advance(client.now()), self._close)

    def move(self, goal: np.ndarray, tolerance: float = _ARRIVED_M) -> bool:
        """Drive to a pose or to joint angles, and rest. False if the arm is held on the way, as it is when blocked."""
        client = self._client
        if not client.wait_for_rest():
            return False
        self.start(client.status())
        for _ in range(_STALLS):
            progress = self._approach(goal, tolerance)
            if progress is not Progress.STALLED:
                break
        status = client.status()
        if status.epoch != client.epoch:
            return False
        assert status.state is not None
        if progress is Progress.BLOCKED or self.space.distance(self.space.measured(status.state), goal) > _NEAR_M:
            client.bridge.tell("stop", "a reset that is blocked, or a load that the arm does not know of")
            return client.wait_until(lambda _: False)
        client.bridge.tell("rest")
        return True

    def _command(self, point: np.ndarray, close: bool | None = None) -> None:
        command = point if self._velocities else self.space.moved(point, self._deflection)
        self._client.bridge.tell("act", self._client.epoch, command, close)

    def _approach(self, goal: np.ndarray, tolerance: float) -> Progress:
        client = self._client

        def steer() -> bool:
            """Joint velocities lead the command there."""
            if self._velocities and (command := client.status().command) is not None:
                client.bridge.tell("act", client.epoch, _GAIN * (goal + self._deflection - command))
            return False

        self._target = goal
        if not self._velocities:
            self.send(goal)
        # From rest, a soft arm needs its delay and then some lead to overcome friction. That is no stall.
        return self.wait(tolerance, client.now() + self._config.pace.stall_s, (0.0, math.inf), steer)

    def _judge(self, status: BridgeStatus, tolerance: float, still: bool) -> Progress | None:
        assert status.state is not None
        error = self.space.distance(self.space.measured(status.state), self._target)
        if self._correction is not None and error < self.space.metres(self._correction) / 2:
            self._correction = None
        if error <= tolerance:
            self._stuck = False
            return Progress.ARRIVED
        return self._correct(status) if still else None

    def _correct(self, status: BridgeStatus) -> Progress:
        """For an arm that stands short of its target."""
        assert status.state is not None and status.command is not None
        space, touching = self.space, self.contact.outward is not None
        missing = space.metres(space.between(space.measured(status.state), status.command) - self._deflection)
        if self._correction is not None and (touching or missing > space.metres(self._correction) / 2):
            self._deflection, self._correction, self._stuck = self._deflection - self._correction, None, True
        if touching:
            return Progress.BLOCKED
        if not self._stuck:
            deflection = self._measured_deflection(status)
            self._deflection, self._correction = deflection, deflection - self._deflection
        return Progress.STALLED

    def _measured_deflection(self, status: BridgeStatus) -> np.ndarray:
        assert status.state is not None and status.command is not None
        deflection = self.space.between(self.space.measured(status.state), status.command)
        return self.space.limited(deflection, leads=_MOST_DEFLECTION)
