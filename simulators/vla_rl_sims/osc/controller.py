"""robosuite's OSC_POSE controller and Panda gripper, with the work of each physics step compiled.

The control law is Khatib's (1987), with position and orientation uncoupled and a posture in the null space.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

JOINTS = 7  # the first degrees of freedom and actuators of every scene; the two fingers come next
_SCALE = np.array([0.05, 0.05, 0.05, 0.5, 0.5, 0.5])  # metres and radians per unit of action
_STIFFNESS, _POSTURE_STIFFNESS = 150.0, 10.0  # both critically damped
_FINGER_SPEED = 0.01  # of half the range, per physics step
_LEAST_PIVOT = 1e-4  # of its diagonal entry: below it, rounding errors grow enough to tell two methods apart


class Reading(NamedTuple):
    """What the controller reads of `MjData`: views, or copies of an earlier moment."""

    qpos: np.ndarray
    qvel: np.ndarray
    position: np.ndarray  # of the tool
    rotation: np.ndarray  # [3, 3]
    axes: np.ndarray  # `cdof`: each joint's motion about `centre`
    centre: np.ndarray
    inertia: np.ndarray  # `qM`

    @classmethod
    def of(cls, model: Any, data: Any, site: int) -> "Reading":
        centre = data.subtree_com[model.body_rootid[model.site_bodyid[site]]]
        rotation = data.site_xmat[site].reshape(3, 3)
        return cls(data.qpos, data.qvel, data.site_xpos[site], rotation, data.cdof, centre, data.qM)

    def copy(self) -> "Reading":
        return Reading(*(values.copy() for values in self))


class Controller:
    """One episode's goals. Its posture is the arm's at the reset, whatever state is loaded afterwards."""

    def __init__(self, at_reset: Reading, limits: np.ndarray) -> None:
        self.stale: Reading | None = at_reset  # robosuite's first physics step still acts on this
        self.goal = np.vstack([at_reset.rotation, at_reset.position])
        self.fingers = np.zeros(2)  # their targets, in [-1, 1]
        self.grip = 0.0  # +1 closes
        self._posture, self._limits = at_reset.qpos[:JOINTS].copy(), limits
        self._terms = np.zeros((15, JOINTS))  # see `_control`

    def aim(self, action: np.ndarray, reading: Reading) -> None:
        from robosuite.utils.transform_utils import axisangle2quat, quat2mat  # theirs: it rounds to float32

        change = np.clip(action[:6], -1.0, 1.0) * _SCALE
        if change[3:].any():  # otherwise the earlier goal stays
            self.goal[:3] = np.dot(quat2mat(axisangle2quat(change[3:])), reading.rotation)
        self.goal[3] = reading.position + change[:3]
        self.grip = float(np.sign(action[6]))

    def drive(self, reading: Reading, bias: np.ndarray, ctrl: np.ndarray) -> None:
        """Set `ctrl` for one physics step."""
        limits, terms = self._limits, self._terms
        if not _control(*reading, bias, self.goal, self._posture, self.grip, self.fingers, limits, terms, ctrl):
            ctrl[:JOINTS] = np.clip(self._near_singularity(reading, bias), *limits[:JOINTS].T)

    def _near_singularity(self, reading: Reading, bias: np.ndarray) -> np.ndarray:
        """Where the arm cannot move in some direction, only robosuite's own pseudo-inverses give its torques."""
        from robosuite.utils.control_utils import nullspace_torques, opspace_matrices

        mass, jacobian, wanted = self._terms[:7], self._terms[7:13], self._terms[13, :6]
        _, linear, angular, null = opspace_matrices(mass, jacobian, jacobian[:3], jacobian[3:])
        torques = jacobian.T @ np.concatenate([linear @ wanted[:3], angular @ wanted[3:]]) + bias[:JOINTS]
        return torques + nullspace_torques(mass, null, self._posture, reading.qpos[:JOINTS], reading.qvel[:JOINTS])


@njit(cache=True, error_model="numpy")
def _control(
    qpos: np.ndarray,
    qvel: np.ndarray,
    position: np.ndarray,
    rotation: np.ndarray,
    axes: np.ndarray,
    centre: np.ndarray,
    inertia: np.ndarray,
    bias: np.ndarray,
    goal: np.ndarray,
    posture: np.ndarray,
    grip: float,
    fingers: np.ndarray,
    limits: np.ndarray,
    terms: np.ndarray,
    ctrl: np.ndarray,
) -> bool:
    """Fill `ctrl`. Near a singularity, return False with only the fingers and the first 14 rows of `terms` set."""
    for side in range(2):
        fingers[side] = min(max(fingers[side] + (2 * side - 1) * _FINGER_SPEED * grip, -1.0), 1.0)
        low, high = limits[JOINTS + side, 0], limits[JOINTS + side, 1]
        ctrl[JOINTS + side] = 0.5 * (high + low) + 0.5 * (high - low) * fingers[side]

    mass, jacobian, wanted, relax = terms[:7], terms[7:13], terms[13], terms[14]
    for i in range(JOINTS):
        for j in range(i + 1):  # `qM` lists each joint, then its ancestors
            mass[i, j] = mass[j, i] = inertia[i * (i + 1) // 2 + i - j]
        relax[i] = _POSTURE_STIFFNESS * (posture[i] - qpos[i]) - 2 * np.sqrt(_POSTURE_STIFFNESS) * qvel[i]
    for x in range(3):
        y, z = (x + 1) % 3, (x + 2) % 3
        speed = spin = turn = 0.0
        for i in range(JOINTS):
            swing = axes[i, y] * (position[z] - centre[z]) - axes[i, z] * (position[y] - centre[y])
            jacobian[x, i], jacobian[3 + x, i] = axes[i, 3 + x] + swing, axes[i, x]
            speed += jacobian[x, i] * qvel[i]
            spin += jacobian[3 + x, i] * qvel[i]
        for column in range(3):
            turn += rotation[y, column] * goal[z, column] - rotation[z, column] * goal[y, column]
        wanted[x] = _STIFFNESS * (goal[3, x] - position[x]) - 2 * np.sqrt(_STIFFNESS) * speed
        wanted[3 + x] = _STIFFNESS * (0.5 * turn) - 2 * np.sqrt(_STIFFNESS) * spin

    # With M = L L' and H = J inv(L'), the inverse of the inertia at the tool is J inv(M) J' = H H'.
    lower, half, mobility = np.empty((7, 7)), jacobian.copy(), np.zeros((6, 6))
    _factor(mass, 0, JOINTS, lower)
    force, leak = wanted.copy(), np.zeros(6)
    for a in range(6):
        _forward(lower, 0, JOINTS, half[a])
        for i in range(JOINTS):
            leak[a] += jacobian[a, i] * relax[i]  # how the posture's pull would accelerate the tool
            for b in range(a + 1):
                mobility[a, b] += half[a, i] * half[b, i]
    for first, last, vector in ((0, 6, leak), (0, 3, force), (3, 6, force)):
        if not _factor(mobility, first, last, lower):
            return False
        _forward(lower, first, last, vector)
        _backward(lower, first, last, vector)
    for i in range(JOINTS):
        torque = bias[i]
        for a in range(6):
            torque += jacobian[a, i] * (force[a] - leak[a])
        for j in range(JOINTS):
            torque += mass[i, j] * relax[j]
        ctrl[i] = min(max(torque, limits[i, 0]), limits[i, 1])
    return True


@njit(cache=True, error_model="numpy")
def _factor(matrix: np.ndarray, first: int, last: int, lower: np.ndarray) -> bool:
    """Cholesky's factor of a diagonal block, read from its lower triangle. False if it is nearly singular."""
    sound = True
    for i in range(first, last):
        for j in range(first, i + 1):
            rest = matrix[i, j]
            for k in range(first, j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
        sound &= lower[i, i] ** 2 > _LEAST_PIVOT * matrix[i, i]
    return sound


@njit(cache=True, error_model="numpy")
def _forward(lower: np.ndarray, first: int, last: int, vector: np.ndarray) -> None:
    for i in range(first, last):
        for k in range(first, i):
            vector[i] -= lower[i, k] * vector[k]
        vector[i] /= lower[i, i]


@njit(cache=True, error_model="numpy")
def _backward(lower: np.ndarray, first: int, last: int, vector: np.ndarray) -> None:
    for i in range(last - 1, first - 1, -1):
        for k in range(i + 1, last):
            vector[i] -= lower[k, i] * vector[k]
        vector[i] /= lower[i, i]
