"""The command that brings the arm to rest and keeps it there."""

from __future__ import annotations

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.coordinates import Coordinates
from vla_rl_robot.safety.geometry import length, turn_between, turned, within
from vla_rl_robot.safety.messages import ArmState

BRAKING_S = 0.17
# While it brakes, the command is ahead of the tool by so many seconds at the tool's speed, at first and at last. It
# trails at first, to brake hard, and ends where a tool that still moves will come to rest.
_COASTING_S = -0.09, 0.135
# A command that led the tool by more than this many seconds has a filter or a delay behind it. So many times the
# excess is given up gradually, because the tool would be pulled back before the braking could notice.
_PROMPT_S, _GRADUAL = 0.14, 1.1
_GLIDING_S = 0.08  # at its last known speed: the way by which a springy arm overshoots a command that stops dead
_MOVING = 0.01  # m/s
_TOUCH_N = 3.0  # a hold does not go with a tool that moves against more than this


class Hold:
    """A fixed command. Following every measurement would leave no restoring force, and the arm would drift."""

    def __init__(self, config: SafetyConfig, coordinates: Coordinates, command: np.ndarray) -> None:
        self._config, self._coordinates = config, coordinates
        self.command = self._start = self._end = command
        self._origin, self._excess, self._left_s = command, coordinates.zero, 0.0
        self._made, self._gliding = coordinates.zero, False  # the step that the braking has made

    @property
    def braking(self) -> bool:
        return self._left_s > 0

    def destination(self) -> np.ndarray:
        return self._end if self.braking else self.command

    def brake(self, state: ArmState, velocity: np.ndarray, last: np.ndarray, end: np.ndarray) -> None:
        """For `BRAKING_S`, go with the tool from where `state` has it: on each axis towards `end`, and never beyond.

        A tool that moves has already passed its measurement, and a target fixed there would pull it back. One that
        goes with it leaves only the controller's damping. `last` is the command before this hold.
        """
        self._origin, self._end, self._left_s = self._coordinates.measured(state), end, BRAKING_S
        ahead = np.abs(self._coordinates.step(self._start, last)) - _PROMPT_S * np.abs(velocity)
        self._excess = _GRADUAL * np.sign(velocity) * np.clip(ahead, 0.0, _PROMPT_S * np.abs(velocity))

    def glide(self, state: ArmState, velocity: np.ndarray) -> None:
        """With no state to follow, go a little further during `BRAKING_S`, within the box and the lead of `state`."""
        if self._coordinates.poses and length(velocity[:3]) > _MOVING:
            position, (low, high) = self.command[:3], self._config.box
            end = within(position + _GLIDING_S * velocity[:3], state.pose[:3], self._config.translation_lead)
            end = np.clip(end, np.minimum(low, position), np.maximum(high, position))
            self._end, self._left_s, self._gliding = np.concatenate((end, self.command[3:])), BRAKING_S, True

    def follow_blindly(self, dt: float) -> None:
        """One tick of gliding, most of which comes late, when it no longer speeds the tool up. Braking just ends."""
        self._left_s = self._left_s - dt if dt >= 0 and self._gliding else 0.0
        if self.braking:
            self.command = self._start + (self._end - self._start) * (1 - self._left_s / BRAKING_S) ** 3

    def follow(self, dt: float, state: ArmState, velocity: np.ndarray, contact: np.ndarray) -> None:
        """One tick of braking. `velocity` is a step per second, and `contact` the force on the tool."""
        self._left_s = self._left_s - dt if dt >= 0 else 0.0
        if not self.braking:
            return
        coordinates, pressed = self._coordinates, length(contact) > _TOUCH_N
        if pressed and not coordinates.poses:
            return
        (first, last), left = _COASTING_S, self._left_s / BRAKING_S
        coasting = velocity * (last + (first - last) * left) + self._excess * left
        way = coordinates.step(self._origin, coordinates.measured(state)) + coasting
        if pressed:
            way[:3] -= contact * min(way[:3].dot(contact), 0.0) / contact.dot(contact)
        room = coordinates.step(self._start, self._end)
        made = coordinates.zero if pressed else self._made  # a free tool is never called back
        self._made = np.clip(way, np.minimum(room, made), np.maximum(room, made))
        self.command = coordinates.moved(self._start, self._made)

    def keep_near(self, state: ArmState, share: float = 1.0) -> bool:
        """Give way as far as this share of the lead requires, so that an arm that was pushed far does not spring back.

        True if it had to.
        """
        config, before = self._config, self.command
        if self._coordinates.poses:
            position = within(before[:3], state.pose[:3], share * config.translation_lead)
            quaternion, turn = before[3:], turn_between(state.pose[3:], before[3:])
            if length(turn) > share * config.rotation_lead:
                quaternion = turned(state.pose[3:], turn * (share * config.rotation_lead / length(turn)))
            self.command = np.concatenate((position, quaternion))
        else:
            lead = share * config.joint_lead
            self.command = np.clip(before, state.joints - lead, state.joints + lead)
        return self.command.tolist() != before.tolist()
