"""The Panda under an impedance law that runs at 1 kHz, for physics that takes coarser steps.

Within one physics step, the law and the arm's seven joints are integrated at 1 kHz, with the step's Jacobian, inertia
and contact forces. MuJoCo is given the mean torque. A stiff law is therefore stable, and as fast as at 1 kHz.
"""

import numpy as np

from vla_rl_sims.numba_cache import cached_jit
from vla_rl_sims.tabletop.panda import tool_pose, turn, turn_between

CYCLE_S = 0.001
MOST_TORQUE = np.array([87.0, 87.0, 87.0, 87.0, 12.0, 12.0, 12.0])
# A sigmoid in the joint's speed: its height, slope and shift (Gaz et al., RA-L 2019).
FRICTION = np.array(
    [
        [0.54615, 0.87224, 0.64068, 1.2794, 0.83904, 0.30301, 0.56489],
        [5.1181, 9.0657, 10.136, 5.5903, 8.3469, 17.133, 10.336],
        [0.039533, 0.025882, -0.04607, 0.036194, 0.026226, -0.021047, 0.0035526],
    ]
)
ESTIMATE_S = 0.03  # the time constant of the external torques' estimate; Franka publishes none
WALL_STIFFNESS, WALL_DAMPING = 10000.0, 100.0

# Rates are the share of the way that a filter goes in one cycle.
LAW = np.dtype(
    [
        ("gains", "f8", (2, 6)),  # stiffness and damping of each axis, as asked for
        ("gain_rate", "f8"),
        ("target_rate", "f8"),
        ("clip", "f8", (6,)),  # of the error
        ("on_tool_axes", "?"),  # the gains and the clip, and not on the base's
        ("quaternion_error", "?"),  # the rotation's error is sin(angle / 2), and not the angle
        ("joint_gains", "f8", (2, 7)),  # stiffness and damping towards `posture`
        ("joint_clip", "f8"),
        ("most_joint_torque", "f8"),
        ("projected", "?"),  # the joints' torque acts only in the tool's null space,
        ("regularisation", "f8"),  # up to this damping of the pseudo-inverse
        ("compensates_friction", "?"),
        ("limit_margin", "f8"),  # within it, a joint is pushed off its stop,
        ("limit_torque", "f8"),  # at last with this torque
        ("torque_step", "f8"),  # the most by which a torque changes in a cycle
        ("reflex_wrench", "f8", (6,)),
        ("reflex_torques", "f8", (7,)),
    ],
    align=True,
)
STATE = np.dtype(
    [
        ("target", "f8", (7,)),  # a position and a quaternion xyzw
        ("posture", "f8", (7,)),
        ("position", "f8", (3,)),  # the filtered target
        ("rotation", "f8", (3, 3)),
        ("gains", "f8", (2, 6)),  # the filtered gains
        ("torques", "f8", (7,)),  # the latest command
        ("offset", "f8", (3,)),  # from the true tool to where the arm believes it, on the tool's axes
        ("load", "f8", (3,)),  # a force on the tool that the arm does not know of
        ("wall", "f8", (4,)),  # a plane's normal, towards the tool, and its distance along it; zeros: none
        ("external", "f8", (7,)),  # the estimate of the external torques,
        ("wrench", "f8", (6,)),  # and the wrench on the tool that explains them
    ],
    align=True,
)

_compiled = cached_jit(error_model="numpy")


@_compiled
def believed_pose(joints: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `tool_pose` of the point at `offset` from the tool, which is where the arm believes its tool to be."""
    position, rotation, jacobian = tool_pose(joints)
    lever = np.empty(3)
    _multiply(rotation, offset, lever)
    for row in range(3):
        i, j = (row + 1) % 3, (row + 2) % 3
        position[row] += lever[row]
        for joint in range(7):
            jacobian[row, joint] += jacobian[3 + i, joint] * lever[j] - jacobian[3 + j, joint] * lever[i]
    return position, rotation, jacobian


@_compiled
def drive(
    laws: np.ndarray,
    states: np.ndarray,
    cycles: int,
    limits: np.ndarray,
    armature: np.ndarray,
    qpos: np.ndarray,
    qvel: np.ndarray,
    crb: np.ndarray,
    cdof: np.ndarray,
    bias: np.ndarray,
    gravcomp: np.ndarray,
    contact: np.ndarray,
    applied: np.ndarray,
) -> bool:
    """Write the torques for a physics step of so many `cycles` into `applied`. True if a reflex threshold is passed.

    `laws` and `states` hold one `LAW` and one `STATE`. The arrays from `qpos` on are `MjData`'s.
    """
    law, state = laws[0], states[0]
    joints, speeds = np.empty(7), qvel[:7].copy()
    for joint in range(7):  # MuJoCo integrates with a step's last velocity, so its positions are half a step ahead
        joints[joint] = qpos[joint] - speeds[joint] * cycles * CYCLE_S / 2
    position, rotation, jacobian = believed_pose(joints, state.offset)
    mobility = _inverse(_inertia(crb, cdof, armature))
    axes = rotation if law.on_tool_axes else np.eye(3)
    projector = _projector(jacobian, law.regularisation) if law.projected else np.eye(7)

    # Poses are displacements [6] from the tool's at the step's start.
    target = _displacement(position, rotation, state.target[:3], _matrix(state.target[3:]))
    filtered = _displacement(position, rotation, state.position, state.rotation)
    moved, twist, error, wrench = np.zeros(6), np.empty(6), np.empty(6), np.empty(6)
    pull, posture, total, change = np.empty(7), np.empty(7), np.empty(7), np.empty(7)
    force, external = np.empty(3), np.zeros(7)
    applied[:7] = 0.0
    for _ in range(cycles):
        _multiply(jacobian, speeds, twist)
        for axis in range(6):
            filtered[axis] += law.target_rate * (target[axis] - filtered[axis])
            error[axis] = filtered[axis] - moved[axis]
        _impedance_wrench(laws, states, axes, error, twist, wrench)
        for joint in range(7):
            lead = _clip(state.posture[joint] - joints[joint], law.joint_clip)
            pull[joint] = law.joint_gains[0, joint] * lead - law.joint_gains[1, joint] * speeds[joint]
        _multiply(projector, pull, posture)
        _external_force(states, position, moved, twist, force)

        for joint in range(7):
            friction = _friction(joint, speeds[joint])
            torque = _clip(posture[joint], law.most_joint_torque)
            for axis in range(6):
                torque += jacobian[axis, joint] * wrench[axis]
            if law.compensates_friction:
                torque += friction
            if law.limit_torque:
                low = max(1 - (joints[joint] - limits[joint, 0]) / law.limit_margin, 0.0)
                high = max(1 - (limits[joint, 1] - joints[joint]) / law.limit_margin, 0.0)
                torque += law.limit_torque * (min(low, 1.0) - min(high, 1.0))
            torque = state.torques[joint] + _clip(torque - state.torques[joint], law.torque_step)
            state.torques[joint] = torque = _clip(torque, MOST_TORQUE[joint])
            outside = jacobian[0, joint] * force[0] + jacobian[1, joint] * force[1] + jacobian[2, joint] * force[2]
            external[joint] += (outside + contact[joint]) / cycles
            applied[joint] += (torque + outside - friction) / cycles
            total[joint] = torque + outside - friction + contact[joint]

        _multiply(mobility, total, change)
        for joint in range(7):
            speeds[joint] += CYCLE_S * change[joint]
            joints[joint] += CYCLE_S * speeds[joint]
            for axis in range(6):
                moved[axis] += CYCLE_S * jacobian[axis, joint] * speeds[joint]

    turned = turn(filtered[3:]) @ rotation
    for row in range(3):
        state.position[row] = position[row] + filtered[row]
        for column in range(3):
            state.rotation[row, column] = turned[row, column]
    for joint in range(7):
        applied[joint] += bias[joint] - gravcomp[joint]  # every law compensates the Coriolis torques
    return _estimate(laws, states, jacobian, external, cycles)


@_compiled
def _impedance_wrench(
    laws: np.ndarray, states: np.ndarray, axes: np.ndarray, error: np.ndarray, twist: np.ndarray, wrench: np.ndarray
) -> None:
    """Write one cycle's `wrench`, with gains and clips that apply along the columns of `axes`."""
    law, gains = laws[0], states[0].gains
    if law.quaternion_error:
        angle = max(np.sqrt(error[3] ** 2 + error[4] ** 2 + error[5] ** 2), 1e-12)
        scale = np.sin(angle / 2) / angle
        for axis in range(3, 6):
            error[axis] *= scale
    for axis in range(6):
        wrench[axis] = 0.0
    for axis in range(6):
        first, column = axis // 3 * 3, axis % 3
        lead = speed = 0.0
        for row in range(3):
            lead += axes[row, column] * error[first + row]
            speed += axes[row, column] * twist[first + row]
        for kind in range(2):
            gains[kind, axis] += law.gain_rate * (law.gains[kind, axis] - gains[kind, axis])
        push = gains[0, axis] * _clip(lead, law.clip[axis]) - gains[1, axis] * speed
        for row in range(3):
            wrench[first + row] += axes[row, column] * push


@_compiled
def _external_force(
    states: np.ndarray, position: np.ndarray, moved: np.ndarray, twist: np.ndarray, force: np.ndarray
) -> None:
    """Write into `force` what the load and the wall exert on the tool."""
    state = states[0]
    depth, approach = state.wall[3], 0.0
    for axis in range(3):
        depth -= state.wall[axis] * (position[axis] + moved[axis])
        approach -= state.wall[axis] * twist[axis]
    push = max(WALL_STIFFNESS * depth + WALL_DAMPING * approach, 0.0) if depth > 0 else 0.0
    for axis in range(3):
        force[axis] = state.load[axis] + push * state.wall[axis]


@_compiled
def _estimate(laws: np.ndarray, states: np.ndarray, jacobian: np.ndarray, external: np.ndarray, cycles: int) -> bool:
    """Filter the external torques and fit a wrench to them, as the arm does. True if either is over its threshold."""
    law, state, collided = laws[0], states[0], False
    share = 1 - np.exp(-cycles * CYCLE_S / ESTIMATE_S)
    for joint in range(7):
        state.external[joint] += share * (external[joint] - state.external[joint])
        collided |= abs(state.external[joint]) > law.reflex_torques[joint]
    along = np.empty(6)
    _multiply(jacobian, state.external, along)
    _multiply(_inverse_gram(jacobian, 1e-3), along, state.wrench)
    for axis in range(6):
        collided |= abs(state.wrench[axis]) > law.reflex_wrench[axis]
    return collided


@_compiled
def _friction(joint: int, speed: float) -> float:
    height, slope, shift = FRICTION[0, joint], FRICTION[1, joint], FRICTION[2, joint]
    return height / (1 + np.exp(-slope * (speed + shift))) - height / (1 + np.exp(-slope * shift))


@_compiled
def _inertia(crb: np.ndarray, cdof: np.ndarray, armature: np.ndarray) -> np.ndarray:
    """Return the joints' inertia `[7, 7]`, from MuJoCo's composite bodies. Link `n` is body `n`."""
    inertia = np.empty((7, 7))
    for i in range(7):
        xx, yy, zz, xy, xz, yz, x, y, z, mass = crb[i + 1]
        p, q, r, u, v, w = cdof[i]
        momentum = (
            xx * p + xy * q + xz * r + y * w - z * v,
            xy * p + yy * q + yz * r + z * u - x * w,
            xz * p + yz * q + zz * r + x * v - y * u,
            mass * u + z * q - y * r,
            mass * v + x * r - z * p,
            mass * w + y * p - x * q,
        )
        for j in range(i + 1):
            total = armature[i] if i == j else 0.0
            for axis in range(6):
                total += cdof[j, axis] * momentum[axis]
            inertia[i, j] = inertia[j, i] = total
    return inertia


@_compiled
def _projector(jacobian: np.ndarray, damping: float) -> np.ndarray:
    return np.eye(7) - jacobian.T @ (_inverse_gram(jacobian, damping) @ jacobian)


@_compiled
def _inverse_gram(jacobian: np.ndarray, damping: float) -> np.ndarray:
    gram = jacobian @ jacobian.T
    for axis in range(6):
        gram[axis, axis] += damping * damping
    return _inverse(gram)


@_compiled
def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a small positive definite matrix in place, by Gauss-Jordan elimination, and return it."""
    size = len(matrix)
    for pivot in range(size):
        scale, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1.0
        for column in range(size):
            matrix[pivot, column] *= scale
        for row in range(size):
            if row != pivot:
                factor, matrix[row, pivot] = matrix[row, pivot], 0.0
                for column in range(size):
                    matrix[row, column] -= factor * matrix[pivot, column]
    return matrix


@_compiled
def _displacement(position: np.ndarray, rotation: np.ndarray, to: np.ndarray, facing: np.ndarray) -> np.ndarray:
    result, turned = np.empty(6), turn_between(rotation, facing.copy())
    for axis in range(3):
        result[axis], result[3 + axis] = to[axis] - position[axis], turned[axis]
    return result


@_compiled
def _matrix(quaternion: np.ndarray) -> np.ndarray:
    x, y, z, w = quaternion
    s = 2 / (x * x + y * y + z * z + w * w)
    return np.array(
        (
            (1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w)),
            (s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w)),
            (s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y)),
        )
    )


@_compiled
def _multiply(matrix: np.ndarray, vector: np.ndarray, result: np.ndarray) -> None:
    for row in range(matrix.shape[0]):
        total = 0.0
        for column in range(matrix.shape[1]):
            total += matrix[row, column] * vector[column]
        result[row] = total


@_compiled
def _clip(value: float, most: float) -> float:
    return min(max(value, -most), most)
