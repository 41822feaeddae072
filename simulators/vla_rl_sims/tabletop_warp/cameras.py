"""The built-in ray caster as a kernel: a thread per pixel, with each world's own colours, light and noise."""

from collections.abc import Sequence

import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl.contracts import Array
from vla_rl_sims.rendering.shapes import MISS, PLANE
from vla_rl_sims.tabletop.settings import CAMERAS
from vla_rl_sims.tabletop.world import TabletopWorld
from vla_rl_sims.tabletop_warp.device import new_frames
from vla_rl_sims.tabletop_warp.shapes import intersect

wp.set_module_options({"enable_backward": False})

_BACKGROUND, _AMBIENT, _HEADLIGHT, _LAMP, _TO_LAMP, _COLOURS = range(6)  # the places in a world's looks


@wp.struct
class _Scene:
    visible: wp.array[int]
    kinds: wp.array[int]
    sizes: wp.array2d[wp.vec3]  # the same in every world, as are
    radii: wp.array2d[float]  # those of the bounding spheres
    positions: wp.array2d[wp.vec3]
    turns: wp.array2d[wp.quat]  # in MuJoCo's order, wxyz
    eyes: wp.array2d[wp.vec3]
    views: wp.array2d[wp.mat33]
    looks: wp.array2d[wp.vec3]
    near: float


def looks_of(world: TabletopWorld) -> np.ndarray:
    """A row of `Cameras.looks`. The tabletop has one directional lamp, fixed to the world."""
    lighting = world.renderer.lighting
    lights = lighting.background, lighting.ambient, lighting.headlight, lighting.diffuse[0], -world.model.light_dir[0]
    return np.concatenate([lights, lighting.colours[:, :3]])


class Cameras:
    def __init__(self, stage: TabletopWorld, model: mjw.Model, data: mjw.Data, size: int) -> None:
        self.looks = wp.zeros((data.nworld, len(looks_of(stage))), dtype=wp.vec3)
        self._size, self._ids = size, {role: stage.model.camera(role).id for role in CAMERAS}
        self._focals = {role: stage.renderer.focal(camera, size) for role, camera in self._ids.items()}
        self._scene = scene = _Scene()
        scene.visible, scene.near = wp.array(stage.renderer.visible.astype(np.int32)), stage.renderer.near
        scene.kinds, scene.sizes, scene.radii = model.geom_type, model.geom_size, model.geom_rbound
        scene.positions, scene.turns = data.geom_xpos, data.geom_xquat
        scene.eyes, scene.views, scene.looks = data.cam_xpos, data.cam_xmat, self.looks

    def draw(self, role: str, worlds: Sequence[int], noise: Sequence[float], seeds: Sequence[int]) -> Array:
        """Upright uint8 RGB `[B, H, W, 3]`. `noise` is each frame's standard deviation, in levels."""
        rows = [
            wp.array(np.array(worlds, np.int32)),
            wp.array(np.array(noise, np.float32)),
            wp.array(np.array([seed % 2**31 for seed in seeds], np.int32)),
        ]
        inputs, pixels = [self._scene, self._ids[role], self._focals[role], *rows], (len(worlds), *[self._size] * 2)
        return new_frames((*pixels, 3), self.looks.device, lambda frames: wp.launch(_draw, pixels, inputs, [frames]))


@wp.func
def _trace(scene: _Scene, world: int, eye: wp.vec3, ray: wp.vec3) -> tuple[int, wp.vec3]:
    """The nearest geom or -1, and its normal. The ray's length makes `t` the depth."""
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
    view, looks, middle = scene.views[world, camera], scene.looks[world], 0.5 * float(size - 1)
    ray = view @ wp.vec3((float(x) - middle) / focal, (middle - float(y)) / focal, -1.0)
    geom, normal = _trace(scene, world, scene.eyes[world, camera], ray)
    colour = looks[_BACKGROUND]
    if geom >= 0:
        light = looks[_AMBIENT] + looks[_HEADLIGHT] * wp.max((normal @ view)[2], 0.0)
        light += looks[_LAMP] * wp.max(wp.dot(normal, looks[_TO_LAMP]), 0.0)
        colour = wp.cw_mul(looks[_COLOURS + geom], light)
    stream = wp.rand_init(seeds[row], y * size + x)
    for channel in range(3):
        level = wp.floor(wp.min(colour[channel], 1.0) * 255.0 + 0.5)
        if noise[row] > 0.0:
            level = wp.clamp(level + noise[row] * wp.randn(stream) + 0.5, 0.0, 255.0)
        frames[row, y, x, channel] = wp.uint8(level)
