"""From `robot.*` to the tabletop simulator's settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vla_rl.contracts import Episode, InputError, Task, require, unknown
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.virtual_franka.controllers import CONTROLLERS, controller_name, reflex_report
from vla_rl_sims.tabletop import TabletopConfig
from vla_rl_sims.tabletop.config import KINDS, SHIFTS
from vla_rl_sims.tabletop.variation import CAMERAS, Offset, Variation

_LARGEST_FRAME = 256  # two of them, 33 times a second, take a fifth of a core


def tabletop(config: FrankaSettings) -> TabletopConfig:
    size, scene = min(max(config.frame_size()), _LARGEST_FRAME), config.scene
    if scene.shift is not None and scene.shift not in SHIFTS:
        raise unknown("robot.scene.shift", scene.shift, SHIFTS)
    if str(scene.randomise).lower() not in ("true", "false", "none"):
        for kind in scene.randomise if isinstance(scene.randomise, list | tuple) else [scene.randomise]:
            if kind not in KINDS:
                error = unknown("robot.scene.randomise kind", kind, KINDS)
                advice = "Give true for all, or a list such as robot.scene.randomise=[colours,lights]."
                raise InputError(f"{error} {advice}")
    return TabletopConfig(config.suite or "pick_place", image_size=size, randomise=scene.randomise, shift=scene.shift)


def describe(config: FrankaSettings) -> tuple[str, tuple[Task, ...]]:
    """Check the virtual Franka's settings, and return its suite's name and tasks."""
    roles = list(config.sources())
    require(set(roles) <= set(CAMERAS), "robot.cameras", roles, f"among the virtual Franka's: {', '.join(CAMERAS)}")
    _check_scene(config)
    spec = tabletop(config).spec()
    return spec.suite, spec.tasks


def variation(config: FrankaSettings) -> Callable[[Episode], Variation]:
    """Return the function that draws an episode's variation, with the faults of `robot.scene` applied."""
    draw, scene = tabletop(config).variation_sampler(), config.scene

    def vary(episode: Episode) -> Variation:
        drawn = draw(episode if scene.rig is None else Episode("rig", 0, "test", scene.rig))
        if scene.camera_offsets:
            drawn = replace(drawn, cameras=_offset_cameras(drawn.cameras, scene.camera_offsets))
        return drawn if scene.delay_s is None else replace(drawn, delay_s=scene.delay_s)

    return vary


def _offset_cameras(drawn: Mapping[str, Offset], offsets: Mapping[str, Sequence[float]]) -> dict[str, Offset]:
    cameras = dict(drawn)
    for role, offset in offsets.items():
        before = drawn.get(role, Offset())
        x, y, z, rx, ry, rz = np.add([*before.move, *before.turn], np.array(offset, float)).tolist()
        cameras[role] = Offset((x, y, z), (rx, ry, rz))
    return cameras


def _check_scene(config: FrankaSettings) -> None:
    """Refuse keys of `robot.scene` that do not fit the rest of `robot`."""
    scene, name = config.scene, controller_name(config)
    controller = CONTROLLERS[name]
    if config.has_middleware:
        require(scene.clock == "real", "robot.scene.clock", scene.clock, "real under ROS. Use robot=virtual")
        require(scene.hand == "goals", "robot.scene.hand", scene.hand, "left out under ROS, whose topics decide it")
    report, possible = reflex_report(config), config.reflex_reports
    require(report in possible, "robot.scene.reflex_report", report, f"{' or '.join(possible)} with this driver")
    if config.action.space == "joint":
        require(controller.joints is not None, "robot.scene.controller", name, "crisp or franky for joint actions")
    for role in scene.camera_offsets or ():
        if role not in config.sources():
            raise unknown("camera in robot.scene.camera_offsets", role, config.sources())
    if not controller.stiffness_by_axis:
        config.compliance.require_isotropic(name)
    for key, value in config.compliance.given().items():
        most = controller.max_stiffness[key.endswith("rotation")]
        require(bool(np.max(value) <= most), key, value, f"at most {most:g} for robot.scene.controller={name}")
