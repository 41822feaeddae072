"""Holding the arm: braking it to rest, and keeping it there although a load makes it sag."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import Coordinates, length, turn_between, turned, within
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

SOFTEST = 200.0  # N/m: the default of franka_ros's example controller, the softest in common use
_WEIGHING_M, _WEIGHING_N = 0.002, 1.0  # a force that changes by less over so much vertical travel is a weight
_FREE_N, _FREE_NM = 1.5, 0.5  # with less than this, the tool touches nothing
_SAMPLE_S, _SAMPLES = 0.2, 3
_STILL_M, _STILL_RAD = 0.001, 0.003  # over all the samples
_MAX_RAD = 0.05  # a larger deflection is no sag


class Hold:
    """Brakes, and then keeps a fixed command. Following each measurement would let the arm drift."""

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
        """Start following the tool from `state` for `BRAKING_S`: on each axis towards `end`, and never beyond.

        A tool that moves has already passed its measurement, and a target fixed there would pull it back. One that
        goes with it leaves only the controller's damping. `last` is the command before this hold.
        """
        self._origin, self._end, self._left_s = self._coordinates.measured(state), end, BRAKING_S
        ahead = np.abs(self._coordinates.step(self._start, last)) - _PROMPT_S * np.abs(velocity)
        self._excess = _GRADUAL * np.sign(velocity) * np.clip(ahead, 0.0, _PROMPT_S * np.abs(velocity))

    def glide(self, state: ArmState, velocity: np.ndarray) -> None:
        """With the state lost, go a little further for `BRAKING_S`, within the box and the lead of `state`."""
        if self._coordinates.poses and length(velocity[:3]) > _MOVING:
            position, (low, high) = self.command[:3], self._config.box
            end = within(position + _GLIDING_S * velocity[:3], state.pose[:3], self._config.translation_lead)
            end = np.clip(end, np.minimum(low, position), np.maximum(high, position))
            self._end, self._left_s, self._gliding = np.concatenate((end, self.command[3:])), BRAKING_S, True

    def follow_blindly(self, dt: float) -> None:
        """Advance by `dt` without a state. A glide moves late, so as not to speed the tool up. Braking just ends."""
        self._left_s = self._left_s - dt if dt >= 0 and self._gliding else 0.0
        if self.braking:
            self.command = self._start + (self._end - self._start) * (1 - self._left_s / BRAKING_S) ** 3

    def follow(self, dt: float, state: ArmState, velocity: np.ndarray, contact: np.ndarray) -> None:
        """Brake for `dt` seconds. `velocity` is a step per second, and `contact` `[3]` the force on the tool."""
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
        """Move the command to within `share` of a lead from the arm, so that a pushed arm does not spring back.

        Return whether the command had to move.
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


class LoadEstimator:
    """Tells a carried load from a contact, and estimates how far the load makes the arm sag.

    An impedance controller carries an unknown weight w at w / stiffness below its command: 15 mm for 0.3 kg at 200 N/m.
    A hold on the bare measurement would lower the arm by that much each time. The stiffness is unknown here, so the sag
    is measured whenever the free arm stands still.
    """

    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self._weight = 0.0  # N, tared: the downward force that stays when the tool moves up or down
        self._weighing: tuple[float, float] | None = None  # a height, and the downward force there
        self._samples: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_SAMPLES)  # commands and measurements
        self._sampled = -math.inf
        self._sag = coordinates.zero  # the step from the free arm to its command, when both last stood still
        self._sag_weight = 0.0  # and the weight then
        self._still = np.full(len(self._sag), _STILL_RAD)
        self._most = np.full(len(self._sag), _MAX_RAD)
        if coordinates.poses:
            self._still[:3], self._most[:3] = _STILL_M, (0.0, 0.0, math.inf)  # gravity pulls along z alone

    def retare(self, change: np.ndarray) -> None:
        """Allow for a tare that has changed by the force `change` `[3]`, so that the present reading is zero."""
        self._sag_weight += change[2]
        self._weight, self._weighing = 0.0, None

    def rescale(self, share: float) -> None:
        """Multiply the sag by `share`, after a change of stiffness."""
        self._sag = self._sag * share
        self._samples.clear()

    def observe(self, state: ArmState, command: np.ndarray) -> None:
        if state.force is not None:
            self._weigh(state.pose.item(2), -state.force.item(2))
        if not 0 <= state.stamp - self._sampled < _SAMPLE_S:
            self._sampled = state.stamp
            self._samples.append((command, self._coordinates.measured(state)))
            if len(self._samples) == _SAMPLES and self._is_free(state):
                self._measure_sag(state)

    def contact(self, state: ArmState) -> np.ndarray:
        """Return the tared force `[3]` less the weight of what the tool carries."""
        if state.force is None:
            return np.zeros(3)
        x, y, z = state.force.tolist()
        return np.array((x, y, z + self._weight))

    def sag(self, state: ArmState, command: np.ndarray) -> np.ndarray:
        """Return the step by which a command must lead the arm to keep it where it is. `command` is the last one."""
        lead = self._coordinates.step(self._coordinates.measured(state), command)
        sag = np.clip(self._sag, np.minimum(lead, 0.0), np.maximum(lead, 0.0))  # as far as the command bears it out
        if self._coordinates.poses:
            sag[2] = max(self._vertical_sag(state, lead[2]), 0.0)
        return sag

    def _vertical_sag(self, state: ArmState, lead: float) -> float:
        """Return the measured sag, corrected for any weight that has been added or removed since."""
        measured, gained = self._sag.item(2), self._weight - self._sag_weight
        pressing = self.contact(state).item(2)
        if abs(pressing) > _FREE_N and abs(gained - pressing) > _FREE_N:  # a contact shows the spring's compliance
            return measured + gained * min(max((lead - measured) / (gained - pressing), 0.0), 1 / SOFTEST)
        if gained < -_FREE_N:
            return measured + gained / SOFTEST
        return max(measured, min(measured + gained / SOFTEST, lead))

    def _weigh(self, height: float, downward: float) -> None:
        if self._weighing is None or abs(downward - self._weighing[1]) > _WEIGHING_N:
            self._weighing = height, downward
        elif abs(height - self._weighing[0]) > _WEIGHING_M:
            self._weight, self._weighing = (downward + self._weighing[1]) / 2, (height, downward)

    def _is_free(self, state: ArmState) -> bool:
        return length(self.contact(state)) < _FREE_N and (state.torque is None or length(state.torque) < _FREE_NM)

    def _measure_sag(self, state: ArmState) -> None:
        """Update the sag on each axis on which both the command and the arm have stood still."""
        step, (command, measured) = self._coordinates.step, self._samples[-1]
        moves = [step(*pair) for earlier in self._samples for pair in zip(earlier, (command, measured))]
        still = np.abs(moves).max(axis=0) < self._still
        self._sag = np.where(still, np.clip(step(measured, command), -self._most, self._most), self._sag)
        if self._coordinates.poses and still[2]:
            self._sag_weight = self._weight
