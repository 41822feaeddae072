"""`rendering.raycaster` as a Warp kernel: a thread for each pixel, with each world's own colours, light and noise.

It draws the tabletop's primitives only: planes, boxes, cylinders and capsules.
"""

from collections.abc import Sequence

import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl.contracts import Array
from vla_rl_sims.rendering.raycaster import BOX, CAPSULE, MISS, PLANE
from vla_rl_sims.tabletop.variation import CAMERAS
from vla_rl_sims.tabletop.world import TabletopWorld
from vla_rl_sims.tabletop_warp.device import new_frames

wp.set_module_options({"enable_backward": False})

_BACKGROUND, _AMBIENT, _HEADLIGHT, _LAMP, _TO_LAMP, _COLOURS = range(6)  # indices into a world's appearance

_TINY = 1e-12
_UP = wp.vec3(0.0, 0.0, 1.0)


class Cameras:
    def __init__(self, host: TabletopWorld, model: mjw.Model, data: mjw.Data, size: int) -> None:
        self.appearance = wp.zeros((data.nworld, len(appearance_of(host))), dtype=wp.vec3)
        self._size, self._ids = size, {role: host.model.camera(role).id for role in CAMERAS}
        self._focals = {role: host.renderer.focal(camera, size) for role, camera in self._ids.items()}
        self._scene = scene = _Scene()
        scene.visible, scene.near = wp.array(host.renderer.visible.astype(np.int32)), host.renderer.near
        scene.kinds, scene.sizes, scene.radii = model.geom_type, model.geom_size, model.geom_rbound
        scene.positions, scene.turns = data.geom_xpos, data.geom_xquat
        scene.eyes, scene.views, scene.appearance = data.cam_xpos, data.cam_xmat, self.appearance

    def draw(self, role: str, worlds: Sequence[int], noise: Sequence[float], seeds: Sequence[int]) -> Array:
        """Return upright uint8 RGB `[B, H, W, 3]` of `worlds`. `noise` is each frame's deviation, in levels."""
        rows = [
            wp.array(np.array(worlds, np.int32)),
            wp.array(np.array(noise, np.float32)),
            wp.array(np.array([seed % 2**31 for seed in seeds], np.int32)),
        ]
        inputs, pixels = [self._scene, self._ids[role], self._focals[role], *rows], (len(worlds), *[self._size] * 2)
        return new_frames(
            (*pixels, 3), self.appearance.device, lambda frames: wp.launch(_draw, pixels, inputs, [frames])
        )


def appearance_of(world: TabletopWorld) -> np.ndarray:
    """Return the world's lights and colours, as a row of `Cameras.appearance`. It has one fixed directional lamp."""
    lighting = world.renderer.lighting
    lights = lighting.background, lighting.ambient, lighting.headlight, lighting.diffuse[0], -world.model.light_dir[0]
    return np.concatenate([lights, lighting.colours[:, :3]])


@wp.struct
class _Scene:
    visible: wp.array[int]
    kinds: wp.array[int]
    sizes: wp.array2d[wp.vec3]  # equal in every world, as are the radii
    radii: wp.array2d[float]  # of the bounding spheres
    positions: wp.array2d[wp.vec3]
    turns: wp.array2d[wp.quat]  # in MuJoCo's order, wxyz
    eyes: wp.array2d[wp.vec3]
    views: wp.array2d[wp.mat33]
    appearance: wp.array2d[wp.vec3]
    near: float


@wp.func
def _trace(scene: _Scene, world: int, eye: wp.vec3, ray: wp.vec3) -> tuple[int, wp.vec3]:
    """Return the nearest geom or -1, and its normal. The ray is scaled so that `t` is the depth."""
    nearest, depth, normal = int(-1), float(MISS), wp.vec3()  # noqa: RUF046, UP018 - Warp's way to declare variables
    along = wp.normalize(ray)
    for place in range(scene.visible.shape[0]):
        geom = scene.visible[place]
        kind, offset, radius = scene.kinds[geom], eye - scene.positions[world, geom], scene.radii[0, geom]
        if kind == PLANE or wp.length_sq(wp.cross(offset, along)) <= radius * radius:
            turn = scene.turns[world, geom]
            rotation = wp.quat_to_matrix(wp.quat(turn[1], turn[2], turn[3], turn[0]))
            t, outward = intersect(kind, offset @ rotation, ray @ rotation, scene.sizes[0, geom])
            if t >= scene.near and t < depth:
                nearest, depth, normal = geom, t, rotation @ outward
    return nearest, wp.normalize(normal)


@wp.kernel
def _draw(
    scene: _Scene,
    camera: int,
    focal: float,
    worlds: wp.array[int],
    noise: wp.array[float],
    seeds: wp.array[int],
    frames: wp.array4d[wp.uint8],
) -> None:
    row, y, x = wp.tid()
    world, size = worlds[row], frames.shape[1]
    view, appearance, middle = scene.views[world, camera], scene.appearance[world], 0.5 * float(size - 1)
    ray = view @ wp.vec3((float(x) - middle) / focal, (middle - float(y)) / focal, -1.0)
    geom, normal = _trace(scene, world, scene.eyes[world, camera], ray)
    colour = appearance[_BACKGROUND]
    if geom >= 0:
        light = appearance[_AMBIENT] + appearance[_HEADLIGHT] * wp.max((normal @ view)[2], 0.0)
        light += appearance[_LAMP] * wp.max(wp.dot(normal, appearance[_TO_LAMP]), 0.0)
        colour = wp.cw_mul(appearance[_COLOURS + geom], light)
    stream = wp.rand_init(seeds[row], y * size + x)
    for channel in range(3):
        level = wp.floor(wp.min(colour[channel], 1.0) * 255.0 + 0.5)
        if noise[row] > 0.0:
            level = wp.clamp(level + noise[row] * wp.randn(stream) + 0.5, 0.0, 255.0)
        frames[row, y, x, channel] = wp.uint8(level)


@wp.func
def _entry(o: wp.vec3, d: wp.vec3, radius: float) -> float:
    """Return where a ray enters a ball at the origin. Using its nearest point avoids cancellation in float32."""
    square = wp.max(wp.dot(d, d), _TINY)
    nearest = -wp.dot(o, d) / square
    room = radius * radius - wp.length_sq(o + nearest * d)
    if room < 0.0:
        return MISS
    return nearest - wp.sqrt(room / square)


@wp.func
def _plane(o: wp.vec3, d: wp.vec3, size: wp.vec3) -> tuple[float, wp.vec3]:
    if d[2] > -_TINY:
        return MISS, _UP
    t = -o[2] / d[2]
    if wp.abs(o[0] + t * d[0]) > size[0] or wp.abs(o[1] + t * d[1]) > size[1]:
        return MISS, _UP
    return t, _UP


@wp.func
def _rod(o: wp.vec3, d: wp.vec3, radius: float, half: float, round_ends: bool) -> tuple[float, wp.vec3]:
    flat_o, flat_d = wp.vec3(o[0], o[1], 0.0), wp.vec3(d[0], d[1], 0.0)
    t = _entry(flat_o, flat_d, radius)
    if t == MISS:
        return MISS, _UP
    z = wp.where(wp.length(flat_o) <= radius, o[2], o[2] + t * d[2])  # where the ray first lies within the radius
    if wp.abs(z) <= half:
        return t, flat_o + t * flat_d
    end = wp.sign(z) * half
    if round_ends:
        t = _entry(o - end * _UP, d, radius)
        return t, o - end * _UP + t * d
    if d[2] * end > -_TINY * half:
        return MISS, _UP
    t = (end - o[2]) / d[2]
    return wp.where(wp.length(flat_o + t * flat_d) > radius, MISS, t), end * _UP


@wp.func
def _box(o: wp.vec3, d: wp.vec3, size: wp.vec3) -> tuple[float, wp.vec3]:
    entries, exits = wp.vec3(), wp.vec3()
    for axis in range(3):
        inverse = 1.0 / wp.where(wp.abs(d[axis]) > _TINY, d[axis], _TINY)
        entries[axis] = -o[axis] * inverse - size[axis] * wp.abs(inverse)
        exits[axis] = -o[axis] * inverse + size[axis] * wp.abs(inverse)
    if wp.max(entries) > wp.min(exits):
        return MISS, _UP
    face, normal = int(wp.argmax(entries)), wp.vec3()
    normal[face] = -d[face]
    return entries[face], normal


@wp.func
def intersect(kind: int, o: wp.vec3, d: wp.vec3, size: wp.vec3) -> tuple[float, wp.vec3]:
    """Return the `t` at which the ray `o + t·d` enters a primitive, or `MISS`, and a normal, in the geom's frame."""
    if kind == BOX:
        return _box(o, d, size)
    if kind == PLANE:
        return _plane(o, d, size)
    return _rod(o, d, size[0], size[1], kind == CAPSULE)
