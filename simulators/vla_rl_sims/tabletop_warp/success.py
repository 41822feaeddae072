"""The success tests of `tabletop.suites` as kernels, with the same thresholds."""

import mujoco_warp as mjw
import warp as wp

from vla_rl_sims.tabletop import suites
from vla_rl_sims.tabletop.suites import CUBE_HALF, ROBOT_JOINTS, SUITES, Insert, PickPlace, Reach, Stack

wp.set_module_options({"enable_backward": False})

_REACH, _PICK_PLACE, _STACK, _INSERT = range(4)
_TESTS = {Reach: _REACH, PickPlace: _PICK_PLACE, Stack: _STACK, Insert: _INSERT}


class Judge:
    """`roles` `[N]` holds each world's entry of `Suite.roles`. `launch` fills `success` `[N]`."""

    def __init__(self, suite: str, model: mjw.Model, data: mjw.Data) -> None:
        self._test, self._model, self._data = _TESTS[type(SUITES[suite])], model, data
        self.roles = wp.zeros(data.nworld, dtype=wp.vec2i)
        self.success = wp.zeros(data.nworld, dtype=wp.bool)
        self._touched = wp.zeros(data.nworld, dtype=int)

    def launch(self) -> None:
        """Needs the tool's pose to be up to date, and the contacts of the latest physics step."""
        m, d = self._model, self._data
        self._touched.zero_()
        contacts = [d.nacon, d.contact.worldid, d.contact.geom, m.geom_bodyid, m.body_rootid, m.jnt_bodyid]
        wp.launch(_find_touches, d.naconmax, [*contacts, self.roles], [self._touched])
        scene = [d.qpos, d.qvel, d.mocap_pos, d.site_xpos, self._touched]
        wp.launch(_judge, d.nworld, [self._test, self.roles, *scene], [self.success])


@wp.kernel
def _find_touches(
    count: wp.array[int],
    worlds: wp.array[int],
    pairs: wp.array[wp.vec2i],
    geom_bodies: wp.array[int],
    body_roots: wp.array[int],
    joint_bodies: wp.array[int],
    roles: wp.array[wp.vec2i],
    touched: wp.array[int],
) -> None:
    """Whether the robot touches the named object. All worlds share one list of contacts."""
    contact = wp.tid()
    if contact >= count[0]:
        return
    world, pair = worlds[contact], pairs[contact]
    thing = joint_bodies[ROBOT_JOINTS + roles[world][0]]
    for side in range(2):
        if geom_bodies[pair[side]] == thing and body_roots[geom_bodies[pair[1 - side]]] == joint_bodies[0]:
            touched[world] = 1


@wp.func
def _three(values: wp.array[float], first: int) -> wp.vec3:
    return wp.vec3(values[first], values[first + 1], values[first + 2])


@wp.func
def _apart(a: wp.vec3, b: wp.vec3) -> float:
    """Seen from above."""
    return wp.length(wp.vec2(a[0] - b[0], a[1] - b[1]))


@wp.kernel
def _judge(
    test: int,
    roles: wp.array[wp.vec2i],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    places: wp.array2d[wp.vec3],
    sites: wp.array2d[wp.vec3],
    touched: wp.array[int],
    success: wp.array[wp.bool],
) -> None:
    world = wp.tid()
    thing, goal = roles[world][0], roles[world][1]
    pose, velocity = ROBOT_JOINTS + 7 * thing, ROBOT_JOINTS + 6 * thing
    position = _three(qpos[world], pose)
    if test == _REACH:
        success[world] = wp.length(sites[world, 0] - position - wp.vec3(0.0, 0.0, Reach.HOVER)) < Reach.TOLERANCE
    elif test == _INSERT:
        turn = wp.normalize(wp.quaternion(_three(qpos[world], pose + 4), qpos[world, pose + 3]))
        tip = position - wp.quat_rotate(turn, wp.vec3(0.0, 0.0, Insert.LENGTH))
        success[world] = tip[2] < Insert.SEATED and _apart(tip, places[world, goal]) < Insert.HOLE
    else:
        if test == _PICK_PLACE:
            over, rise = _apart(position, places[world, goal]) <= PickPlace.TOLERANCE, position[2] - CUBE_HALF
        else:
            base = _three(qpos[world], ROBOT_JOINTS + 7 * goal)
            over, rise = _apart(position, base) <= Stack.TOLERANCE, position[2] - Stack.HEIGHT
        speed, spin = wp.max(wp.abs(_three(qvel[world], velocity))), wp.max(wp.abs(_three(qvel[world], velocity + 3)))
        rests = wp.abs(rise) <= suites.REST_HEIGHT and speed <= suites.REST_SPEED and spin <= suites.REST_SPIN
        success[world] = over and rests and touched[world] == 0
