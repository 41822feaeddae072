"""Starting Isaac Lab, or saying what the machine lacks."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import logging
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vla_rl.contracts import InputError
from vla_rl_sims.devices import torch_device
from vla_rl_sims.isaac.assets import check_assets, use_asset_root
from vla_rl_sims.isaac.randomness import seeded
from vla_rl_sims.isaac.task_cfg import load_cfg

if TYPE_CHECKING:
    from vla_rl_sims.isaac.config import IsaacConfig

# Never closed: closing Isaac Sim ends the process, which may be the trainer. It closes itself at exit.
_RUNTIMES = contextlib.ExitStack()


def start_task(config: IsaacConfig, size: int) -> Any:
    """The unwrapped environment of `size` slots."""
    use_asset_root(config.assets)
    device = torch_device(config.device)
    with _unattended(), seeded(0, device):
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
    """PhysX and the RTX renderers are NVIDIA's own packages, which Isaac Lab does not bring."""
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
    """By compute capability. V100 (7.0), A100 (8.0), H100 (9.0) and B200 (10.0) have no such cores."""
    return (major, minor) >= (7, 5) and (major, minor) != (8, 0) and major not in (9, 10)


@contextlib.contextmanager
def _unattended() -> Iterator[None]:
    """Isaac prints pages of tables, takes over the root logger and asks on stdin about its licence."""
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
