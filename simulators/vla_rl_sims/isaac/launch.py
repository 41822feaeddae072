"""Starts an Isaac Lab task: fits its cfg to the settings, and checks that the machine has its runtimes and assets."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import logging
import math
import os
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

from vla_rl.contracts import InputError, unknown
from vla_rl_sims.devices import torch_device
from vla_rl_sims.imports import import_named
from vla_rl_sims.isaac.batch import seeded

if TYPE_CHECKING:
    from vla_rl_sims.isaac.config import IsaacConfig


if TYPE_CHECKING:
    from vla_rl_sims.isaac.config import IsaacConfig

# Never closed: closing Isaac Sim ends the process, which may be the trainer. It closes itself at exit.
_RUNTIMES = contextlib.ExitStack()

DEADLINE_S = 10.0
_ROOT = "ISAACSIM_ASSET_ROOT"
_FIX = "Copy Isaac Sim's assets to a folder that holds Isaac/, and name it with sim.assets=DIR."


def start_task(config: IsaacConfig, size: int) -> Any:
    """Start Isaac Lab, and return the task's unwrapped environment with `size` slots."""
    use_asset_root(config.assets)
    device = torch_device(config.device)
    with _quiet_and_noninteractive(), seeded(0, device):
        import gymnasium
        import warp
        from isaaclab.app import launch_simulation

        warp.config.log_level = warp.LOG_WARNING  # or it prints a line for each module that it loads
        for name in ("manager_based_env", "direct_rl_env"):  # they warn about seeds and drawing, which are ours
            logging.getLogger(f"isaaclab.envs.{name}").setLevel(logging.ERROR)
        cfg = load_cfg(config, size, device)
        _check_runtimes(cfg, device)
        check_assets(cfg.scene)
        # Unless multi_gpu is off, Isaac Sim draws on every GPU, whichever CUDA shows.
        arguments = {"device": device, "headless": True, "visualizer": "none", "multi_gpu": False}
        _RUNTIMES.enter_context(launch_simulation(cfg, arguments))
        from isaaclab.sim import SimulationContext  # USD may load only after Isaac Sim

        if SimulationContext.instance() is not None:
            raise InputError("Isaac Lab already runs a task in this process. Close it, or set sim.workers=1.")
        env: Any = gymnasium.make(config.suite, cfg=cfg, disable_env_checker=True).unwrapped
    env.render_enabled = False  # cameras are drawn when they are read
    return env


def _check_runtimes(cfg: Any, device: str) -> None:
    """Refuse a task that needs NVIDIA's PhysX or RTX packages, which Isaac Lab does not install, or a missing GPU."""
    import torch
    from isaaclab.app import validate_launch

    try:
        scan, kit_reasons = validate_launch(cfg, {"visualizer": "none"})
    except ValueError as error:
        raise InputError(f"Isaac Lab refuses these sim.presets: {' '.join(str(error).split())}") from error
    newton = "Or do without it: sim.presets=newton_mjwarp, if the task has that preset, and sim.renderer=newton."
    for needed, name, package in (
        (kit_reasons, "Isaac Sim", "isaacsim"),
        (scan.has_ovphysx_physics, "OvPhysX", "ovphysx"),
        (scan.has_ovrtx, "OVRTX", "ovrtx"),
    ):
        if needed and importlib.util.find_spec(package) is None:
            raise InputError(
                f"This task's physics or cameras need {name}, which {sys.executable} lacks. Install "
                f"'isaaclab[{package}]' there, as in docs/isaac.md, or name another Python with "
                f"sim.python=PATH. {newton}"
            )
    if kit_reasons and threading.current_thread() is not threading.main_thread():  # it sets signal handlers
        raise InputError(
            "Isaac Sim starts only in a process's main thread, and this is another, as in runtime=ray's actors. "
            "Set sim.workers=1."
        )
    if not (scan.has_kit_camera or scan.has_ovrtx):
        return
    if not torch.cuda.is_available():
        raise InputError(f"This task's cameras need an RTX GPU, and torch finds none. Install its driver. {newton}")
    gpu = torch.cuda.get_device_properties(0 if device == "cpu" else device)
    if not has_ray_tracing(gpu.major, gpu.minor):
        logging.getLogger("vla_rl").warning(
            "Note: This task's cameras need an RTX GPU, and the %s has no ray-tracing cores, so they may fail or be "
            "slow. sim.renderer=newton draws on any GPU.",
            gpu.name,
        )


def has_ray_tracing(major: int, minor: int) -> bool:
    """Return whether a compute capability has RT cores. V100 (7.0), A100 (8.0), H100 (9.0) and B200 (10.0) do not."""
    return (major, minor) >= (7, 5) and (major, minor) != (8, 0) and major not in (9, 10)


@contextlib.contextmanager
def _quiet_and_noninteractive() -> Iterator[None]:
    """Keep Isaac from printing pages of tables, taking over the root logger and asking about its licence on stdin."""
    root = logging.getLogger()
    handlers, level, stdin = list(root.handlers), root.level, sys.stdin
    sys.stdin = io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except (EOFError, SystemExit) as error:
        raise InputError(
            f"Isaac Sim did not start ({error}). If you accept NVIDIA's licence for it, set OMNI_KIT_ACCEPT_EULA=YES. "
            "Otherwise check its installation by running `isaacsim` in its environment."
        ) from error
    finally:
        sys.stdin, root.handlers[:] = stdin, handlers
        root.setLevel(level)


def load_cfg(config: IsaacConfig, size: int, device: str) -> Any:
    """Return the cfg of the task `sim.suite`, with `size` slots on `device` and with the settings applied."""
    from isaaclab.envs import DirectRLEnvCfg, ManagerBasedRLEnvCfg
    from isaaclab_tasks.utils import parse_env_cfg  # registers Isaac Lab's own tasks

    name, presets = _registered(config.suite), [f"presets={each}" for each in config.preset_names()]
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
    """Set `values` in `cfg`. Unlike Isaac Lab's own overrides, this refuses a misspelt name."""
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

    paths, cameras = config.observation_map().paths, _cameras(cfg)
    for name, camera in cameras.items():
        if config.renderer == "newton":
            camera.renderer_cfg = NewtonWarpRendererCfg()
        if f"scene/{name}" in paths:
            camera.height, camera.width = config.image_shape()
            camera.data_types = list(dict.fromkeys(["rgb", *camera.data_types]))
            camera.update_period = 0.0
            camera.update_latest_camera_pose = True  # or Newton draws a wrist camera from where it was at the reset
    removed = [name for name, entity in vars(cfg.scene).items() if entity is None]
    _drop_unread_pictures(getattr(cfg, "observations", None), {*cameras, *removed}, {*paths, str(config.success)})


def _fit_newton(cfg: Any) -> None:
    """Adapt a task that was written for PhysX to Newton's physics, if that is chosen."""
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
    """Remove the camera terms that no setting names, each of which would draw after every action."""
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


def use_asset_root(root: str | None) -> None:
    """Point Isaac Lab at the assets in `root`. Call this before importing Isaac Lab, which reads the root once."""
    if root is None:
        return
    if "://" not in root:
        root = str(Path(os.path.expanduser(root)).resolve())  # noqa: PTH111 - Path.expanduser raises for an unknown user
        if not Path(root).is_dir():
            raise InputError(f"sim.assets={root} is not a folder. {_FIX}")
    loaded = getattr(sys.modules.get("isaaclab.utils.assets"), "NUCLEUS_ASSET_ROOT_DIR", None)
    if loaded not in (None, root.rstrip("/")):
        raise InputError(
            f"sim.assets is {root}, but this process has loaded Isaac Lab with {loaded}. Set sim.workers=1."
        )
    os.environ[_ROOT] = root


def check_assets(scene: Any) -> None:
    """Refuse a scene whose files are missing. Addresses other than HTTP, such as Nucleus, are left to Isaac."""
    files = sorted(set(_asset_files(scene)))
    if missing := [file for file in files if "://" not in file and not Path(file).is_file()]:
        raise InputError(f"This task needs files that are missing: {', '.join(missing)}. {_FIX}")
    faults = {url: f"no answer in {DEADLINE_S:g} s" for url in files if url.startswith("http") and not _cached(url)}
    # Threads, since no time-out covers looking up a host's name.
    asking = [threading.Thread(target=_probe_url, args=(url, faults), daemon=True) for url in faults]
    deadline = time.monotonic() + DEADLINE_S
    for thread in asking:
        thread.start()
    for thread in asking:
        thread.join(max(0.0, deadline - time.monotonic()))
    for url, fault in faults.items():
        if fault:
            raise InputError(f"This task needs {url}, which cannot be fetched: {fault}. {_FIX}")


def _asset_files(cfg: Any) -> Iterator[str]:
    if isinstance(cfg, (list, tuple, dict)):
        for child in cfg.values() if isinstance(cfg, dict) else cfg:
            yield from _asset_files(child)
    elif hasattr(cfg, "__dataclass_fields__") and not isinstance(cfg, type):
        for name, value in vars(cfg).items():
            if name in ("usd_path", "asset_path"):
                yield from (file for file in (value if isinstance(value, list) else [value]) if isinstance(file, str))
            elif "visualizer_cfg" not in name:  # markers are loaded only for debugging
                yield from _asset_files(value)


def _cached(url: str) -> bool:
    """Return whether Isaac Lab has a copy of `url`, which it uses when the server does not answer."""
    parts = urlparse(url)
    return Path(tempfile.gettempdir(), parts.scheme, parts.netloc.replace(":", "_"), parts.path.lstrip("/")).is_file()


def _probe_url(url: str, faults: dict[str, str]) -> None:
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=2 * DEADLINE_S).close()
        faults[url] = ""
    except urllib.error.HTTPError as error:  # a server may refuse us and still serve Isaac's own client
        faults[url] = "the server has no such file" if error.code == 404 else ""
    except (OSError, HTTPException, ValueError) as error:
        faults[url] = str(getattr(error, "reason", error))
