"""Turning targets into commands that keep to the workspace, the lead, and the speed, acceleration and jerk limits.

A limiter moves a *guide* towards the target within the workspace, lead and speed limits. The command is the guide,
smoothed.
"""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.config import Rates, SafetyConfig
from vla_rl_robot.safety.geometry import ToolKinematics, length, separation, turn_between, turned, within
from vla_rl_robot.safety.messages import ArmState, Fault, Reason

BLOCKED = 0.05  # a guide that makes less than this share of its step stands still
REACH = 0.8  # the share of a lead that a guide may use; the rest is room for the measurement's noise

_NO_TURN = np.zeros(3)

# The tool's limits are not convex in the joints, so smoothing can cut their corners. The guide leaves room for
# that, and a command that would still break one causes a hold.
INSET = np.array([0.005] * 6 + [0.02])  # metres from each face of the box, and radians from the rotation bound
PACE = 0.85  # of the tool's speed limits
ROUNDING = 1e-9
_TOOL_LIMITS = ("box",) * 6 + ("rotation", "lead", "lead", "speed", "speed")  # the rows of `_tool_share`


class Smoother:
    """Bounds acceleration and jerk, given a guide that moves no faster than V = `rates.speed` in any one norm.

    The output is the guide's path averaged over T1 = 2V / A seconds and again over T2 = 2A / J. An average over T
    turns a signal bounded by B into one whose derivative is bounded by 2B / T, which gives the acceleration A and
    the jerk J. Being an average, the output also stays in any convex set that the guide stays in, so it brakes in
    time for every wall. It never overshoots, and it rests on the guide T1 + T2 after the guide stops.

    The averages are integrated exactly, in continuous time. Ticks only sample that curve, so their spacing
    cannot break a limit.
    """

    def __init__(self, start: np.ndarray, rates: Rates) -> None:
        self.guide, self.speed = start, rates.speed
        self._first, self._second = 2 * rates.speed / rates.acceleration, 2 * rates.acceleration / rates.jerk
        # The guide's recent path: a velocity for each tick, and how long each tick's ends stay in the window.
        self._velocities = np.empty((0, len(start)))
        self._remaining = np.array([self._first + self._second])
        self._delays = np.array([[0.0], [self._first], [self._second]])
        self._weights = np.array([1.0, -1.0, -1.0]) / (6 * self._first * self._second)
        self._moving_s = 0.0  # until the output rests on the guide

    def advance(self, guide: np.ndarray, dt: float) -> np.ndarray:
        """Move the guide in a straight line during `dt` seconds, and return the output at the end."""
        window = self._first + self._second
        if dt > 0:
            self._moving_s = self._moving_s - dt if guide.tolist() == self.guide.tolist() else window
        if self._moving_s <= 0:
            self._remaining, self._velocities = self._remaining[-1:], self._velocities[:0]
            return self.guide
        if dt > 0:
            remaining = np.concatenate((self._remaining - dt, (window,)))
            expired = remaining[1:].searchsorted(0.0, "right")
            self._remaining = remaining[expired:]
            self._velocities = np.concatenate((self._velocities, ((guide - self.guide) / dt)[None]))[expired:]
            self.guide = guide
        # The output has yet to make a share of each past move. This cubic is that share's integral over time.
        left = np.maximum(self._remaining - self._delays, 0.0)
        owed = self._weights.dot(left * left * left)
        return self.guide - (owed[1:] - owed[:-1]).dot(self._velocities)


class PoseLimiter:
    """Limits Cartesian pose targets `[7]`, starting at rest on the pose `start`.

    An orientation is handled as its rotation vector from the reference. The bound is then a ball, and neither
    the sign of a quaternion nor an Euler angle's wrap at ±π exists.
    """

    def __init__(self, config: SafetyConfig, start: np.ndarray) -> None:
        self._config = config
        self._low, self._high = (np.array(corner, float) for corner in config.box)
        self._reference = np.array(config.reference) / math.hypot(*config.reference)
        self._position = Smoother(start[:3], config.rates("translation"))
        turn = turn_between(self._reference, start[3:])
        self._turn = Smoother(turn, rotation_vector_rates(config.rates("rotation")))
        self.command = start
        self.strain = 0.0  # the largest share of a lead that is in use
        self._measured: ArmState | None = None
        self._step = self._position.guide, turn, 0.0  # the guides before the latest tick, and the time they had
        self.aim(start)

    def aim(self, target: np.ndarray) -> None:
        self._target, self._target_turn = target, turn_between(self._reference, target[3:])

    def destination(self) -> np.ndarray:
        """Return where the command would come to rest if it began to brake now."""
        return np.concatenate((self._position.guide, turned(self._reference, self._turn.guide)))

    def advance(self, dt: float, state: ArmState, waiting: bool = False) -> None:
        """Update `command` for `dt` seconds, or raise a Fault. While `waiting`, the command brakes."""
        moving_s = 0.0 if waiting else dt
        if state is not self._measured:
            self._measured, self._measured_turn = state, turn_between(self._reference, state.pose[3:])
        if moving_s > 0:
            self._step = self._position.guide, self._turn.guide, moving_s
        position = self._position.advance(self._next_position(moving_s, state.pose[:3]), dt)
        quaternion = turned(self._reference, self._turn.advance(self._next_turn(moving_s), dt))
        command = np.concatenate((position, quaternion if quaternion.dot(self._target[3:]) >= 0 else -quaternion))
        distance, angle = separation(command, state.pose).tolist()
        self.strain = max(distance / self._config.translation_lead, angle / self._config.rotation_lead)
        if self.strain > 1:
            raise Fault(
                Reason.LEAD,
                f"The tool is {distance:.3f} m and {angle:.3f} rad from its command, which is beyond "
                "robot.safety.translation_lead or rotation_lead. Check whether something has pushed it.",
            )
        self.command = command

    def binding(self) -> tuple[str | None, bool]:
        """Return the limit, if any, that keeps the guide from the target, and whether the guide stands still."""
        position, turn, (earlier_position, earlier_turn, dt) = self._position, self._turn, self._step
        used = max(
            length(position.guide - earlier_position) / position.speed, length(turn.guide - earlier_turn) / turn.speed
        )
        blocked = used < BLOCKED * dt
        if length(self._in_box(self._target[:3]) - self._target[:3]) > 1e-6:
            return "box", blocked
        if length(self._target_turn) > max(self._config.max_rotation, length(turn.guide)) + 1e-6:
            return "rotation", blocked
        if max(length(self._target[:3] - position.guide), length(self._target_turn - turn.guide)) < 1e-6:
            return None, False
        return "speed" if used > 0.999 * dt else "lead", blocked

    def _in_box(self, point: np.ndarray) -> np.ndarray:
        """Clip `point` to the box, which is widened to include a guide that is outside it."""
        rows = zip(point.tolist(), self._position.guide.tolist(), self._low.tolist(), self._high.tolist())
        return np.array([min(max(value, min(low, guide)), max(high, guide)) for value, guide, low, high in rows])

    def _next_position(self, dt: float, measured: np.ndarray) -> np.ndarray:
        inside = self._in_box(self._target[:3])
        goal = within(inside, measured, REACH * self._config.translation_lead)
        if goal is not inside:  # the measurement may be outside the box, and may have drawn the goal out with it
            goal = self._in_box(goal)
        return within(goal, self._position.guide, self._position.speed * dt)

    def _next_turn(self, dt: float) -> np.ndarray:
        guide, measured = self._turn.guide, self._measured_turn
        bound = max(self._config.max_rotation, length(guide))
        if (angle := length(measured)) > math.pi / 2 and length(measured - guide) > math.pi:
            measured = measured * (1 - 2 * math.pi / angle)  # the same orientation, from the guide's side of π
        goal = within(within(self._target_turn, _NO_TURN, bound), measured, REACH * self._config.rotation_lead)
        return within(within(goal, _NO_TURN, bound), guide, self._turn.speed * dt)


class JointLimiter:
    """Limits joint positions `[7]`, or with `velocities` joint velocities, starting at rest on `start`.

    A joint at the end of its range stops alone. When the tool meets the box or the rotation bound, all joints
    stop together until the target leads away: the tool does not slide along a wall.
    """

    def __init__(self, config: SafetyConfig, start: np.ndarray, state: ArmState, velocities: bool) -> None:
        self._config, self._velocities = config, velocities
        self._range = config.joint_range()
        self._low, self._high = (np.array(corner, float) for corner in config.box)
        self._reference = np.array(config.reference) / math.hypot(*config.reference)
        self._tool_speeds = np.array((config.translation_speed, config.rotation_speed))
        self._tool_leads = np.array((config.translation_lead, config.rotation_lead))
        self._joints = Smoother(start, config.rates("joint"))
        self._tool = ToolKinematics(state)
        self._guide_pose = self._command_pose = self._tool.pose(start)
        self._least_room = np.minimum(self._room(self._command_pose), 0.0)
        self.command = start
        self.strain = 0.0  # the largest share of a lead that is in use
        self._target = np.zeros(7) if velocities else start
        self._binding: tuple[str | None, bool] = None, False

    def aim(self, target: np.ndarray) -> None:
        self._target = target

    def destination(self) -> np.ndarray:
        """Return where the command would come to rest if it began to brake now."""
        return self._joints.guide

    def binding(self) -> tuple[str | None, bool]:
        """Return the limit, if any, that keeps the guide from the target, and whether the guide stands still."""
        return self._binding

    def advance(self, dt: float, state: ArmState, waiting: bool = False) -> None:
        """Update `command` for `dt` seconds, or raise a Fault. While `waiting`, the command brakes."""
        moving_s = 0.0 if waiting else dt
        measured_pose = self._tool.pose(state.joints)
        move, wanted, limit = self._joint_move(moving_s, state.joints)
        share, tool_limit = self._tool_share(move, moving_s, measured_pose)
        guide = self._joints.guide + move * share
        if moving_s > 0:
            # A tool at its speed limit may slow the joints a great deal, but it does not stand still.
            blocked = tool_limit != "speed" and share * np.abs(move).max() < BLOCKED * wanted
            self._binding = tool_limit or limit, bool(blocked)
        self._guide_pose = self._tool.pose(guide)
        command = self._joints.advance(guide, dt)
        pose = self._tool.pose(command)
        lead = np.abs(command - state.joints).max()
        self.strain = max(lead / self._config.joint_lead, *(separation(pose, measured_pose) / self._tool_leads))
        if self.strain > 1:
            raise Fault(
                Reason.LEAD,
                f"The joints are up to {lead:.3f} rad from their command, which is beyond robot.safety.joint_lead, "
                "translation_lead or rotation_lead. Check whether something has pushed the arm.",
            )
        too_fast = (separation(pose, self._command_pose) > self._tool_speeds * dt + ROUNDING).any()
        if too_fast or (self._room(pose) < self._least_room - ROUNDING).any():
            raise Fault(
                Reason.TOOL_LIMIT,
                f"The joint command would {'move the tool too fast' if too_fast else 'leave the workspace'}. "
                "If this recurs, lower robot.safety.joint_speed.",
            )
        self.command, self._command_pose = command, pose

    def _joint_move(self, dt: float, measured: np.ndarray) -> tuple[np.ndarray, float, str | None]:
        """Return the guide's move within the joints' limits, its size under the speed limit alone, and what binds."""
        guide, speed = self._joints.guide, self._joints.speed
        low, high = np.minimum(self._range[0], guide), np.maximum(self._range[1], guide)
        asked = guide + _shortened(self._target, speed) * dt if self._velocities else self._target
        in_range = np.minimum(np.maximum(asked, low), high)
        goal = measured + _shortened(in_range - measured, REACH * self._config.joint_lead)
        move = _shortened(np.minimum(np.maximum(goal, low), high) - guide, speed * dt)
        limit = None
        if (in_range != asked).any():
            limit = "joint_range"
        elif np.abs(asked - guide - move).max() > ROUNDING:
            limit = "speed" if np.abs(move).max() > 0.999 * speed * dt else "lead"
        elif self._velocities and np.abs(self._target).max() > speed:
            limit = "speed"
        return move, min(np.abs(asked - guide).max(), speed * dt), limit

    def _tool_share(self, move: np.ndarray, dt: float, measured_pose: np.ndarray) -> tuple[float, str | None]:
        """Return the share of `move` that the tool's limits allow on a straight path, and the limit that binds."""
        start, end = self._guide_pose, self._tool.pose(self._joints.guide + move)
        before, after = (
            np.concatenate((self._room(pose) - INSET, REACH * self._tool_leads - separation(pose, measured_pose)))
            for pose in (start, end)
        )
        available = np.concatenate((np.maximum(before, 0.0), PACE * self._tool_speeds * dt))
        needed = np.concatenate((before - after, separation(start, end)))
        short = needed > available + 1e-14  # a turn about the tool's own origin moves it by rounding alone
        if not short.any():
            return 1.0, None
        shares = available[short] / needed[short]
        return float(shares.min()), _TOOL_LIMITS[np.flatnonzero(short)[shares.argmin()]]

    def _room(self, pose: np.ndarray) -> np.ndarray:
        """Return how far `[7]` the tool is inside each face of the box, and inside the rotation bound."""
        rotation = self._config.max_rotation - length(turn_between(self._reference, pose[3:]))
        return np.concatenate((pose[:3] - self._low, self._high - pose[:3], [rotation]))


def rotation_vector_rates(limits: Rates) -> Rates:
    """Return the rates (v, a, j) of a rotation vector r that keep the angular velocity w within `limits`.

    w = L r', where L is the mean of exp(s r) for s in [0, 1]. So |L| <= 1, |L'| <= v / 2 and |L''| <= a / 2 + v² / 3,
    and therefore |w| <= v, |w'| <= a + v² / 2 and |w''| <= j + 3 a v / 2 + v³ / 3.
    """
    speed = min(limits.speed, math.sqrt(limits.acceleration), limits.jerk ** (1 / 3))
    acceleration = min(limits.acceleration - speed**2 / 2, limits.jerk / (4.5 * speed))
    return Rates(speed, acceleration, limits.jerk - 1.5 * acceleration * speed - speed**3 / 3)


def _shortened(move: np.ndarray, most: float) -> np.ndarray:
    """Scale `move` down until no joint moves by more than `most`."""
    largest = np.abs(move).max()
    return move if largest <= most else move / largest * most
