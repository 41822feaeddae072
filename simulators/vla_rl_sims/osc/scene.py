"""A loaded task, which the slots of a process take turns in, and the tasks that a process keeps."""

from collections.abc import Callable, Hashable
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.cameras import Optics
from vla_rl_sims.osc.library import Simulation
from vla_rl_sims.osc.looks import Looks


class Scene:
    """One model and `MjData` for any number of slots. A slot's own state is a few kilobytes."""

    def __init__(self, simulation: Simulation, looks: Looks) -> None:
        self._simulation, self.looks = simulation, looks
        looks.dress(simulation.model)
        data = simulation.data
        self._live = [data.qpos, data.qvel, data.qacc_warmstart, data.ctrl, *simulation.edited]
        self._posed = mujoco.MjData(simulation.model)
        self._present: object | None = None
        self._absent: dict[object, tuple[float, float, list[np.ndarray]]] = {}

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


class Shelf:
    """The tasks of a process. Those that share their looks count as one, and stay while an episode runs in them."""

    def __init__(self) -> None:
        self._scenes: dict[Hashable, Scene] = {}
        self._looks: dict[tuple[str, Optics], Looks] = {}  # the least recently used comes first
        self._playing: dict[object, Looks | None] = {}  # by slot

    def take(self, slot: object, task: Hashable, optics: Optics, build: Callable[[], Simulation], kept: int) -> Scene:
        """The scene of `task`, with idle looks and their tasks dropped until at most `kept` looks are loaded."""
        self.release(slot)
        scene = self._scenes.get((task, optics))
        simulation = scene.enter(slot) if scene else build()
        looks = self._looks.pop((simulation.xml, optics), None) or Looks(simulation.xml, optics)
        self._keep(kept - 1)
        self._looks[simulation.xml, optics] = self._playing[slot] = looks
        self._scenes[task, optics] = scene = scene or Scene(simulation, looks)
        return scene

    def release(self, slot: object) -> None:
        """Its episode is over."""
        self._playing[slot] = None

    def forget(self, slot: object) -> None:
        """The last slot to close takes every scene with it."""
        self._playing.pop(slot, None)
        if not self._playing:
            self._keep(0)

    def _keep(self, count: int) -> None:
        idle = [key for key, looks in self._looks.items() if looks not in self._playing.values()]
        for key in idle[: max(len(self._looks) - count, 0)]:
            dropped = self._looks.pop(key)
            self._scenes = {task: scene for task, scene in self._scenes.items() if scene.looks is not dropped}
            dropped.close()


SHELF = Shelf()
