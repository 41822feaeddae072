"""Limits for joint positions and joint velocities."""

from __future__ import annotations

import math

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length, separation, turn_between
from vla_rl_robot.safety.kinematics import Tool
from vla_rl_robot.safety.messages import ArmState, Fault, Reason
from vla_rl_robot.safety.smoother import REACH, Smoother

# The tool's limits are not convex in the joints, so smoothing can cut their corners. The guide leaves room for
# that, and a command that would still break one causes a hold.
INSET = np.array([0.005] * 6 + [0.02])  # metres from each face of the box, and radians from the rotation bound
PACE = 0.85  # of the tool's speed limits
ROUNDING = 1e-9


def _shortened(move: np.ndarray, most: float) -> np.ndarray:
    """`move` in the same direction, with no joint moving by more than `most`."""
    largest = np.abs(move).max()
    return move if largest <= most else move / largest * most


class JointLimiter:
    """Starts at rest on the measured joints. `target` is a position, or with `velocities` a velocity.

    A joint at the end of its range stops alone. When the tool meets the box or the rotation bound, all joints
    stop together until the target leads away: the tool does not slide along a wall.
    """

    def __init__(self, config: SafetyConfig, state: ArmState, velocities: bool) -> None:
        self._config, self._velocities = config, velocities
        self._range = config.joint_range()
        self._reference = np.array(config.reference) / math.hypot(*config.reference)
        self._tool_speeds = np.array((config.translation_speed, config.rotation_speed))
        self._tool_leads = np.array((config.translation_lead, config.rotation_lead))
        self._joints = Smoother(state.joints, config.rates("joint"))
        self._tool = Tool(state)
        self._guide_pose = self._command_pose = self._tool.pose(state.joints)
        self._least_room = np.minimum(self._room(self._command_pose), 0.0)
        self.command = state.joints
        self.target = np.zeros(7) if velocities else state.joints

    def advance(self, dt: float, state: ArmState) -> None:
        measured_pose = self._tool.pose(state.joints)
        move = self._joint_move(dt, state.joints)
        guide = self._joints.guide + move * self._tool_share(move, dt, measured_pose)
        self._guide_pose = self._tool.pose(guide)
        command = self._joints.advance(guide, dt)
        pose = self._tool.pose(command)
        lead = np.abs(command - state.joints).max()
        if lead > self._config.joint_lead or (separation(pose, measured_pose) > self._tool_leads).any():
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

    def _joint_move(self, dt: float, measured: np.ndarray) -> np.ndarray:
        """The guide's move within the joints' own range, lead and speed."""
        guide, speed = self._joints.guide, self._joints.speed
        low, high = np.minimum(self._range[0], guide), np.maximum(self._range[1], guide)
        goal = guide + _shortened(self.target, speed) * dt if self._velocities else self.target
        goal = measured + _shortened(np.clip(goal, low, high) - measured, REACH * self._config.joint_lead)
        return _shortened(np.clip(goal, low, high) - guide, speed * dt)

    def _tool_share(self, move: np.ndarray, dt: float, measured_pose: np.ndarray) -> float:
        """The share of `move` that the tool's limits allow, taking its path as straight."""
        start, end = self._guide_pose, self._tool.pose(self._joints.guide + move)
        before, after = (
            np.concatenate((self._room(pose) - INSET, REACH * self._tool_leads - separation(pose, measured_pose)))
            for pose in (start, end)
        )
        available = np.concatenate((np.maximum(before, 0.0), PACE * self._tool_speeds * dt))
        needed = np.concatenate((before - after, separation(start, end)))
        short = needed > available + 1e-14  # a turn about the tool's own origin moves it by rounding alone
        return float(np.min(available[short] / needed[short], initial=1.0))

    def _room(self, pose: np.ndarray) -> np.ndarray:
        """How far `[7]` the tool is inside each face of the box, and inside the rotation bound."""
        rotation = self._config.max_rotation - length(turn_between(self._reference, pose[3:]))
        return np.concatenate((pose[:3] - self._config.box_low, self._config.box_high - pose[:3], [rotation]))
