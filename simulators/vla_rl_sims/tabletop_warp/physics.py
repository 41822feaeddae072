"""Many copies of a tabletop scene in MuJoCo Warp, stepped by recorded graphs, with their success tests as kernels."""

import copy
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl.contracts import require
from vla_rl_sims.tabletop import panda, suites
from vla_rl_sims.tabletop.suites import CUBE_HALF, ROBOT_JOINTS, Insert, PickPlace, Reach, Stack
from vla_rl_sims.tabletop.world import TabletopWorld
from vla_rl_sims.tabletop_warp.control import control
from vla_rl_sims.tabletop_warp.device import record

CONTACTS, CONSTRAINTS = 64, 256  # room per world. Contacts are pooled, and each takes four constraints.

VARIED = (
    *("cam_pos", "cam_quat", "geom_friction"),
    *("body_mass", "body_subtreemass", "body_inertia", "body_invweight0", "dof_invweight0"),
)
"""The fields of the model that a variation changes, besides colours and lights."""

_STATE = ("time", "qpos", "qvel", "ctrl", "qacc_warmstart", "mocap_pos", "mocap_quat")
_HARMLESS = mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS  # the C engine goes on after these too

wp.set_module_options({"enable_backward": False})

_REACH, _PICK_PLACE, _STACK, _INSERT = range(4)
_TESTS = {"reach": _REACH, "pick_place": _PICK_PLACE, "stack": _STACK, "insert": _INSERT}


class Physics:
    """`size` copies of the scene of `host`, which is at an episode's start. Call it with its device current."""

    def __init__(self, suite: str, host: TabletopWorld, size: int) -> None:
        model = copy.copy(host.model)
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD)  # boxes collide by formula, not by search
        self.model = mjw.put_model(model, batch_sizes=dict.fromkeys(VARIED, size))
        self.model.opt.warn_overflow = 0  # `faults` reports them
        self.data = mjw.put_data(model, host.data, nworld=size, nconmax=CONTACTS, njmax=CONSTRAINTS)
        self.success_test = SuccessTest(suite, self.model, self.data)
        self.goal_rotations = wp.array(np.tile(host.goal_rotation, (size, 1, 1)), dtype=wp.mat33)
        self._delays, self._countdown = wp.zeros(size, dtype=int), wp.zeros(size, dtype=int)
        self._actions, self._substeps = wp.zeros((size, panda.ACTION.size), dtype=float), host.substeps
        self._step, self._finish = record(self._launch_step), record(self._launch_finish)

    def persistent_arrays(self) -> list[wp.array]:
        """Return every array that carries over from one action to the next."""
        return _fields(self.model, self.data, self.goal_rotations, self._delays)

    def start_of(self, host: TabletopWorld) -> list[np.ndarray]:
        """Return what a world's rows of `persistent_arrays` must hold to start as `host` does. They are not copies."""
        require(host.delay <= self._substeps, "delay_s", host.variation.delay_s, "at most 0.1 in sim=tabletop_warp")
        return _fields(host.model, host.data, host.goal_rotation, host.delay)

    def act(self, actions: np.ndarray) -> np.ndarray:
        """Execute `actions` `[N, 7]`. Returns each world's success `[N]`, the only copy from the device."""
        self._actions.assign(np.ascontiguousarray(actions, np.float32))
        self.data.overflow.zero_()
        wp.copy(self._countdown, self._delays)
        for _ in range(self._substeps):
            wp.capture_launch(self._step)
        wp.capture_launch(self._finish)
        return self.success_test.success.numpy().copy()

    def faults(self) -> np.ndarray:
        """Return the latest action's `OverflowType` flags `[N]`, which include accelerations that are not finite."""
        return self.data.overflow.numpy() & ~int(_HARMLESS)

    def _launch_step(self) -> None:
        self._launch_control()
        mjw.step(self.model, self.data)

    def _launch_finish(self) -> None:
        self._launch_control()  # for a delay of a whole action
        self.launch_poses()
        self.success_test.launch()

    def _launch_control(self) -> None:
        inputs = [self._actions, self._countdown, self.data.qpos, self.model.jnt_range]
        wp.launch(control, self.data.nworld, inputs, [self.goal_rotations, self.data.ctrl])

    def launch_poses(self) -> None:
        """Recompute the poses, which a step leaves behind the joints."""
        mjw.kinematics(self.model, self.data)
        mjw.camlight(self.model, self.data)


def _fields(model: Any, data: Any, *others: Any) -> list[Any]:
    """Return the persistent arrays of either engine, since both name them alike."""
    return [*(getattr(model, name) for name in VARIED), *(getattr(data, name) for name in _STATE), *others]


class SuccessTest:
    """The tests of `tabletop.suites`, with the same thresholds. `roles` `[N]` has each world's `Suite.roles`."""

    def __init__(self, suite: str, model: mjw.Model, data: mjw.Data) -> None:
        self._test, self._model, self._data = _TESTS[suite], model, data
        self.roles = wp.zeros(data.nworld, dtype=wp.vec2i)
        self.success = wp.zeros(data.nworld, dtype=wp.bool)
        self._touched = wp.zeros(data.nworld, dtype=int)

    def launch(self) -> None:
        """Fill `success` `[N]`. The tool's pose must be up to date, and the contacts those of the last physics step."""
        m, d = self._model, self._data
        self._touched.zero_()
        contacts = [d.nacon, d.contact.worldid, d.contact.geom, m.geom_bodyid, m.body_rootid, m.jnt_bodyid]
        wp.launch(_find_touches, d.naconmax, [*contacts, self.roles], [self._touched])
        scene = [d.qpos, d.qvel, d.mocap_pos, d.site_xpos, self._touched]
        wp.launch(_test_success, d.nworld, [self._test, self.roles, *scene], [self.success])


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
    """Mark the worlds in which the robot touches the named object. All worlds share one list of contacts."""
    contact = wp.tid()
    if contact >= count[0]:
        return
    world, pair = worlds[contact], pairs[contact]
    prop = joint_bodies[ROBOT_JOINTS + roles[world][0]]
    for side in range(2):
        if geom_bodies[pair[side]] == prop and body_roots[geom_bodies[pair[1 - side]]] == joint_bodies[0]:
            touched[world] = 1


@wp.func
def _three(values: wp.array[float], first: int) -> wp.vec3:
    return wp.vec3(values[first], values[first + 1], values[first + 2])


@wp.func
def _apart(a: wp.vec3, b: wp.vec3) -> float:
    """Return the horizontal distance between two points."""
    return wp.length(wp.vec2(a[0] - b[0], a[1] - b[1]))


@wp.kernel
def _test_success(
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
    prop, goal = roles[world][0], roles[world][1]
    pose, velocity = ROBOT_JOINTS + 7 * prop, ROBOT_JOINTS + 6 * prop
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
