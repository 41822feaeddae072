"""Stock robosuite through its public interface: what tests compare `sim=robosuite` with."""

import numpy as np

from tests.sims.reference import StockEpisode, record, stock_cameras
from vla_rl.contracts import Episode
from vla_rl_sims.osc.opengl import import_robosuite
from vla_rl_sims.robosuite.config import RobosuiteConfig
from vla_rl_sims.robosuite.world import ENVIRONMENTS, start_seed


def run_stock(config: RobosuiteConfig, episode: Episode, actions: np.ndarray) -> StockEpisode:
    """Run `actions` `[T, 7]` up to the first success in a new environment, with a hard reset."""
    cameras, robosuite = stock_cameras(config), import_robosuite(None)
    controller = robosuite.load_controller_config(default_controller="OSC_POSE")
    env = robosuite.make(ENVIRONMENTS[episode.task], robots="Panda", controller_configs=controller, **cameras)
    try:
        env.modify_observable("robot0_joint_pos", "active", True)
        np.random.seed(start_seed(episode))
        return record(env, env.reset(), actions, lambda action: env.step(action)[:2])  # only success is rewarded
    finally:
        env.close()
