"""The Panda's kinematics, and the controller that turns a Cartesian action into joint targets."""

import numpy as np

from vla_rl.contracts import ActionSpec
from vla_rl_sims.numba_cache import cached_jit

ACTION = ActionSpec(rate_hz=10.0, low=-1.0, high=1.0)
HOME = np.array([0.0, -0.1, 0.0, -2.35, 0.0, 2.25, np.pi / 4])
DOWN = np.diag([1.0, -1.0, -1.0])  # the tool pointing at the table, its fingers along y
FINGER_OPEN = 0.04

# Franka's modified Denavit-Hartenberg rows: (a, d, alpha). The last reaches from joint 7 to the tool.
LINKS = np.array(
    [
        [0.0, 0.333, 0.0],
        [0.0, 0.0, -np.pi / 2],
        [0.0, 0.316, np.pi / 2],
        [0.0825, 0.0, np.pi / 2],
        [-0.0825, 0.384, -np.pi / 2],
        [0.0, 0.0, np.pi / 2],
        [0.088, 0.0, np.pi / 2],
        [0.0, 0.107 + 0.1034, 0.0],
    ]
)
HAND_TURN = -np.pi / 4
WORKSPACE = np.array([[0.25, -0.35, 0.005], [0.72, 0.35, 0.45]])  # keeps the arm itself off the table
MARGIN = 0.1  # radians between a joint's target and its stop, for the servo's overshoot
LEASH = 0.5  # radians by which the orientation goal may lead the tool
HOMING, DAMPING, ITERATIONS = 0.1, 1e-4, 2  # of the inverse kinematics, per action

_compiled = cached_jit()


@_compiled
def tool_pose(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tool's position `[3]`, rotation `[3, 3]` and Jacobian `[6, 7]` in the base frame."""
    position, rotation = np.zeros(3), np.eye(3)
    origins, jacobian = np.empty((7, 3)), np.empty((6, 7))
    for link in range(8):
        a, d, alpha = LINKS[link]
        angle = joints[link] if link < 7 else HAND_TURN
        cos_alpha, sin_alpha, cos, sin = np.cos(alpha), np.sin(alpha), np.cos(angle), np.sin(angle)
        for row in range(3):
            x, y, z = rotation[row, 0], rotation[row, 1], rotation[row, 2]
            y, z = cos_alpha * y + sin_alpha * z, cos_alpha * z - sin_alpha * y
            position[row] += a * x + d * z
            rotation[row, 0], rotation[row, 1], rotation[row, 2] = cos * x + sin * y, cos * y - sin * x, z
        if link < 7:
            origins[link], jacobian[3:, link] = position, rotation[:, 2]
    for link in range(7):
        for row in range(3):
            i, j = (row + 1) % 3, (row + 2) % 3
            jacobian[row, link] = jacobian[3 + i, link] * (position[j] - origins[link, j])
            jacobian[row, link] -= jacobian[3 + j, link] * (position[i] - origins[link, i])
    return position, rotation, jacobian


@_compiled
def turn(vector: np.ndarray) -> np.ndarray:
    """Return the rotation matrix of a rotation vector (Rodrigues' formula)."""
    angle = np.sqrt((vector * vector).sum())
    x, y, z = vector / max(angle, 1e-12)
    skew = np.array(((0.0, -z, y), (z, 0.0, -x), (-y, x, 0.0)))
    return np.eye(3) + np.sin(angle) * skew + (1 - np.cos(angle)) * (skew @ skew)


@_compiled
def turn_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the base-frame rotation vector from `start` to `end`, which must be less than half a turn apart."""
    m = end @ start.T
    axis = np.array((m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1])) / 2
    sine = np.sqrt((axis * axis).sum())
    return axis * np.arctan2(sine, (m[0, 0] + m[1, 1] + m[2, 2] - 1) / 2) / max(sine, 1e-12)


@_compiled
def solve_joints(
    start: np.ndarray, position: np.ndarray, rotation: np.ndarray, limits: np.ndarray, iterations: int
) -> np.ndarray:
    """Return joint angles `[7]` within `limits` for a tool pose, by damped least squares with a pull to `HOME`."""
    joints = start.copy()
    for _ in range(iterations):
        now, facing, jacobian = tool_pose(joints)
        error = np.concatenate((position - now, turn_between(facing, rotation)))
        homeward = HOMING * (HOME - joints)
        weights = np.linalg.solve(jacobian @ jacobian.T + DAMPING * np.eye(6), error - jacobian @ homeward)
        joints += homeward + jacobian.T @ weights
        joints = np.minimum(np.maximum(joints, limits[:7, 0] + MARGIN), limits[:7, 1] - MARGIN)
    return joints


_METRES, _RADIANS = ACTION.metres_per_unit, ACTION.radians_per_unit


@_compiled
def control(
    action: np.ndarray, qpos: np.ndarray, limits: np.ndarray, goal_rotation: np.ndarray, ctrl: np.ndarray
) -> None:
    """Write the servo targets for `action` into `ctrl`.

    The translation is relative to the measured tool. The rotation accumulates in `goal_rotation`, so
    that a zero rotation holds the orientation instead of letting it drift.
    """
    position, rotation, _ = tool_pose(qpos[:7])
    delta = action.astype(np.float64)
    goal = np.minimum(np.maximum(position + _METRES * delta[:3], WORKSPACE[0]), WORKSPACE[1])
    lead = turn_between(rotation, turn(_RADIANS * delta[3:6]) @ goal_rotation)
    goal_rotation[:] = turn(lead * LEASH / max(np.sqrt((lead * lead).sum()), LEASH)) @ rotation
    ctrl[:7] = solve_joints(qpos[:7], goal, goal_rotation, limits, ITERATIONS)
    ctrl[7:9] = 0.0 if action[6] > 0 else FINGER_OPEN
