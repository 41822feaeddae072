"""From `robot.*` to the tabletop simulator's settings."""

from collections.abc import Callable
from dataclasses import replace

from vla_rl.contracts import Episode, InputError, Task
from vla_rl.contracts.errors import require
from vla_rl_robot.settings import FrankaSettings
from vla_rl_sims.tabletop import TabletopConfig
from vla_rl_sims.tabletop.settings import CAMERAS
from vla_rl_sims.tabletop.variation import Variation

_LARGEST_FRAME = 256  # two of them, 33 times a second, take a fifth of a core


def tabletop(config: FrankaSettings) -> TabletopConfig:
    size, scene = min(max(config.frame_size()), _LARGEST_FRAME), config.scene
    try:
        return TabletopConfig(
            config.suite or "pick_place", image_size=size, randomise=scene.randomise, shift=scene.shift
        )
    except InputError as error:
        raise InputError(str(error).replace("sim.", "robot.scene.")) from error


def describe(config: FrankaSettings) -> tuple[str, tuple[Task, ...]]:
    roles = list(config.sources())
    require(set(roles) <= set(CAMERAS), "robot.cameras", roles, f"among the virtual Franka's: {', '.join(CAMERAS)}")
    spec = tabletop(config).spec()
    return spec.suite, spec.tasks


def variation(config: FrankaSettings) -> Callable[[Episode], Variation]:
    draw, scene = tabletop(config)._vary(), config.scene

    def vary(episode: Episode) -> Variation:
        drawn = draw(episode if scene.rig is None else Episode("rig", 0, "test", scene.rig))
        return drawn if scene.delay_s is None else replace(drawn, delay_s=scene.delay_s)

    return vary
