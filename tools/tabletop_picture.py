"""Draws docs/images/tabletop.png: the expert, shortly before it succeeds in each suite."""

from pathlib import Path

import numpy as np
from matplotlib.image import imsave

from vla_rl.contracts import Episode
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.world import TabletopWorld


def near_success(suite: str) -> np.ndarray:
    world = TabletopWorld(suite, 64)
    world.reset(Episode(suite, 0, "train", 0))
    pictures = [world.picture()]
    while len(pictures) < SUITES[suite].max_steps and not world.act(world.expert_action(0.0)):
        pictures.append(world.picture())
    return pictures[-min(3, len(pictures) // 2)]


if __name__ == "__main__":
    reach, pick_place, stack, insert = map(near_success, SUITES)
    sheet = np.vstack([np.hstack([pick_place, reach]), np.hstack([stack, insert])])
    imsave(Path(__file__).parents[1] / "docs" / "images" / "tabletop.png", sheet)
