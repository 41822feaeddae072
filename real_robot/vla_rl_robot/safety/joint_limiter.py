"""Limits for joint positions and joint velocities."""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length, separation, turn_between
from vla_rl_robot.safety.kinematics import Tool
from vla_rl_robot.safety.messages import ArmState, Fault, Reason
from vla_rl_robot.safety.smoother import BLOCKED, REACH, Smoother

# The tool's limits are not convex in the joints, so smoothing can cut their corners. The guide leaves room for
# that, and a command that would still break one causes a hold.
INSET = np.array([0.005] * 6 + [0.02])  # metres from each face of the box, and radians from the rotation bound
PACE = 0.85  # of the tool's speed limits
ROUNDING = 1e-9
_TOOL_LIMITS = ("box",) * 6 + ("rotation", "lead", "lead", "speed", "speed")  # the rows of `_tool_share`


def _shortened(move: np.ndarray, most: float) -> np.ndarray:
    """`move` in the same direction, with no joint moving by more than `most`."""
    largest = np.abs(move).max()
    return move if largest <= most else move / largest * most


class JointLimiter:
    """Starts at rest on the joints `start`. A target is a position, or with `velocities` a velocity.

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
        self._tool = Tool(state)
        self._guide_pose = self._command_pose = self._tool.pose(start)
        self._least_room = np.minimum(self._room(self._command_pose), 0.0)
        self.command = start
        self.strain = 0.0  # the largest share of a lead that is in use
        self._target = np.zeros(7) if velocities else start
        self._binding: tuple[str | None, bool] = None, False

    def aim(self, target: np.ndarray) -> None:
        self._target = target

    def destination(self) -> np.ndarray:
        """Where the command would come to rest if it began to brake now."""
        return self._joints.guide

    def binding(self) -> tuple[str | None, bool]:
        """The limit that keeps the guide from the target, if any does, and whether the guide stands still."""
        return self._binding

    def advance(self, dt: float, state: ArmState, waiting: bool = False) -> None:
        """While it is `waiting` the guide stands still, and the command brakes."""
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
        """The guide's move within the joints' own limits, its size under speed alone, and the limit that binds."""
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
        """The share of `move` that the tool's limits allow, taking its path as straight, and the limit that binds."""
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
        """How far `[7]` the tool is inside each face of the box, and inside the rotation bound."""
        rotation = self._config.max_rotation - length(turn_between(self._reference, pose[3:]))
        return np.concatenate((pose[:3] - self._low, self._high - pose[:3], [rotation]))
