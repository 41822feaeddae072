"""robosuite's OSC_POSE controller and Panda gripper, compiled with Numba.

It is Khatib's (1987) operational-space law. Position and orientation are uncoupled, and a posture is held in the null
space.
"""

from typing import Any, NamedTuple

import numpy as np

from vla_rl_sims.numba_cache import cached_jit
from vla_rl_sims.osc.opengl import import_robosuite

_TRANSFORMS = import_robosuite(None).utils.transform_utils  # its rotations pass through float32
_SCALE = np.array([0.05, 0.05, 0.05, 0.5, 0.5, 0.5])  # metres and radians per unit of action

_CONTROL_UTILS = import_robosuite(None).utils.control_utils
JOINTS = 7  # the first degrees of freedom and actuators of every scene; the two fingers come next
_STIFFNESS, _POSTURE_STIFFNESS = 150.0, 10.0
_DAMPING, _POSTURE_DAMPING = 2 * np.sqrt(_STIFFNESS), 2 * np.sqrt(_POSTURE_STIFFNESS)  # critical
_FINGER_SPEED = 0.01  # of half the range, per physics step

_LEAST_PIVOT = 1e-4  # of its diagonal entry; below it, an inverse and a pseudo-inverse begin to differ


class ArmState(NamedTuple):
    """What the controller reads from `MjData`: views of it, or copies from an earlier moment."""

    qpos: np.ndarray
    qvel: np.ndarray
    position: np.ndarray  # of the tool
    rotation: np.ndarray  # [3, 3]
    axes: np.ndarray  # `cdof`: each joint's motion about `centre`
    centre: np.ndarray
    inertia: np.ndarray  # `qM`

    @classmethod
    def of(cls, model: Any, data: Any, site: int) -> "ArmState":
        centre = data.subtree_com[model.body_rootid[model.site_bodyid[site]]]
        rotation = data.site_xmat[site].reshape(3, 3)
        return cls(data.qpos, data.qvel, data.site_xpos[site], rotation, data.cdof, centre, data.qM)

    def copy(self) -> "ArmState":
        return ArmState(*(values.copy() for values in self))


class OscController:
    """One episode's controller. It holds the posture that the arm had at the reset, whatever is loaded afterwards."""

    def __init__(self, at_reset: ArmState, limits: np.ndarray) -> None:
        self.stale: ArmState | None = at_reset  # robosuite's first physics step still acts on this
        self.goal = np.vstack([at_reset.rotation, at_reset.position])
        self.fingers = np.zeros(2)  # their targets, in [-1, 1]
        self.grip = 0.0  # +1 closes
        self._posture, self._limits = at_reset.qpos[:JOINTS].copy(), limits
        self._terms = np.zeros((JOINTS + 6, JOINTS))

    def set_goal(self, action: np.ndarray, arm: ArmState) -> None:
        """Set the tool's goal pose and the gripper's command from `action` `[7]`."""
        change = np.clip(action[:6], -1.0, 1.0) * _SCALE
        if change[3:].any():  # otherwise the earlier goal stays
            self.goal[:3] = np.dot(_TRANSFORMS.quat2mat(_TRANSFORMS.axisangle2quat(change[3:])), arm.rotation)
        self.goal[3] = arm.position + change[:3]
        self.grip = float(np.sign(action[6]))

    def set_torques(self, arm: ArmState, bias: np.ndarray, ctrl: np.ndarray, exact: bool) -> None:
        """Set `ctrl` for one physics step."""
        qpos, qvel, position, rotation, axes, centre, inertia = arm
        _prepare_step(axes, centre, position, inertia, self.grip, self._limits, self.fingers, self._terms, ctrl)
        arguments = qpos, qvel, position, rotation, bias, self.goal, self._posture, self._terms, self._limits, ctrl
        if exact or not lean_torques(*arguments):
            exact_torques(*arguments)


@cached_jit()
def _prepare_step(
    axes: np.ndarray,
    centre: np.ndarray,
    position: np.ndarray,
    inertia: np.ndarray,
    grip: float,
    limits: np.ndarray,
    fingers: np.ndarray,
    terms: np.ndarray,
    ctrl: np.ndarray,
) -> None:
    """Move the fingers' targets, and fill `terms` `[13, 7]` with the mass matrix and the tool's Jacobian."""
    for side in range(2):
        fingers[side] = min(max(fingers[side] + (2 * side - 1) * _FINGER_SPEED * grip, -1.0), 1.0)
        low, high = limits[JOINTS + side, 0], limits[JOINTS + side, 1]
        ctrl[JOINTS + side] = 0.5 * (high + low) + 0.5 * (high - low) * fingers[side]
    for i in range(JOINTS):
        for j in range(i + 1):  # `qM` lists each joint, then its ancestors
            terms[i, j] = terms[j, i] = inertia[i * (i + 1) // 2 + i - j]
        for x in range(3):
            y, z = (x + 1) % 3, (x + 2) % 3
            swing = axes[i, y] * (position[z] - centre[z]) - axes[i, z] * (position[y] - centre[y])
            terms[7 + x, i], terms[10 + x, i] = axes[i, 3 + x] + swing, axes[i, x]


@cached_jit()
def exact_torques(
    qpos: np.ndarray,
    qvel: np.ndarray,
    position: np.ndarray,
    rotation: np.ndarray,
    bias: np.ndarray,
    goal: np.ndarray,
    posture: np.ndarray,
    terms: np.ndarray,
    limits: np.ndarray,
    ctrl: np.ndarray,
) -> None:
    """Write robosuite's torques into `ctrl`, bit for bit, by calling its functions on arrays of the same layout.

    Where a mesh touches something, MuJoCo's collision search can turn a rounding error into
    millimetres within one action.
    """
    mass, rows, wide = terms[:7].T, terms[7:], np.zeros((6, len(qvel)))
    for a in range(6):
        for i in range(JOINTS):
            wide[a, i] = rows[a, i]
    jacobian = rows.T.copy().T
    _, linear, angular, null = _CONTROL_UTILS.opspace_matrices(mass, jacobian, rows[:3].T.copy().T, rows[3:].T.copy().T)
    force = (goal[3] - position) * _STIFFNESS - np.dot(wide[:3], qvel) * _DAMPING
    moment = _CONTROL_UTILS.orientation_error(goal[:3], rotation) * _STIFFNESS - np.dot(wide[3:], qvel) * _DAMPING
    task = np.dot(jacobian.T, np.concatenate((np.dot(linear, force), np.dot(angular, moment))))
    relax = _CONTROL_UTILS.nullspace_torques(mass, null, posture, qpos[:JOINTS], qvel[:JOINTS])
    for i in range(JOINTS):
        ctrl[i] = min(max(task[i] + bias[i] + relax[i], limits[i, 0]), limits[i, 1])


@cached_jit(error_model="numpy")
def lean_torques(
    qpos: np.ndarray,
    qvel: np.ndarray,
    position: np.ndarray,
    rotation: np.ndarray,
    bias: np.ndarray,
    goal: np.ndarray,
    posture: np.ndarray,
    terms: np.ndarray,
    limits: np.ndarray,
    ctrl: np.ndarray,
) -> bool:
    """Write the same law's torques without pseudo-inverses. Near a singularity, write nothing and return False."""
    mass, jacobian = terms[:7], terms[7:]
    force, leak, relax = np.empty(6), np.zeros(6), np.empty(JOINTS)
    for x in range(3):
        y, z, turn = (x + 1) % 3, (x + 2) % 3, 0.0
        for column in range(3):
            turn += rotation[y, column] * goal[z, column] - rotation[z, column] * goal[y, column]
        force[x], force[3 + x] = _STIFFNESS * (goal[3, x] - position[x]), _STIFFNESS * 0.5 * turn
    for i in range(JOINTS):
        relax[i] = _POSTURE_STIFFNESS * (posture[i] - qpos[i]) - _POSTURE_DAMPING * qvel[i]

    # With M = L L' and H = J inv(L'), the inverse of the inertia at the tool is J inv(M) J' = H H'.
    lower, half, mobility = np.empty((7, 7)), jacobian.copy(), np.zeros((6, 6))
    _cholesky(mass, 0, JOINTS, lower)
    for a in range(6):
        _solve_lower(lower, 0, JOINTS, half[a])
        for i in range(JOINTS):
            force[a] -= _DAMPING * jacobian[a, i] * qvel[i]
            leak[a] += jacobian[a, i] * relax[i]  # how the posture's pull would accelerate the tool
            for b in range(a + 1):
                mobility[a, b] += half[a, i] * half[b, i]
    for first, last, vector in ((0, 6, leak), (0, 3, force), (3, 6, force)):
        if not _cholesky(mobility, first, last, lower):
            return False
        _solve_lower(lower, first, last, vector)
        _solve_upper(lower, first, last, vector)
    for i in range(JOINTS):
        torque = bias[i]
        for a in range(6):
            torque += jacobian[a, i] * (force[a] - leak[a])
        for j in range(JOINTS):
            torque += mass[i, j] * relax[j]
        ctrl[i] = min(max(torque, limits[i, 0]), limits[i, 1])
    return True


@cached_jit(error_model="numpy")
def _cholesky(matrix: np.ndarray, first: int, last: int, lower: np.ndarray) -> bool:
    """Factor a diagonal block of `matrix` into `lower`, without LAPACK's overhead. False if it is nearly singular."""
    regular = True
    for i in range(first, last):
        for j in range(first, i + 1):
            rest = matrix[i, j]
            for k in range(first, j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
        regular &= lower[i, i] ** 2 > _LEAST_PIVOT * matrix[i, i]
    return regular


@cached_jit(error_model="numpy")
def _solve_lower(lower: np.ndarray, first: int, last: int, vector: np.ndarray) -> None:
    for i in range(first, last):
        for k in range(first, i):
            vector[i] -= lower[i, k] * vector[k]
        vector[i] /= lower[i, i]


@cached_jit(error_model="numpy")
def _solve_upper(lower: np.ndarray, first: int, last: int, vector: np.ndarray) -> None:
    for i in range(last - 1, first - 1, -1):
        for k in range(i + 1, last):
            vector[i] -= lower[k, i] * vector[k]
        vector[i] /= lower[i, i]
