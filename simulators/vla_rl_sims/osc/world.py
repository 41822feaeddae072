"""One slot of a robosuite task, and the loaded tasks that the slots of a process share."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from vla_rl.contracts import Episode, Verdict, World
from vla_rl_sims.osc.cameras import CameraSettings, SceneVisuals
from vla_rl_sims.osc.controller import JOINTS, OscController
from vla_rl_sims.osc.loop import FINGERS, SUBSTEPS, JointSample
from vla_rl_sims.osc.simulation import RobosuiteSimulation, Seed


@dataclass
class EpisodeState:
    episode: Episode
    controller: OscController
    sample: JointSample
    frames: dict[str, np.ndarray] | None = None  # of `sample`, once drawn


class SharedScene:
    """One model and `MjData` that any number of slots take turns in. A slot's own state is a few kilobytes."""

    def __init__(self, simulation: RobosuiteSimulation, visuals: SceneVisuals) -> None:
        self._simulation, self.visuals = simulation, visuals
        visuals.add_mesh_data(simulation.model)
        data = simulation.data
        self._live = [data.qpos, data.qvel, data.qacc_warmstart, data.ctrl, *simulation.edited]
        self._posed_data = mujoco.MjData(simulation.model)
        self._occupant: object | None = None
        self._saved: dict[object, tuple[float, float, list[np.ndarray]]] = {}

    def enter(self, slot: object) -> RobosuiteSimulation:
        """Save the present slot's state, and return the simulation as `slot` left it."""
        if slot is not self._occupant:
            data, statistics = self._simulation.data, self._simulation.model.stat
            if self._occupant is not None:
                self._saved[self._occupant] = data.time, statistics.meaninertia, [each.copy() for each in self._live]
            if slot in self._saved:
                data.time, statistics.meaninertia, saved = self._saved.pop(slot)
                for live, values in zip(self._live, saved, strict=True):
                    live[:] = values
            self._occupant = slot
        return self._simulation

    def leave(self, slot: object) -> None:
        self._saved.pop(slot, None)
        if slot is self._occupant:
            self._occupant = None

    def pose(self, slot: object, qpos: np.ndarray) -> Any:
        """Return an `MjData` with the poses of `qpos`, valid until the next call. The physics does not change."""
        model = self.enter(slot).model
        self._posed_data.qpos[:] = qpos
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(model, self._posed_data)
        return self._posed_data


class SceneCache:
    """The loaded tasks of a process. Those that share visuals count as one, and stay while an episode uses them."""

    def __init__(self) -> None:
        self._scenes: dict[Hashable, SharedScene] = {}
        self._visuals: dict[tuple[str, CameraSettings], SceneVisuals] = {}  # the least recently used comes first
        self._playing: dict[object, SceneVisuals | None] = {}  # by slot

    def take(
        self, slot: object, task: Hashable, cameras: CameraSettings, build: Callable[[], RobosuiteSimulation], kept: int
    ) -> SharedScene:
        """Return the scene of `task` for `slot`. Idle scenes are dropped until at most `kept` remain."""
        self.release(slot)
        scene = self._scenes.get((task, cameras))
        simulation = scene.enter(slot) if scene else build()
        visuals = self._visuals.pop((simulation.xml, cameras), None) or SceneVisuals(simulation.xml, cameras)
        self._evict_to(kept - 1)
        self._visuals[simulation.xml, cameras] = self._playing[slot] = visuals
        self._scenes[task, cameras] = scene = scene or SharedScene(simulation, visuals)
        return scene

    def release(self, slot: object) -> None:
        """Note that the episode of `slot` is over, so that its scene may be dropped."""
        self._playing[slot] = None

    def forget(self, slot: object) -> None:
        """Remove `slot`. When the last slot is removed, every scene is dropped."""
        self._playing.pop(slot, None)
        if not self._playing:
            self._evict_to(0)

    def _evict_to(self, count: int) -> None:
        idle = [key for key, visuals in self._visuals.items() if visuals not in self._playing.values()]
        for key in idle[: max(len(self._visuals) - count, 0)]:
            dropped = self._visuals.pop(key)
            self._scenes = {task: scene for task, scene in self._scenes.items() if scene.visuals is not dropped}
            dropped.close()


SCENE_CACHE = SceneCache()


class OscWorld(World):
    film_every = 10
    sampled_step = SUBSTEPS
    """The physics step of an action after which robosuite samples its observations."""

    def __init__(self, cameras: CameraSettings, exact: bool, kept_tasks: int) -> None:
        self._cameras, self._exact, self._kept_tasks = cameras, exact, kept_tasks
        self._scene: SharedScene | None = None
        self._running: EpisodeState | None = None

    @abstractmethod
    def _key(self, episode: Episode) -> Hashable:
        """Return what tells the episode's model from all others in the process."""

    @abstractmethod
    def _build(self, episode: Episode) -> RobosuiteSimulation: ...

    @property
    def simulation(self) -> RobosuiteSimulation:
        """The task in this slot's state. It is valid until another slot of the process uses it."""
        return self._current_scene().enter(self)

    @property
    def running(self) -> EpisodeState:
        if self._running is None:
            raise ValueError("This world has no episode; reset it first.")
        return self._running

    def act(self, action: np.ndarray) -> Verdict:
        if not self._advance(action):
            return Verdict.DIVERGED
        return Verdict(self.simulation.solved())

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        running = self.running
        if running.frames is None:
            running.frames = self._current_scene().visuals.draw(self.simulation.model, self.posed())
        return running.frames, self.robot_state()

    def robot_state(self) -> dict[str, np.ndarray]:
        simulation, posed, joints = self.simulation, self.posed(), self.running.sample.after
        return {
            "eef_pos": posed.site_xpos[simulation.tool].copy(),
            "eef_quat": posed.xquat[simulation.hand, [1, 2, 3, 0]],
            "finger_pos": joints[FINGERS].copy(),
            "joint_pos": joints[:JOINTS].copy(),
        }

    def posed(self) -> Any:
        """Return an `MjData` with the poses of the last observation. It is valid until any slot calls this again."""
        return self._current_scene().pose(self, self.running.sample.before)

    def finish(self) -> None:
        SCENE_CACHE.release(self)

    def close(self) -> None:
        self._leave()
        SCENE_CACHE.forget(self)

    def _sample_layout(self, episode: Episode, seed: Seed) -> np.ndarray:
        """Load the episode's task and sample a state. To finish the reset, pass that state or another to `_begin`."""
        self._leave()
        self._scene = self._load(episode)
        return self.simulation.sample_layout(seed, self._exact)

    def _load(self, episode: Episode) -> SharedScene:
        return SCENE_CACHE.take(self, self._key(episode), self._cameras, lambda: self._build(episode), self._kept_tasks)

    def _begin(self, episode: Episode, state: np.ndarray) -> None:
        simulation = self.simulation
        controller = simulation.loop.new_controller()
        simulation.load(state)
        qpos = simulation.data.qpos.copy()
        self._running = EpisodeState(episode, controller, JointSample(qpos, qpos))

    def _advance(self, action: np.ndarray) -> bool:
        """Execute `action`. Returns False if the physics diverged, and then keeps the previous observation."""
        simulation, running = self.simulation, self.running
        simulation.begin_action()
        sample = simulation.loop.run(running.controller, action, self._exact, self.sampled_step)
        if sample is not None:
            running.sample, running.frames = sample, None
        return sample is not None

    def _leave(self) -> None:
        if self._scene is not None:
            self._scene.leave(self)
        self._scene = self._running = None

    def _current_scene(self) -> SharedScene:
        if self._scene is None:
            raise ValueError("This world has no episode; reset it first.")
        return self._scene
