"""`vla-rl setup`: install a simulator, in a virtual environment of its own if it conflicts with this one."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import InputError, RunError, SimConfig
from vla_rl.envs.config import HostedConfig
from vla_rl.envs.side_environment import SideEnvironment
from vla_rl.runs.progress import Display


@dataclass
class SetupSettings:
    sim: SimConfig


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[SetupSettings, dict[str, Any]]:
    settings = load_settings(SetupSettings, arguments, stored)
    return settings, to_values(settings)


@takes_keywords
def setup(*arguments: str) -> Path:
    """Install what a simulator needs and this environment lacks. Return the Python under which it will run."""
    sim, display = load(arguments)[0].sim, Display()
    if not isinstance(sim, HostedConfig):
        raise InputError(f"{type(sim).__name__} starts its simulator by itself, so there is nothing to set up.")
    side = sim.side_environment
    if sim.python is None and side is not None and side.lacking():
        side.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(side.folder.with_suffix(".lock")):  # the jobs of a cluster may all start with this command
            if not side.built():
                display.say(f"Installing {', '.join(side.requirements())} in {side.folder}")
                _build(side)
    sim.ask_simulator("require_side_environment")
    sim.finish_setup(display.say)
    python = Path(sim.find_interpreter() or sys.executable)
    display.say(f"Ready. The simulator runs under {python}")
    return python


def _build(side: SideEnvironment) -> None:
    shutil.rmtree(side.folder, ignore_errors=True)  # an interrupted or outdated build
    uv = [sys.executable, "-m", "uv", "--quiet"]
    own = side.python_version in (None, f"{sys.version_info.major}.{sys.version_info.minor}")
    python = sys.executable if own else str(side.python_version)
    # Where Python writes no bytecode, every worker would otherwise compile all that it imports.
    compiled = ["--compile-bytecode"] if sys.dont_write_bytecode else []
    for command in (
        [*uv, "venv", "--no-project", "--python", python, str(side.folder)],
        [*uv, "pip", "install", *compiled, "--python", str(side.python), *side.requirements()],
    ):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RunError(
                f"The environment of sim={side.name} could not be built:\n{done.stderr.strip()}\nRun this again, "
                f"or install {' '.join(side.requirements())} yourself and name that environment with sim.python=PATH."
            )
    side.receipt.write_text("".join(f"{line}\n" for line in side.requirements()), encoding="utf-8")
