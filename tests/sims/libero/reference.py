"""Stock LIBERO through its public interface: what tests and benchmarks compare `sim=libero` with."""

import numpy as np

from tests.sims.reference import StockEpisode, record, stock_cameras
from vla_rl.contracts import Episode
from vla_rl_sims.libero.assets import obtain_assets
from vla_rl_sims.libero.config import LiberoConfig
from vla_rl_sims.libero.suites import PROTOCOLS, SETTLING_ACTION, StartState, bddl_file


def run_stock(config: LiberoConfig, episode: Episode, actions: np.ndarray) -> StockEpisode:
    """Run `actions` `[T, 7]` up to the first success in a new environment, with a hard reset.

    The whole episode runs in this one call because stock LIBERO draws into, and frees from, whichever OpenGL
    context is current.
    """
    if config.shift is not None:
        raise ValueError("Stock LIBERO has no shifted layouts.")
    cameras = stock_cameras(config)
    from vla_rl_sims.libero.simulation import import_libero  # imports MuJoCo

    envs = import_libero(obtain_assets(config.assets))
    start = StartState.of(episode, config.train_on_test_states)
    env = envs.env_wrapper.ControlEnv(bddl_file_name=str(bddl_file(episode.suite, episode.task)), **cameras)
    try:
        env.seed(start.seed)
        env.reset()
        env.set_init_state(start.state(env.get_sim_state()))
        settled = [env.step(SETTLING_ACTION)[0] for _ in range(PROTOCOLS[config.protocol].settling_steps)][-1]
        return record(env, settled, actions, lambda action: env.step(action)[::2])
    finally:
        env.close()
