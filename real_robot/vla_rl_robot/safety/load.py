"""Tells a load that the arm carries from a contact, and knows how far the load makes it sag.

An impedance controller carries an unknown weight w at w / stiffness below its command: 15 mm for 0.3 kg at 200 N/m. A
hold on the bare measurement would lower the arm by that much each time. The stiffness is unknown here, so the sag is
measured whenever the free arm stands still.
"""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from vla_rl_robot.safety.coordinates import Coordinates
from vla_rl_robot.safety.geometry import length
from vla_rl_robot.safety.messages import ArmState

SOFTEST = 200.0  # N/m: the default of franka_ros's example controller, the softest in common use
_WEIGHING_M, _WEIGHING_N = 0.002, 1.0  # a force that changes by less over so much vertical travel is a weight
_FREE_N, _FREE_NM = 1.5, 0.5  # with less than this, the tool touches nothing
_SAMPLE_S, _SAMPLES = 0.2, 3
_STILL_M, _STILL_RAD = 0.001, 0.003  # over all the samples
_MOST_RAD = 0.05  # a larger deflection is no sag


class Load:
    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self._weight = 0.0  # N, tared: the downward force that stays when the tool moves up or down
        self._weighing: tuple[float, float] | None = None  # a height, and the downward force there
        self._samples: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_SAMPLES)  # commands and measurements
        self._sampled = -math.inf
        self._sag = coordinates.zero  # the step from the free arm to its command, when both last stood still
        self._sag_weight = 0.0  # and the weight then
        self._still = np.full(len(self._sag), _STILL_RAD)
        self._most = np.full(len(self._sag), _MOST_RAD)
        if coordinates.poses:
            self._still[:3], self._most[:3] = _STILL_M, (0.0, 0.0, math.inf)  # gravity pulls along z alone

    def retare(self, change: np.ndarray) -> None:
        """The force `change` is taken off as well from now on, so that the present reading is zero."""
        self._sag_weight += change[2]
        self._weight, self._weighing = 0.0, None

    def rescale(self, share: float) -> None:
        """The stiffness has changed, and the same load now makes the arm sag by this share."""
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
        """`[3]`: the tared force less the weight of what the tool carries."""
        if state.force is None:
            return np.zeros(3)
        x, y, z = state.force.tolist()
        return np.array((x, y, z + self._weight))

    def sag(self, state: ArmState, command: np.ndarray) -> np.ndarray:
        """The step by which a command must lead the arm to keep it where it is. `command` is the last one."""
        lead = self._coordinates.step(self._coordinates.measured(state), command)
        sag = np.clip(self._sag, np.minimum(lead, 0.0), np.maximum(lead, 0.0))  # as far as the command bears it out
        if self._coordinates.poses:
            sag[2] = max(self._vertical_sag(state, lead[2]), 0.0)
        return sag

    def _vertical_sag(self, state: ArmState, lead: float) -> float:
        """As it was measured, and more or less for a weight that has come or gone since."""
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
        """On each axis on which both the command and the arm have stood still."""
        step, (command, measured) = self._coordinates.step, self._samples[-1]
        moves = [step(*pair) for earlier in self._samples for pair in zip(earlier, (command, measured))]
        still = np.abs(moves).max(axis=0) < self._still
        self._sag = np.where(still, np.clip(step(measured, command), -self._most, self._most), self._sag)
        if self._coordinates.poses and still[2]:
            self._sag_weight = self._weight
