"""The compiled work of one physics step: Khatib's (1987) operational-space law, as robosuite's OSC_POSE has it.

Position and orientation are uncoupled, and a posture is held in the null space.
"""

import numpy as np

from vla_rl_sims.numba_cache import cached_jit
from vla_rl_sims.osc.cholesky import backward, factor, forward
from vla_rl_sims.osc.quiet_import import import_robosuite

_theirs = import_robosuite(None).utils.control_utils
JOINTS = 7  # the first degrees of freedom and actuators of every scene; the two fingers come next
_STIFFNESS, _POSTURE_STIFFNESS = 150.0, 10.0
_DAMPING, _POSTURE_DAMPING = 2 * np.sqrt(_STIFFNESS), 2 * np.sqrt(_POSTURE_STIFFNESS)  # critical
_FINGER_SPEED = 0.01  # of half the range, per physics step


@cached_jit()
def prepare(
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
    """robosuite's torques to the last bit: its own functions, on arrays of its shapes and memory order.

    Nothing less will do. Where a mesh touches something, MuJoCo's collision search can turn a rounding error into
    millimetres within one action.
    """
    mass, rows, wide = terms[:7].T, terms[7:], np.zeros((6, len(qvel)))
    for a in range(6):
        for i in range(JOINTS):
            wide[a, i] = rows[a, i]
    jacobian = rows.T.copy().T
    _, linear, angular, null = _theirs.opspace_matrices(mass, jacobian, rows[:3].T.copy().T, rows[3:].T.copy().T)
    force = (goal[3] - position) * _STIFFNESS - np.dot(wide[:3], qvel) * _DAMPING
    moment = _theirs.orientation_error(goal[:3], rotation) * _STIFFNESS - np.dot(wide[3:], qvel) * _DAMPING
    task = np.dot(jacobian.T, np.concatenate((np.dot(linear, force), np.dot(angular, moment))))
    relax = _theirs.nullspace_torques(mass, null, posture, qpos[:JOINTS], qvel[:JOINTS])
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
    """The same law without pseudo-inverses. Near a singularity, where it needs them, this only returns False."""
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
    factor(mass, 0, JOINTS, lower)
    for a in range(6):
        forward(lower, 0, JOINTS, half[a])
        for i in range(JOINTS):
            force[a] -= _DAMPING * jacobian[a, i] * qvel[i]
            leak[a] += jacobian[a, i] * relax[i]  # how the posture's pull would accelerate the tool
            for b in range(a + 1):
                mobility[a, b] += half[a, i] * half[b, i]
    for first, last, vector in ((0, 6, leak), (0, 3, force), (3, 6, force)):
        if not factor(mobility, first, last, lower):
            return False
        forward(lower, first, last, vector)
        backward(lower, first, last, vector)
    for i in range(JOINTS):
        torque = bias[i]
        for a in range(6):
            torque += jacobian[a, i] * (force[a] - leak[a])
        for j in range(JOINTS):
            torque += mass[i, j] * relax[j]
        ctrl[i] = min(max(torque, limits[i, 0]), limits[i, 1])
    return True
