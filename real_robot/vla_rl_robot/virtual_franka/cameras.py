"""The virtual Franka's cameras. A frame notes where everything stood, and is drawn only if its pixels are read."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import mujoco
import numpy as np

from vla_rl.contracts import Episode
from vla_rl_robot.driver import Frame
from vla_rl_sims.tabletop.sensors import noise_seed, noisy_frame
from vla_rl_sims.tabletop.world import TabletopWorld


class LazyFrame(Frame):
    _draw: Callable[[], np.ndarray]

    def __init__(self, stamp: float, side: int, draw: Callable[[], np.ndarray]) -> None:
        vars(self).update(stamp=stamp, encoding="rgb8", height=side, width=side, step=3 * side, _draw=draw)

    @cached_property
    def data(self) -> bytes:
        return self._draw().tobytes()


class Cameras:
    """Of one episode's scene. They show it as it was `delay` ticks before their stamp. One thread may draw."""

    def __init__(self, world: TabletopWorld, episode: Episode, side: int, delay: int, scratch: mujoco.MjData) -> None:
        self._model, self._renderer, self._variation = world.model, world.renderer, world.variation
        self._episode, self._side, self._scratch = episode, side, scratch
        self._places = world.data.mocap_pos.copy(), world.data.mocap_quat.copy()
        self._qpos, self._count = world.data.qpos, 0
        self._history = deque([self._qpos.copy()], maxlen=delay + 1)

    def tick(self) -> None:
        self._history.append(self._qpos.copy())

    def capture(self, now: float, roles: Iterable[str]) -> dict[str, Frame]:
        self._count += 1
        seen = self._history[0], self._count
        return {role: LazyFrame(now, self._side, partial(self._draw, role, *seen)) for role in roles}

    def _draw(self, role: str, qpos: np.ndarray, count: int) -> np.ndarray:
        model, data = self._model, self._scratch
        data.qpos[:], (data.mocap_pos[:], data.mocap_quat[:]) = qpos, self._places
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        pixels = self._renderer.render(data, model.camera(role).id, self._side, self._side)
        if not self._variation.pixel_noise:
            return pixels
        return noisy_frame(pixels, self._variation, noise_seed(role, self._episode, count))
