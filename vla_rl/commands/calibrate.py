"""`vla-rl calibrate`: measure a robot, and write the results as a recipe."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from textwrap import fill
from typing import Any

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.arguments import by_key, escaped
from vla_rl.config.recipes import load_recipe, options
from vla_rl.config.settings import load_settings, to_values
from vla_rl.config.text import RawValue
from vla_rl.contracts import Calibration, InputError, RobotConfig, bounded, require
from vla_rl.runs.progress import Display
from vla_rl.storage import user_path, write_text

_PLAIN = re.compile(r"[-+]?[\w./]+(-[\w./]+)*|[\[{].*", re.ASCII)  # text that YAML reads as the command line does


@dataclass
class CalibrateConfig:
    path: str = "calibrated.yaml"
    overwrite: bool = False
    step_m: float = bounded(0.02, ge=0.005, le=0.05)

    def __post_init__(self) -> None:
        require(self.path.lower().endswith((".yaml", ".yml")), "calibrate.path", self.path, "a .yaml file")


@dataclass
class CalibrateSettings:
    robot: RobotConfig
    calibrate: CalibrateConfig


@takes_keywords
def calibrate(*arguments: str) -> Calibration:
    """Measure a robot by small motions, write a recipe to `calibrate.path`, and return the measurements."""
    settings, given, display = load(arguments)[0], by_key(arguments), Display()
    path = user_path(settings.calibrate.path)
    base = RawValue(given["recipe"]).content if "recipe" in given else None
    if path.resolve() in load_recipe(base).files:
        raise InputError(
            f"calibrate.path={path} is part of the recipe that was given. Give the recipe that it builds on, or "
            "another calibrate.path."
        )
    _check_target(path, settings.calibrate.overwrite)
    calibration = settings.robot.calibrate(settings.calibrate.step_m)
    for finding in calibration.findings:
        display.say(finding)
    _check_target(path, settings.calibrate.overwrite)  # again, since measuring takes minutes
    write_text(path, _recipe_text(path, base, given, calibration))
    display.say(f"From now on, give recipe={path}", "bold")
    return calibration


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[CalibrateSettings, dict[str, Any]]:
    settings = load_settings(CalibrateSettings, arguments)
    return settings, to_values(settings)


def _check_target(path: Path, overwrite: bool) -> None:
    if path.exists() and not (overwrite and path.is_file()):
        replace = ", or calibrate.overwrite=true" if path.is_file() else ""
        raise InputError(f"{path} exists. Give another calibrate.path{replace}.")
    folder = next(each for each in path.resolve().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written in {folder}. Give another calibrate.path.")


def _recipe_text(path: Path, base: str | None, given: dict[str, str], calibration: Calibration) -> str:
    """Build on the user's recipe by name, so that later edits to it count. Add their arguments and the results."""
    if base is not None and base not in options("recipe"):
        base = os.path.relpath(user_path(base).resolve(), path.resolve().parent)
    defaults = {"recipe": base, "robot": RawValue(given["robot"]).content if "robot" in given else None}
    typed = {key.removeprefix("robot."): text for key, text in given.items() if key.startswith("robot.")}
    values = {key: _as_yaml(text) for key, text in typed.items()}
    values |= {key: escaped(json.dumps(value, ensure_ascii=False)) for key, value in calibration.settings.items()}
    comments = f"Measured by `vla-rl calibrate` on {date.today()}.", *calibration.findings
    lines = [fill(each, 120, initial_indent="# ", subsequent_indent="#   ") for each in comments]
    if chosen := [f"  - {group}: {json.dumps(name, ensure_ascii=False)}" for group, name in defaults.items() if name]:
        lines += ["defaults:", *chosen]
    return "\n".join([*lines, "robot:", *(f"  {key}: {text}" for key, text in values.items()), ""])


def _as_yaml(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else json.dumps(RawValue(text).content, ensure_ascii=False)
