"""Leading the arm to a target: sending setpoints to the bridge, and waiting until the tool is there."""

import math
from collections.abc import Callable
from enum import Enum

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.execution.targets import ContactEstimator, PoseSpace, command_space
from vla_rl_robot.safety import SafetyConfig, Space
from vla_rl_robot.safety.geometry import length
from vla_rl_robot.settings import FrankaSettings

_POLL_S, _INSTANT_S = 0.02, 1e-6
_STILL_M = 0.001  # an arm that moves less within `pace.stall_s` has stalled
_MAX_DEFLECTION = 0.5  # of the lead
_ARRIVED_M, _NEAR_M = 0.003, 0.02  # a waypoint is reached; it is near enough if friction allows no better
_STALLS = 3  # on the way to one waypoint, each of which corrects the deflection
_GAIN = 3.0  # per second, with joint velocities

_SLOWEST, _CREEP = 0.25, 0.1  # shares of the speed limit: in free space, and in contact
_AWAY = 0.5  # the cosine with the force from which a step leaves the surface
_RELIEF_S = 0.1  # the time constant with which too much force is taken off


class WaitResult(Enum):
    ARRIVED = "arrived"
    STALLED = "stalled"  # by friction, a load or a limit
    BLOCKED = "blocked"  # by something that it touches
    TIMED_OUT = "timed_out"
    INTERRUPTED = "interrupted"  # by a hold, or by the caller


class Tracker:
    """Drives the measured pose to a target, although a load or friction keeps a spring from its command.

    Whenever the arm has stalled in free space, that *deflection* is measured and added to later targets, so an unknown
    payload does not lower the tool. If the tool does not follow such a correction, it is against something too light to
    feel, and the correction is taken back.
    """

    def __init__(self, config: FrankaSettings, client: BridgeClient) -> None:
        self._config, self._client = config, client
        self.space = command_space(config.action.commanded, config.safety)
        self._velocities = config.action.commanded is Space.JOINT_VELOCITY
        self._target = np.empty(0)
        self._deflection = np.empty(0)
        self._path: SetpointPath | None = None
        self._close = self._braking = False  # while gliding
        self.contact, self._impacts = ContactEstimator(config.safety), 0
        self._correction: np.ndarray | None = None  # the last change of the deflection, until the tool has followed it
        self._stuck = False  # the tool did not follow it, and has not arrived since

    def start(self, status: BridgeStatus) -> np.ndarray:
        """Begin with an arm at rest. Return the target `[7]` that keeps it there."""
        self._deflection, self._correction, self._stuck = self._measured_deflection(status), None, False
        return self.commanded(status)

    def commanded(self, status: BridgeStatus) -> np.ndarray:
        """Return the point `[7]` to which the bridge's present command will bring the arm."""
        assert status.command is not None
        return self.space.moved(status.command, -self._deflection)

    def send(self, target: np.ndarray, close: bool | None = None) -> None:
        """Send a pose, joint angles or joint velocities `[7]` at once, and the gripper's command."""
        self._target, self._path = target, None
        self._command(target, close)

    def glide(self, target: np.ndarray, asked_speed: float, close: bool, seen: BridgeStatus) -> float:
        """Start leading the tool to the pose `target`, which `wait` continues. Return the seconds that this needs."""
        now = self._client.now()
        if self._path is None:
            self._path = SetpointPath(self._config.safety, self.contact, self.commanded(seen), now)
        self._target = target
        self._path.aim(target, asked_speed, now - _POLL_S)
        self._close = close
        self.keep_going(seen)
        return self._path.seconds_left

    def wait(
        self, tolerance: float, since: float, until: tuple[float, float], interrupted: Callable[[], bool]
    ) -> WaitResult:
        """Wait until the hand has stopped, and the tool is within `tolerance` metres of the target sent at `since`.

        `until` holds the earliest and the latest time at which to return.
        """
        client, space, epoch = self._client, self.space, self._client.epoch
        earliest, latest = until
        stall_s = self._config.pace.stall_s
        moved_at, was = since, None  # when and where the arm was last seen to move
        while True:
            left = earliest - client.now()
            client.sleep(min(_POLL_S, left) if left > _INSTANT_S else _POLL_S)
            status = client.status()
            due = status.time >= earliest - _INSTANT_S
            if status.epoch != epoch or (due and interrupted()):
                return WaitResult.INTERRUPTED
            assert status.state is not None
            measured = space.measured(status.state)
            if was is None or space.distance(was, measured) > _STILL_M:
                moved_at, was = since if was is None else status.time, measured
            still = status.time - moved_at >= stall_s
            if due and not status.gripping and (progress := self._judge(status, tolerance, still)):
                return progress
            if due and status.time >= latest:
                return WaitResult.TIMED_OUT
            self.keep_going(status)

    def keep_going(self, status: BridgeStatus) -> None:
        """Advance the setpoint, or tell the bridge that the policy is alive. Call this while an action lasts."""
        client, path = self._client, self._path
        self.contact.update(status)
        struck, self._impacts = self.contact.impacts > self._impacts, self.contact.impacts
        if path is None:
            client.bridge.tell("keep_alive", client.epoch)
        elif struck:  # the command's lead, which was only lag, would now turn into force
            client.bridge.tell("rest")
            client.bridge.tell("grip", client.epoch, self._close)
            self._braking = True
        elif self._braking:
            path.restart(self.commanded(status), client.now())
            self._braking = status.settling
        else:
            self._command(path.advance(client.now()), self._close)

    def move(self, goal: np.ndarray, tolerance: float = _ARRIVED_M) -> bool:
        """Drive to a pose or joint angles, and rest. Return False if the arm is held, as it is when blocked."""
        client = self._client
        if not client.wait_for_rest():
            return False
        self.start(client.status())
        for _ in range(_STALLS):
            progress = self._approach(goal, tolerance)
            if progress is not WaitResult.STALLED:
                break
        status = client.status()
        if status.epoch != client.epoch:
            return False
        assert status.state is not None
        if progress is WaitResult.BLOCKED or self.space.distance(self.space.measured(status.state), goal) > _NEAR_M:
            client.bridge.tell("stop", "a reset that is blocked, or a load that the arm does not know of")
            return client.wait_until(lambda _: False)
        client.bridge.tell("rest")
        return True

    def _command(self, point: np.ndarray, close: bool | None = None) -> None:
        command = point if self._velocities else self.space.moved(point, self._deflection)
        self._client.bridge.tell("act", self._client.epoch, command, close)

    def _approach(self, goal: np.ndarray, tolerance: float) -> WaitResult:
        client = self._client

        def steer() -> bool:
            """Lead the command to the goal, if the arm takes joint velocities."""
            if self._velocities and (command := client.status().command) is not None:
                client.bridge.tell("act", client.epoch, _GAIN * (goal + self._deflection - command))
            return False

        self._target = goal
        if not self._velocities:
            self.send(goal)
        # From rest, a soft arm needs its delay and then some lead to overcome friction. That is no stall.
        return self.wait(tolerance, client.now() + self._config.pace.stall_s, (0.0, math.inf), steer)

    def _judge(self, status: BridgeStatus, tolerance: float, still: bool) -> WaitResult | None:
        assert status.state is not None
        error = self.space.distance(self.space.measured(status.state), self._target)
        if self._correction is not None and error < self.space.metres(self._correction) / 2:
            self._correction = None
        if error <= tolerance:
            self._stuck = False
            return WaitResult.ARRIVED
        return self._correct(status) if still else None

    def _correct(self, status: BridgeStatus) -> WaitResult:
        """Update the deflection of an arm that has stopped short of its target."""
        assert status.state is not None and status.command is not None
        space, touching = self.space, self.contact.outward is not None
        missing = space.metres(space.between(space.measured(status.state), status.command) - self._deflection)
        if self._correction is not None and (touching or missing > space.metres(self._correction) / 2):
            self._deflection, self._correction, self._stuck = self._deflection - self._correction, None, True
        if touching:
            return WaitResult.BLOCKED
        if not self._stuck:
            deflection = self._measured_deflection(status)
            self._deflection, self._correction = deflection, deflection - self._deflection
        return WaitResult.STALLED

    def _measured_deflection(self, status: BridgeStatus) -> np.ndarray:
        assert status.state is not None and status.command is not None
        deflection = self.space.between(self.space.measured(status.state), status.command)
        return self.space.limited(deflection, leads=_MAX_DEFLECTION)


class SetpointPath:
    """One episode's setpoint, which moves towards each target in a straight line.

    A policy that is faster than the speed limit is slowed by one factor throughout. Cut off at the limit, it would
    no longer slow down near objects, and would strike them at full speed.
    """

    def __init__(self, safety: SafetyConfig, contact: ContactEstimator, start: np.ndarray, now: float) -> None:
        self._limit, self._space, self._contact = safety.translation_speed, PoseSpace(safety), contact
        self._point = self._target = start
        self._fastest = self._speed = self._limit
        self._time = now

    @property
    def seconds_left(self) -> float:
        return length(self._target[:3] - self._point[:3]) / self._speed

    def aim(self, target: np.ndarray, asked_speed: float, since: float) -> None:
        """Head for `target` from the time `since` on. `asked_speed` is the policy's own, in m/s."""
        self._fastest = max(self._fastest, asked_speed)
        self._target, self._time = target, since
        self._speed = self._limit * max(asked_speed / self._fastest, _SLOWEST)

    def restart(self, point: np.ndarray, now: float) -> None:
        self._point, self._time = point, now

    def advance(self, now: float) -> np.ndarray:
        """Return the setpoint `[7]` at the time `now`."""
        seconds, self._time = now - self._time, now
        step = self._space.between(self._point, self._target)
        if seconds < self.seconds_left:
            step *= seconds / self.seconds_left
        if self._contact.outward is not None:
            step = self._creeping(step, self._contact.outward, seconds)
        self._point = self._space.moved(self._point, step)
        return self._point

    def _creeping(self, step: np.ndarray, outward: np.ndarray, seconds: float) -> np.ndarray:
        """Slow a step in contact: it creeps along the surface, and goes into it ever less as the force builds up."""
        creep, size, press = _CREEP * self._limit * seconds, length(step[:3]), self._contact.press
        if size > creep and step[:3] @ outward < _AWAY * size:
            step = step * creep / size
        allowed = creep * (1 - press)
        if press > 1:
            allowed = -self._contact.depth(self._point[:3]) * (1 - 1 / press) * min(seconds / _RELIEF_S, 1.0)
        step[:3] += max(-float(step[:3] @ outward) - allowed, 0.0) * outward
        return step
