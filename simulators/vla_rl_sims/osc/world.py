"""One slot of a robosuite task."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import Episode, Verdict, World
from vla_rl_sims.osc.cameras import Optics
from vla_rl_sims.osc.controller import Controller
from vla_rl_sims.osc.library import Seed, Simulation
from vla_rl_sims.osc.loop import FINGERS, SUBSTEPS, Sample
from vla_rl_sims.osc.scene import SHELF, Scene
from vla_rl_sims.osc.torques import JOINTS


@dataclass
class Running:
    episode: Episode
    controller: Controller
    sample: Sample
    frames: dict[str, np.ndarray] | None = None  # of `sample`, once drawn


class OscWorld(World):
    film_every = 10
    sampled_step = SUBSTEPS
    """The physics step of an action after which robosuite samples its observations."""

    def __init__(self, optics: Optics, exact: bool, kept_tasks: int) -> None:
        self._optics, self._exact, self._kept_tasks = optics, exact, kept_tasks
        self._scene: Scene | None = None
        self._running: Running | None = None

    @abstractmethod
    def _key(self, episode: Episode) -> Hashable:
        """What tells the episode's model from all others in the process."""

    @abstractmethod
    def _build(self, episode: Episode) -> Simulation: ...

    @property
    def simulation(self) -> Simulation:
        """The task in this slot's state, until another slot of the process uses it."""
        return self._current_scene().enter(self)

    @property
    def running(self) -> Running:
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
            running.frames = self._current_scene().looks.draw(self.simulation.model, self.posed())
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
        """An `MjData` with the poses of the last observation, valid until any slot next asks."""
        return self._current_scene().pose(self, self.running.sample.before)

    def finish(self) -> None:
        SHELF.release(self)

    def close(self) -> None:
        self._leave()
        SHELF.forget(self)

    def _sample_layout(self, episode: Episode, seed: Seed) -> np.ndarray:
        """The first part of a reset. Returns the sampled state, which `_begin` takes, or another."""
        self._leave()
        self._scene = self._load(episode)
        return self.simulation.sample_layout(seed, self._exact)

    def _load(self, episode: Episode) -> Scene:
        return SHELF.take(self, self._key(episode), self._optics, lambda: self._build(episode), self._kept_tasks)

    def _begin(self, episode: Episode, state: np.ndarray) -> None:
        simulation = self.simulation
        controller = simulation.loop.new_controller()
        simulation.load(state)
        qpos = simulation.data.qpos.copy()
        self._running = Running(episode, controller, Sample(qpos, qpos))

    def _advance(self, action: np.ndarray) -> bool:
        """False if the physics diverged. The last sound observation then stays."""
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

    def _current_scene(self) -> Scene:
        if self._scene is None:
            raise ValueError("This world has no episode; reset it first.")
        return self._scene
