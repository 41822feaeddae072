"""One LIBERO slot."""

from collections.abc import Hashable
from pathlib import Path
from typing import cast

import numpy as np

from vla_rl.contracts import Episode, InputError, RunError
from vla_rl.contracts.episode import derive_seed
from vla_rl_sims.libero.config import LiberoConfig
from vla_rl_sims.libero.expert import EXPERT_SUITE, Expert
from vla_rl_sims.libero.library import LiberoSimulation
from vla_rl_sims.libero.protocol import SETTLING_ACTION, SETTLING_STEPS, Start
from vla_rl_sims.libero.suites import bddl_file
from vla_rl_sims.osc.cameras import Optics
from vla_rl_sims.osc.loop import SUBSTEPS
from vla_rl_sims.osc.world import OscWorld


class LiberoWorld(OscWorld):
    sampled_step = SUBSTEPS - 1  # loading a state advances robosuite's sampling clock by one physics step

    def __init__(self, config: LiberoConfig, optics: Optics, assets: Path) -> None:
        super().__init__(optics, config.physics == "exact", config.kept_tasks)
        self._config, self._assets = config, assets
        self._expert: Expert | None = None

    @property
    def simulation(self) -> LiberoSimulation:
        return cast(LiberoSimulation, super().simulation)

    def reset(self, episode: Episode) -> None:
        start = Start.of(episode, self._config.train_on_test_states)
        self._expert = None
        # Fresh layouts are loaded like official ones, so that all splits share the controller's rest pose
        # and the instant within an action at which observations are sampled.
        self._begin(episode, start.state(self._enter(episode).sample_layout(start.seed)))
        if not all(self._advance(SETTLING_ACTION) for _ in range(SETTLING_STEPS)):
            raise RunError(f"The physics diverged while {episode} settled. Please report this.")

    def expert_action(self, imperfection: float) -> np.ndarray:
        expert, closing = self._current_expert(), self.running.controller.grip > 0
        return expert.act(self.posed(), self.simulation.data.qvel, closing, imperfection)

    def landmarks(self) -> np.ndarray:
        return self._current_expert().landmarks(self.posed())

    def _current_expert(self) -> Expert:
        episode = self.running.episode
        if episode.suite != EXPERT_SUITE:
            raise InputError(
                f"{episode.suite} has no scripted expert and no labelled objects. Of LIBERO's suites, only "
                f"sim.suite={EXPERT_SUITE} has them."
            )
        if self._expert is None:
            self._expert = Expert(self.simulation, derive_seed("expert", episode.noise_seed(0)))
        return self._expert

    def _key(self, episode: Episode) -> Hashable:
        return bddl_file(episode.suite, episode.task), self._assets

    def _build(self, episode: Episode, drawn: bool) -> LiberoSimulation:
        return LiberoSimulation(bddl_file(episode.suite, episode.task), self._assets, drawn)
