"""The cfg of an Isaac Lab task, fitted to the settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vla_rl.contracts import InputError, unknown
from vla_rl_sims.user_code import import_named

if TYPE_CHECKING:
    from vla_rl_sims.isaac.config import IsaacConfig


def load_cfg(config: IsaacConfig, size: int, device: str) -> Any:
    from isaaclab.envs import DirectRLEnvCfg, ManagerBasedRLEnvCfg
    from isaaclab_tasks.utils import parse_env_cfg  # registers Isaac Lab's own tasks

    name, presets = _registered(config.suite), [f"presets={each}" for each in config._presets()]
    try:
        cfg = parse_env_cfg(name, overrides=presets)
    except ValueError as error:
        raise InputError(f"Isaac Lab cannot load {name} with these sim.presets: {error}") from error
    if not isinstance(cfg, (ManagerBasedRLEnvCfg, DirectRLEnvCfg)):
        raise InputError(
            f"sim.suite={name} is a {type(cfg).__name__}. Name a manager-based or direct task for one agent."
        )
    _override(cfg, config.overrides, "sim.overrides")
    cfg.sim.device, cfg.scene.num_envs = device, size
    cfg.seed = None  # Isaac Lab's seeding also changes cuDNN's settings for the whole process
    cfg.compute_final_obs, cfg.scene.lazy_sensor_update = False, True
    # RTX cameras redraw only after a step or a render, so a first frame would show the last episode's end.
    cfg.num_rerenders_on_reset = max(1, cfg.num_rerenders_on_reset)
    period = cfg.sim.dt * cfg.decimation
    if config.max_steps is not None and math.ceil(cfg.episode_length_s / period) != config.max_steps:
        cfg.episode_length_s = (config.max_steps - 0.5) * period  # Isaac Lab rounds up
    _fit_cameras(cfg, config)
    _fit_newton(cfg)
    return cfg


def _registered(suite: str) -> str:
    import gymnasium

    module, _, name = suite.rpartition(":")
    if module:
        import_named(module, suite)
    tasks = [each for each, spec in gymnasium.registry.items() if "env_cfg_entry_point" in spec.kwargs]
    if name not in tasks:
        raise InputError(f"{unknown('Isaac Lab task', name, tasks)} For your own, write sim.suite=MODULE:ID.")
    return name


def _override(cfg: Any, values: Mapping[str, Any], key: str) -> None:
    """Isaac Lab's own overrides would accept a misspelt name."""
    entries = cfg if isinstance(cfg, dict) else vars(cfg)
    for name, value in values.items():
        if name not in entries and not isinstance(cfg, dict):
            raise unknown(f"name in {key}:", name, entries)
        old = entries.get(name)
        if isinstance(value, Mapping) and (isinstance(old, dict) or hasattr(old, "__dataclass_fields__")):
            _override(old, value, f"{key}.{name}")
        else:
            entries[name] = tuple(value) if isinstance(value, list) and not isinstance(old, list) else value


def _fit_cameras(cfg: Any, config: IsaacConfig) -> None:
    from isaaclab_newton.renderers import NewtonWarpRendererCfg

    paths, cameras = config._map().paths, _cameras(cfg)
    for name, camera in cameras.items():
        if config.renderer == "newton":
            camera.renderer_cfg = NewtonWarpRendererCfg()
        if f"scene/{name}" in paths:
            camera.height, camera.width = config._image_shape()
            camera.data_types = list(dict.fromkeys(["rgb", *camera.data_types]))
            camera.update_period = 0.0
            camera.update_latest_camera_pose = True  # or Newton draws a wrist camera from where it was at the reset
    removed = [name for name, entity in vars(cfg.scene).items() if entity is None]
    _drop_unread_pictures(getattr(cfg, "observations", None), {*cameras, *removed}, {*paths, str(config.success)})


def _fit_newton(cfg: Any) -> None:
    """Tasks that were written for PhysX."""
    from isaaclab_newton.physics import NewtonCfg

    if not isinstance(cfg.sim.physics, NewtonCfg):
        return
    cfg.scene.replicate_physics = True  # Newton finds the scene in no other way
    for name, camera in _cameras(cfg).items():
        if camera.spawn is not None and "(" in camera.prim_path:
            key = f"sim.overrides.scene.{name}"
            raise InputError(
                f"With Newton's physics, Isaac Lab cannot place a camera by the pattern {camera.prim_path}. Give its "
                f"plain path as {key}.prim_path, or remove it with {key}=null and set its role in sim.cameras to null."
            )


def _cameras(cfg: Any) -> dict[str, Any]:
    from isaaclab.sensors import CameraCfg

    return {name: entity for name, entity in vars(cfg.scene).items() if isinstance(entity, CameraCfg)}


def _drop_unread_pictures(observations: Any, cameras: set[str], paths: set[str]) -> None:
    """An observation term that reads a camera would draw it after every action."""
    from isaaclab.managers import ObservationGroupCfg, ObservationTermCfg

    for group_name, group in getattr(observations, "__dict__", {}).items():
        if not isinstance(group, ObservationGroupCfg) or group_name in paths:
            continue
        terms = {name: term for name, term in vars(group).items() if isinstance(term, ObservationTermCfg)}
        unread = [
            name
            for name, term in terms.items()
            if getattr(term.params.get("sensor_cfg"), "name", None) in cameras and f"{group_name}/{name}" not in paths
        ]
        for name in unread:
            setattr(group, name, None)
        if unread and len(unread) == len(terms):
            setattr(observations, group_name, None)
