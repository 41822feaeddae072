"""`tabletop.panda.control` as a kernel, in float32."""

from typing import Any

import warp as wp

from vla_rl_sims.tabletop import panda

wp.set_module_options({"enable_backward": False, "max_unroll": 3})  # unrolled, it is slow to compile

_Joints: Any = wp.types.vector(7, float)
_Twist: Any = wp.types.vector(6, float)
_Jacobian: Any = wp.types.matrix((6, 7), float)
_Square: Any = wp.types.matrix((6, 6), float)

_LINKS = wp.types.matrix((8, 3), float)(*panda.LINKS.ravel().tolist())
_HOME = _Joints(*panda.HOME.tolist())
_LOWEST, _HIGHEST = (wp.vec3(*corner) for corner in panda.WORKSPACE.tolist())
_METRES, _RADIANS = panda.ACTION.metres_per_unit, panda.ACTION.radians_per_unit
_LINK_COUNT = len(panda.LINKS)


@wp.func
def _turn(vector: wp.vec3) -> wp.mat33:
    return wp.quat_to_matrix(wp.quat_from_axis_angle(wp.normalize(vector), wp.length(vector)))


@wp.func
def _turn_between(start: wp.mat33, end: wp.mat33) -> wp.vec3:
    m = end @ wp.transpose(start)
    axis = wp.vec3(m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]) / 2.0
    return wp.normalize(axis) * wp.atan2(wp.length(axis), (wp.trace(m) - 1.0) / 2.0)


@wp.func
def _tool_pose(joints: _Joints) -> tuple[wp.vec3, wp.mat33, _Jacobian]:
    position, rotation = wp.vec3(), wp.identity(3, float)
    jacobian = _Jacobian()  # with each joint's origin in place of its linear part, until the tool is known
    for link in range(_LINK_COUNT):
        angle = panda.HAND_TURN
        if link < 7:
            angle = joints[link]
        rotation = rotation @ _turn(wp.vec3(_LINKS[link, 2], 0.0, 0.0))
        position += rotation @ wp.vec3(_LINKS[link, 0], 0.0, _LINKS[link, 1])
        rotation = rotation @ _turn(wp.vec3(0.0, 0.0, angle))
        if link < 7:
            for row in range(3):
                jacobian[row, link] = position[row]
                jacobian[3 + row, link] = rotation[row, 2]
    for link in range(7):
        origin = wp.vec3(jacobian[0, link], jacobian[1, link], jacobian[2, link])
        linear = wp.cross(wp.vec3(jacobian[3, link], jacobian[4, link], jacobian[5, link]), position - origin)
        for row in range(3):
            jacobian[row, link] = linear[row]
    return position, rotation, jacobian


@wp.func
def _solve(matrix: _Square, vector: _Twist) -> _Twist:
    """Solve `matrix @ x = vector` by Gauss-Jordan elimination. A positive definite matrix needs no pivoting."""
    a, b = _Square(matrix), _Twist(vector)
    for pivot in range(6):
        for row in range(6):
            if row != pivot:
                factor = a[row, pivot] / a[pivot, pivot]
                a[row] = a[row] - factor * a[pivot]
                b[row] = b[row] - factor * b[pivot]
    return wp.cw_div(b, wp.get_diag(a))


@wp.func
def _solve_joints(start: _Joints, position: wp.vec3, rotation: wp.mat33, limits: wp.array[wp.vec2]) -> _Joints:
    joints = _Joints(start)
    for _ in range(panda.ITERATIONS):
        now, facing, jacobian = _tool_pose(joints)
        move, turn = position - now, _turn_between(facing, rotation)
        error = _Twist(move[0], move[1], move[2], turn[0], turn[1], turn[2])
        homeward = panda.HOMING * (_HOME - joints)
        damped = jacobian @ wp.transpose(jacobian) + panda.DAMPING * wp.identity(6, float)
        joints += homeward + wp.transpose(jacobian) @ _solve(damped, error - jacobian @ homeward)
        for joint in range(7):
            joints[joint] = wp.clamp(joints[joint], limits[joint][0] + panda.MARGIN, limits[joint][1] - panda.MARGIN)
    return joints


@wp.kernel
def control(
    actions: wp.array2d[float],
    countdown: wp.array[int],
    qpos: wp.array2d[float],
    limits: wp.array2d[wp.vec2],
    goal_rotations: wp.array[wp.mat33],
    ctrl: wp.array2d[float],
) -> None:
    """Set the servos' targets in each world whose delay `countdown` has reached 0. It runs around each physics step."""
    world = wp.tid()
    countdown[world] = countdown[world] - 1
    if countdown[world] != -1:
        return
    action, joints = actions[world], _Joints()
    for joint in range(7):
        joints[joint] = qpos[world, joint]
    position, rotation, _jacobian = _tool_pose(joints)
    goal = wp.min(wp.max(position + _METRES * wp.vec3(action[0], action[1], action[2]), _LOWEST), _HIGHEST)
    lead = _turn_between(rotation, _turn(_RADIANS * wp.vec3(action[3], action[4], action[5])) @ goal_rotations[world])
    goal_rotations[world] = _turn(lead * panda.LEASH / wp.max(wp.length(lead), panda.LEASH)) @ rotation
    targets = _solve_joints(joints, goal, goal_rotations[world], limits[0])
    for joint in range(7):
        ctrl[world, joint] = targets[joint]
    for finger in range(7, 9):
        ctrl[world, finger] = wp.where(action[6] > 0.0, 0.0, panda.FINGER_OPEN)
