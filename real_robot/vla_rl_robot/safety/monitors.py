"""Checking the arm's measurements: its state, its joints, stalls and forces. Each check raises a Fault."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from vla_rl_robot.safety.config import ARMS, SafetyConfig
from vla_rl_robot.safety.geometry import Coordinates, ToolKinematics, length, separation
from vla_rl_robot.safety.messages import ArmState, Fault, Reason, check_age, checked_state

_VELOCITY_S = 0.025  # the shortest difference that is taken: over less, the stamps' jitter would dominate
_TARE_ARM = 0.2  # metres: `max_tare` at this distance is the largest torque that is tared

JOINT_PLAY = 0.02  # radians by which a joint that is already near its stop may wander while the tool moves
TOOL_TOLERANCE = 0.01  # metres
_TAP_S, _TAP_FORCE, _TAP_STRAIN = 0.05, 1.25, 0.4  # a tap's most: seconds, and shares of the force limit and a lead
_STALL_STRAIN = 0.7  # of a lead. The command of a blocked arm waits at 0.8.
_STALL_FORCE = 0.7  # of the force limit: more than a policy's actions build up
_STALL_M, _STALL_RAD = 0.002, 0.02  # less than this is no progress


class StateEstimator:
    """Validates the arm's states, takes the tare off their force and torque, and estimates velocities."""

    def __init__(self, config: SafetyConfig) -> None:
        self._config = config
        self._expected = np.concatenate((config.tare or np.zeros(3), np.zeros(3)))
        self.tare = self._expected  # [6]: the force and torque that are taken off
        self._tared = False
        self._raw: ArmState | None = None
        self._recent: deque[ArmState] = deque(maxlen=64)  # untared, with distinct stamps
        self.state: ArmState | None = None  # the latest that was usable, tared
        self.arrived = -math.inf  # when its stamp was first seen

    def read(self, raw: ArmState | None, now: float) -> ArmState:
        """Return `raw` checked and tared. Raise a Fault if it is not usable."""
        if raw is None:
            raise Fault(Reason.STALE_STATE, "The arm has reported no state. Check that its driver is running.")
        check_age(Reason.STALE_STATE, "The arm's state", raw.stamp, now, self._config.state_timeout, "state_timeout")
        if raw is not self._raw:
            checked = checked_state(raw)
            gap = checked.stamp - self._recent[-1].stamp if self._recent else math.inf
            if gap == 0:
                self._recent.pop()
            else:
                self.arrived = now
            if not 0 <= gap <= self._config.state_timeout:
                self._recent.clear()
            self._recent.append(checked)
            self._raw, self.state = raw, self._less_tare(checked)
        assert self.state is not None
        return self.state

    def for_policy(self, raw: ArmState | None) -> ArmState | None:
        """Return the driver's latest state, tared. It may be newer than the last tick's."""
        if raw is None or raw is self._raw:
            return raw and self.state
        try:
            return self._less_tare(checked_state(raw))
        except Fault:
            return raw

    def take_tare(self) -> None:
        """Count the present reading as no contact, unless it is too large for that.

        A later tare replaces an earlier one only if it is nearer to what is expected. So tares cannot add up, and a
        contact that is there at a later arming is not hidden.
        """
        latest = self._recent[-1]
        if latest.force is None:
            return
        tare, most = self.tare.copy(), self._config.max_tare
        for part, reading, bound in ((slice(3), latest.force, most), (slice(3, 6), latest.torque, most * _TARE_ARM)):
            if self._tared:
                bound = length(tare[part] - self._expected[part])
            if reading is None or length(reading - self._expected[part]) > bound:
                break
            tare[part] = reading
        if self._tared or length(latest.force - self._expected[:3]) <= most:
            self.tare, self._tared = tare, True
            self.state = self._less_tare(latest)

    def velocity(self, coordinates: Coordinates) -> np.ndarray:
        """Return the step per second between the latest state and one shortly before it."""
        for earlier in reversed(self._recent):
            latest = self._recent[-1]
            if (dt := latest.stamp - earlier.stamp) >= _VELOCITY_S:
                return coordinates.step(coordinates.measured(earlier), coordinates.measured(latest)) / dt
        return coordinates.zero

    def _less_tare(self, state: ArmState) -> ArmState:
        force = None if state.force is None else state.force - self.tare[:3]
        torque = None if state.torque is None else state.torque - self.tare[3:]
        return ArmState(state.stamp, state.pose, state.joints, force, state.reflex, torque)


class JointMonitor:
    """Keeps the joints in range under pose targets, for which the controller chooses them.

    A joint outside its range may only come back, so that the arm can be led out after such a hold.
    """

    def __init__(self, config: SafetyConfig, state: ArmState) -> None:
        self._range = config.joint_range()
        self._low, self._high = state.joints - JOINT_PLAY, state.joints + JOINT_PLAY

    def check(self, joints: np.ndarray) -> None:
        low, high = self._range
        self._low = np.minimum(low, np.maximum(self._low, joints - JOINT_PLAY))
        self._high = np.maximum(high, np.minimum(self._high, joints + JOINT_PLAY))
        for index in ((joints < self._low) | (joints > self._high)).nonzero()[0]:
            raise Fault(
                Reason.JOINT_LIMIT,
                f"Joint {index + 1} is at {joints[index]:.3f} rad, but it must stay between {low[index]:.3f} and "
                f"{high[index]:.3f}. Arm again and move the tool back.",
            )


class StallMonitor:
    """Detects pressing without motion. A soft controller never reaches the force limit: 200 N/m gives 8 N."""

    def __init__(self, config: SafetyConfig) -> None:
        self._config, self._since = config, math.nan
        self._pose: np.ndarray | None = None  # at which the tool has been pressing

    def check(self, now: float, state: ArmState, strain: float, contact: np.ndarray) -> None:
        """`strain` is the share of a lead that the command uses."""
        config = self._config
        forced = not config.waive_force_limit and length(contact) > _STALL_FORCE * config.max_force
        if config.dry_run or not (forced or strain > _STALL_STRAIN):
            self._pose = None
        elif self._pose is None or (separation(self._pose, state.pose) > (_STALL_M, _STALL_RAD)).any():
            self._pose, self._since = state.pose, now
        elif now - self._since > config.stall_timeout:
            raise Fault(
                Reason.STALL,
                f"The arm has pressed for {config.stall_timeout:g} s without moving, which is "
                "robot.safety.stall_timeout. Check what is in its way, and that its controller is running.",
            )


class WrenchMonitor:
    """Enforces the force and torque limits.

    Setting an object down makes the force peak for some 30 ms, which no hold could prevent. Such a tap may pass.
    """

    def __init__(self, config: SafetyConfig) -> None:
        self._config = config
        self._over: float | None = None  # since when the force has been over its limit

    @property
    def over(self) -> bool:
        return self._over is not None

    def check(self, now: float, state: ArmState, strain: float) -> None:
        """`strain` is the share of a lead that the command uses. A command that is far ahead will press on."""
        config = self._config
        if config.waive_force_limit:
            return
        if state.force is None:
            raise Fault(
                Reason.BAD_STATE,
                "The arm reports no force, or one that is not three finite numbers. To run without a force limit, set "
                "robot.safety.waive_force_limit=true.",
            )
        if state.torque is not None and (torque := length(state.torque)) > config.max_torque:
            limit = f"robot.safety.max_torque is {config.max_torque} Nm"
            raise Fault(Reason.FORCE, f"The torque is {torque:.3g} Nm, but {limit}.")
        if (force := length(state.force)) <= config.max_force:
            self._over = None
            return
        if self._over is None:
            self._over = now
        if force > _TAP_FORCE * config.max_force or strain > _TAP_STRAIN or not 0 <= now - self._over < _TAP_S:
            limit = f"robot.safety.max_force is {config.max_force} N"
            raise Fault(Reason.FORCE, f"The force is {force:.3g} N, but {limit}.")


def check_setup(config: SafetyConfig, state: ArmState) -> None:
    """Raise a Fault unless a real arm at rest is the model, with the tool, that the limits were written for."""
    fitting = [
        name
        for name, arm in ARMS.items()
        if (np.abs(state.joints - np.clip(state.joints, arm.low, arm.high)) <= JOINT_PLAY).all()
    ]
    if fitting and config.arm not in fitting:
        raise Fault(
            Reason.WRONG_SETUP,
            f"The joints are at {_rounded(state.joints)}, which the {config.arm} cannot reach. "
            f"Set robot.safety.arm={fitting[0]}.",
        )
    offset = ToolKinematics(state).offset
    if config.tool_offset is not None and length(offset - config.tool_offset) > TOOL_TOLERANCE:
        raise Fault(
            Reason.WRONG_SETUP,
            f"The arm reports a tool at {_rounded(offset)} m from its flange, but robot.safety.tool_offset is "
            f"{_rounded(config.tool_offset)}, and the box applies to the reported point. Choose the right end effector "
            f"in Desk, or if this one is right, set robot.safety.tool_offset={_rounded(offset)}.",
        )


def describe_setup(config: SafetyConfig, state: ArmState) -> str:
    return (
        f"The arm reports a tool at {_rounded(ToolKinematics(state).offset)} m from its flange, now at "
        f"{_rounded(state.pose[:3])} m. It is given the limits of the {config.arm} (robot.safety.arm)."
    )


def _rounded(values: np.ndarray | tuple[float, ...]) -> str:
    return f"[{','.join(f'{round(float(each), 3) + 0.0:g}' for each in values)}]"
