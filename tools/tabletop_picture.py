"""Draws the pictures of docs/tabletop.md."""

from pathlib import Path

import numpy as np
from matplotlib.image import imsave
from PIL import Image, ImageDraw

from vla_rl.contracts import Episode
from vla_rl_sims.tabletop import TabletopConfig
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.world import TabletopWorld

IMAGES = Path(__file__).parents[1] / "docs" / "images"
VARIATIONS = {
    "plain": {},
    "randomise=true": {"randomise": True},
    "shift=vision": {"shift": "vision"},
    "shift=layout": {"shift": "layout"},
}


def near_success(suite: str) -> np.ndarray:
    world = TabletopWorld(suite, 64)
    world.reset(Episode(suite, 0, "train", 0))
    pictures = [world.picture()]
    while len(pictures) < SUITES[suite].max_steps and not world.act(world.expert_action(0.0)):
        pictures.append(world.picture())
    return pictures[-min(3, len(pictures) // 2)]


def first_frames(label: str) -> np.ndarray:
    """A labelled row of what a policy sees at the start of three episodes, enlarged twice."""
    world, frames = TabletopConfig(**VARIATIONS[label]).make_world(), []
    for index in range(3):
        world.reset(Episode("pick_place", 0, "train", index))
        pair = np.hstack(list(world.observe()[0].values())).repeat(2, axis=0).repeat(2, axis=1)
        frames.append(np.pad(pair, ((3, 3), (3, 3), (0, 0)), constant_values=255))
    margin = Image.new("RGB", (120, len(frames[0])), "white")
    ImageDraw.Draw(margin).text((6, margin.height / 2), label, "black", anchor="lm", font_size=14)
    return np.hstack([margin, *frames])


if __name__ == "__main__":
    reach, pick_place, stack, insert = map(near_success, SUITES)
    imsave(IMAGES / "tabletop.png", np.vstack([np.hstack([pick_place, reach]), np.hstack([stack, insert])]))
    Image.fromarray(np.vstack(list(map(first_frames, VARIATIONS)))).save(IMAGES / "tabletop_variation.png")
