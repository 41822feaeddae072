"""One LIBERO slot."""

from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from vla_rl.contracts import Episode, InputError, RunError, derive_seed
from vla_rl_sims.libero.expert import EXPERT_SUITE, LiberoExpert
from vla_rl_sims.libero.layout import object_poses, shift_layout
from vla_rl_sims.libero.simulation import LiberoSimulation
from vla_rl_sims.libero.suites import PROTOCOLS, SETTLING_ACTION, StartState, bddl_file, suite_tasks
from vla_rl_sims.osc.cameras import CameraSettings
from vla_rl_sims.osc.loop import SUBSTEPS
from vla_rl_sims.osc.world import OscWorld, SharedScene

if TYPE_CHECKING:
    from vla_rl_sims.libero.config import LiberoConfig

_LAYOUT_TRIES = 50


class LiberoWorld(OscWorld):
    sampled_step = SUBSTEPS - 1  # loading a state advances robosuite's sampling clock by one physics step

    def __init__(self, config: "LiberoConfig", cameras: CameraSettings, assets: Path) -> None:
        super().__init__(cameras, config.physics == "exact", config.kept_per_process())
        self._config, self._assets = config, assets
        self._expert: LiberoExpert | None = None

    @property
    def simulation(self) -> LiberoSimulation:
        return cast(LiberoSimulation, super().simulation)

    def reset(self, episode: Episode) -> None:
        start = StartState.of(episode, self._config.train_on_test_states)
        self._expert = None
        self._settle(episode, start)
        if self._config.shift == "layout":
            self._shift(episode, start)

    def expert_action(self, imperfection: float) -> np.ndarray:
        expert, closing = self._current_expert(), self.running.controller.grip > 0
        return expert.act(self.posed(), self.simulation.data.qvel, closing, imperfection)

    def landmarks(self) -> np.ndarray:
        return self._current_expert().landmarks(self.posed())

    def _settle(self, episode: Episode, start: StartState, shift: np.random.Generator | None = None) -> None:
        # Fresh layouts are loaded like official ones, so that all splits share the controller's rest pose
        # and the instant within an action at which observations are sampled.
        sampled = self._sample_layout(episode, start.seed)
        self.simulation.load(sampled)
        state = start.state(sampled)
        if shift is not None:
            state = shift_layout(self.simulation, suite_tasks(episode.suite)[episode.task].instruction, state, shift)
        self._begin(episode, state)
        if not all(self._advance(SETTLING_ACTION) for _ in range(PROTOCOLS[self._config.protocol].settling_steps)):
            raise RunError(f"The physics diverged while {episode} settled. Please report this.")

    def _shift(self, episode: Episode, start: StartState) -> None:
        """Shift the layout until its objects settle as they do in the usual one. Some tables are uneven."""
        usual, rng = object_poses(self.simulation), np.random.default_rng(derive_seed("layout", *start.seed))
        for _ in range(_LAYOUT_TRIES):
            self._settle(episode, start, rng)
            if np.abs(object_poses(self.simulation) - usual).max() < 1 and not self.simulation.solved():
                return
        raise RunError(f"No shifted layout of {episode} settled soundly in {_LAYOUT_TRIES} tries. Please report this.")

    def _current_expert(self) -> LiberoExpert:
        episode = self.running.episode
        if episode.suite != EXPERT_SUITE:
            raise InputError(
                f"{episode.suite} has no scripted expert and no labelled objects. Of LIBERO's suites, only "
                f"sim.suite={EXPERT_SUITE} has them."
            )
        if self._expert is None:
            self._expert = LiberoExpert(self.simulation, derive_seed("expert", episode.noise_seed(0)))
        return self._expert

    def _load(self, episode: Episode) -> SharedScene:
        try:
            return super()._load(episode)
        except (OSError, ValueError, SyntaxError) as error:  # a file is missing, or MuJoCo or the parser rejects it
            raise InputError(
                f"The LIBERO task {bddl_file(episode.suite, episode.task).stem} could not be built from the assets in "
                f"{self._assets}: {error}. Replace that folder with a complete copy, or name one with sim.assets=DIR."
            ) from error

    def _key(self, episode: Episode) -> Hashable:
        return bddl_file(episode.suite, episode.task), self._assets

    def _build(self, episode: Episode) -> LiberoSimulation:
        return LiberoSimulation(bddl_file(episode.suite, episode.task), self._assets)
