"""One LIBERO slot."""

import gc
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vla_rl.contracts import Episode, World
from vla_rl_sims.libero.cameras import Cameras
from vla_rl_sims.libero.library import Simulation
from vla_rl_sims.libero.protocol import CAMERAS, SETTLING_ACTION, SETTLING_STEPS, Start
from vla_rl_sims.libero.suites import bddl_file


@dataclass(frozen=True)
class _Scene:
    bddl: Path
    simulation: Simulation
    cameras: Cameras


class LiberoWorld(World):
    """Keeps the scene of its latest task: another episode of it is cheap, and another task takes seconds."""

    film_every = 10

    def __init__(self, assets: Path, backend: str, image_size: int, train_on_test_states: bool) -> None:
        self._assets, self._backend, self._image_size = assets, backend, image_size
        self._train_on_test_states = train_on_test_states
        self._scene: _Scene | None = None
        self._frames: dict[str, np.ndarray] | None = None  # of the last capture, once drawn

    @property
    def simulation(self) -> Simulation:
        return self._current().simulation

    def reset(self, episode: Episode) -> None:
        start = Start.of(episode, self._train_on_test_states)
        bddl = bddl_file(episode.suite, episode.task)
        if self._scene is None or self._scene.bddl != bddl:
            self._build(bddl)
        # Fresh layouts are loaded like official ones, so that all splits share the controller's rest pose
        # and the instant within an action at which observations are sampled.
        self.simulation.load(start.state(self.simulation.sample_layout(start.seed)))
        for _ in range(SETTLING_STEPS):
            self.act(SETTLING_ACTION)

    def act(self, action: np.ndarray) -> bool:
        self._frames = None
        return self.simulation.step(action)

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        if self._frames is None:
            self._frames = self._current().cameras.draw()
        return self._frames, self.simulation.robot_state()

    def close(self) -> None:
        if self._scene is not None:
            self._scene.cameras.close()
            self._scene.simulation.close()
            self._scene = None
            gc.collect()  # robosuite's objects form cycles, which hold hundreds of MiB of model

    def _build(self, bddl: Path) -> None:
        self.close()
        simulation = Simulation(bddl, self._assets, self._backend)
        cameras = Cameras(simulation.model, simulation.data, CAMERAS, self._image_size, self._backend)
        simulation.on_sample(cameras.capture)
        self._scene = _Scene(bddl, simulation, cameras)

    def _current(self) -> _Scene:
        if self._scene is None:
            raise ValueError("This world has no episode; reset it first.")
        return self._scene
