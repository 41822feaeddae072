"""A loaded task, which the slots of a process take turns in, and the tasks that a process keeps."""

from collections.abc import Callable, Hashable
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.cameras import FastCameras, OpenGLCameras, Optics, make_cameras
from vla_rl_sims.osc.compiler import release_memory
from vla_rl_sims.osc.library import Simulation


class Scene:
    """One model, `MjData` and upload for any number of slots. A slot's own state is a few kilobytes."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        data = simulation.data
        self._live = [data.qpos, data.qvel, data.qacc_warmstart, data.ctrl, *simulation.edited]
        self._posed = mujoco.MjData(simulation.model)
        self._cameras: dict[Optics, FastCameras | OpenGLCameras] = {}
        self._present: object | None = None
        self._absent: dict[object, tuple[float, float, list[np.ndarray]]] = {}

    @property
    def in_use(self) -> bool:
        return self._present is not None or bool(self._absent)

    def enter(self, slot: object) -> Simulation:
        """The simulation as `slot` left it."""
        if slot is not self._present:
            data, statistics = self._simulation.data, self._simulation.model.stat
            if self._present is not None:
                self._absent[self._present] = data.time, statistics.meaninertia, [each.copy() for each in self._live]
            if slot in self._absent:
                data.time, statistics.meaninertia, saved = self._absent.pop(slot)
                for live, values in zip(self._live, saved, strict=True):
                    live[:] = values
            self._present = slot
        return self._simulation

    def leave(self, slot: object) -> None:
        self._absent.pop(slot, None)
        if slot is self._present:
            self._present = None

    def pose(self, slot: object, qpos: np.ndarray) -> Any:
        """An `MjData` with the poses that follow from `qpos`, valid until the next call. The physics is untouched."""
        model = self.enter(slot).model
        self._posed.qpos[:] = qpos
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(model, self._posed)
        return self._posed

    def cameras(self, optics: Optics) -> FastCameras | OpenGLCameras:
        if optics not in self._cameras:
            self._cameras[optics] = make_cameras(self._simulation.model, optics)
            release_memory()
        return self._cameras[optics]

    def close(self) -> None:
        while self._cameras:
            self._cameras.popitem()[1].close()


class Shelf:
    """The scenes of a process. Those with an episode in them always stay."""

    def __init__(self) -> None:
        self._scenes: dict[Hashable, Scene] = {}  # the least recently used comes first
        self._slots: set[object] = set()

    def __len__(self) -> int:
        return len(self._scenes)

    def take(self, slot: object, key: Hashable, build: Callable[[], Simulation], kept: int) -> Scene:
        """The scene called `key`, with idle ones dropped until at most `kept` are loaded."""
        self._slots.add(slot)
        scene = self._scenes.pop(key, None)
        self._keep(kept - 1)
        if scene is None:
            scene = Scene(build())
            release_memory()
        self._scenes[key] = scene
        scene.enter(slot)
        return scene

    def forget(self, slot: object) -> None:
        """The last slot to close takes every scene with it."""
        self._slots.discard(slot)
        if not self._slots:
            self._keep(0)

    def _keep(self, count: int) -> None:
        dropped = [key for key, scene in self._scenes.items() if not scene.in_use][: max(len(self) - count, 0)]
        for key in dropped:
            self._scenes.pop(key).close()
        if dropped:
            release_memory()


SHELF = Shelf()
