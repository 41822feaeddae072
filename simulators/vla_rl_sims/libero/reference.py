"""Stock LIBERO through its public interface: what tests and benchmarks compare `sim=libero` with."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import Episode
from vla_rl_sims.libero.assets import obtain_assets
from vla_rl_sims.libero.config import LiberoConfig
from vla_rl_sims.libero.library import import_libero
from vla_rl_sims.libero.opengl import working_opengl
from vla_rl_sims.libero.protocol import CAMERAS, SETTLING_ACTION, SETTLING_STEPS, STATE, Start
from vla_rl_sims.libero.suites import bddl_file


@dataclass(frozen=True)
class StockEpisode:
    """`observations[t]` is LIBERO's own dictionary after t actions. `cpu_s` is what the actions took."""

    observations: list[Mapping[str, Any]]
    success: bool
    final_state: np.ndarray  # time, qpos and qvel
    cpu_s: float

    def differences(self, steps: int, frames: Mapping[str, np.ndarray], state: Mapping[str, np.ndarray]) -> list[str]:
        """The cameras and state fields that are not exactly what stock returned after `steps` actions."""
        stock = self.observations[steps]
        expected = {role: stock[f"{camera}_image"][::-1] for role, camera in CAMERAS.items()}
        expected |= {field: stock[observable] for field, (observable, _) in STATE.items()}
        ours = {**frames, **state}
        return [name for name, values in expected.items() if not np.array_equal(ours[name], values)]


def run_stock(config: LiberoConfig, episode: Episode, actions: np.ndarray) -> StockEpisode:
    """Run `actions` `[T, 7]` up to the first success in a new environment, with a hard reset.

    The whole episode runs in this one call because stock LIBERO draws into, and frees from, whichever OpenGL
    context is current.
    """
    envs = import_libero(obtain_assets(config.assets), working_opengl().backend)
    start = Start.of(episode, config.train_on_test_states)
    env = envs.OffScreenRenderEnv(
        bddl_file_name=str(bddl_file(episode.suite, episode.task)),
        camera_heights=config.image_size,
        camera_widths=config.image_size,
    )
    try:
        env.seed(start.seed)
        env.reset()
        env.set_init_state(start.state(env.get_sim_state()))
        observations = [env.step(SETTLING_ACTION)[0] for _ in range(SETTLING_STEPS)][-1:]
        success, began = False, time.process_time()
        for action in actions:
            observation, _, success, _ = env.step(action)
            observations.append(observation)
            if success:
                break
        return StockEpisode(observations, bool(success), env.get_sim_state(), time.process_time() - began)
    finally:
        env.close()
