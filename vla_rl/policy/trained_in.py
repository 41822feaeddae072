"""Record and read the environment that a saved policy was trained in, and the start states that it has seen."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vla_rl.config.arguments import TARGET, escaped
from vla_rl.config.groups import compose_groups
from vla_rl.config.recipes import options, read_stored
from vla_rl.contracts import OF_TRAINING, Conventions, EnvSpec, InputError
from vla_rl.policy.config import PolicyConfig
from vla_rl.policy.conventions import with_known_values
from vla_rl.policy.folder import MANIFEST, find_folder
from vla_rl.policy.start_states import UNKNOWN, SeenStartStates
from vla_rl.storage import damaged, read_json, user_path, write_json

TRAINED_IN = "vla_rl_env.json"
"""In a saved policy: the spec and the `sim` settings of its training, and the start states that it has seen."""

# The `sim` keys that do not change the task.
_OF_THE_MACHINE = (
    *("workers", "slots", "groups", "timeout_s", "restarts", "max_growth_gib", "kept_tasks", "vector"),
    *("python", "device", "assets", "host", "connect_s", "waive_realtime", "unattended"),
)
_OF_TRAINING = ("train_on_test_states",)

_START_STATES, _SIM = "start_states", "sim"
_RUN_CONFIG, _RUN_POLICY, _BASE = "config.yaml", "policy", "base"
_OPENED_BY_SUITE = ("tabletop", "tabletop_warp", "libero", "robosuite")  # the others need more than a spec tells
_MODULE_OR_URL = re.compile(r"[^\[]*:")  # a colon within brackets is a slice of an observation


def task_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a `sim` section that may change the task, which include any of a user's own class."""
    return {key: value for key, value in section.items() if key not in (*_OF_THE_MACHINE, *_OF_TRAINING)}


def write_trained_in(
    folder: Path, spec: EnvSpec, exposure: SeenStartStates = UNKNOWN, sim: Mapping[str, Any] | None = None
) -> None:
    """Write `TRAINED_IN` in `folder`. `sim` is that section of the run's settings, if it had a simulator."""
    settings = {_SIM: task_settings(sim)} if sim else {}
    write_json(folder / TRAINED_IN, asdict(with_known_values(spec)) | {_START_STATES: asdict(exposure)} | settings)


def read_trained_in(folder: Path) -> EnvSpec | None:
    """Return the spec that the policy in `folder` was trained in, or None. It suffices to load the policy."""
    if not (folder / TRAINED_IN).exists():
        return None
    values = read_json(folder / TRAINED_IN)
    try:
        spec = EnvSpec.from_dict({key: value for key, value in values.items() if key not in (_START_STATES, _SIM)})
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / TRAINED_IN, error) from error
    return with_known_values(spec)


def as_trained(conventions: Conventions, path: str | None, stated: bool = False) -> Conventions:
    """Return `conventions` with the state's frame and the shares of the checkpoint's latest training.

    If the user `stated` the conventions, only the values that they leave open are filled in.
    """
    if path is None or (file := _find(path) or _find_above(path)) is None:
        return conventions
    spec = read_trained_in(file.parent)
    assert spec is not None
    if stated:
        spec = replace(spec, **{key: own for key in OF_TRAINING if (own := getattr(conventions, key)) is not None})
    try:
        return conventions.trained_in(spec)
    except InputError as error:
        raise damaged(file, error) from error


def read_seen_starts(config: PolicyConfig) -> SeenStartStates:
    """Return the start states that a loaded policy has seen. They are unknown for another library's checkpoint."""
    if config.path is None:
        return config.default_start_states()
    if (file := _find(config.path)) is None:
        return UNKNOWN
    stored = read_json(file).get(_START_STATES)
    try:
        return UNKNOWN if stored is None else SeenStartStates.from_dict(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file, error) from error


def describe_other_training(path: str | None, specs: Sequence[EnvSpec]) -> list[str]:
    """Return a warning if the policy at `path` is known to have been trained in none of these suites."""
    if path is None or (file := _find(path)) is None or (spec := read_trained_in(file.parent)) is None:
        return []
    trained = {(part.simulator, part.suite) for part in spec.parts or (spec,)}
    if not spec.protocol or trained & {(each.simulator, each.suite) for each in specs}:  # a dataset has no protocol
        return []
    return [f"The policy was trained in {spec.simulator}/{spec.suite}, which is not what is evaluated here."]


def read_sim(path: str) -> dict[str, Any] | None:
    """Return the `sim` settings of the task that the policy was trained on, or None. They are untrusted input."""
    if (file := _find(path)) is None:
        return None
    sim = read_json(file).get(_SIM) or _sim_of_run(file.parent) or _sim_of_spec(read_trained_in(file.parent))
    if sim is not None and not (isinstance(sim, dict) and isinstance(sim.get(TARGET), str)):
        raise damaged(file, "its sim names no class")
    return sim and task_settings(sim)


def default_sim(path: str) -> dict[str, Any] | None:
    """Return the `sim` section in which `eval` plays the policy at `path`, unless the user chooses another.

    A policy may be a stranger's, so settings that name code are refused, and the error lists them for the user to give.
    """
    if (sim := read_sim(path)) is None:
        return None
    values = {key: value for key, value in sim.items() if key != TARGET}
    choices = [name for name in options("sim") if compose_groups({"sim": name})["sim"][TARGET] == sim[TARGET]]
    choice = min(choices, key=len, default=None)  # the others are presets over it
    if code := next(_code_in(values), None) if choice else sim[TARGET]:
        arguments = [f"sim={choice}" if choice else f"sim.{TARGET}={sim[TARGET]}"]
        arguments += [
            f"sim.{key}={_as_argument_text(value)}" for key, value in values.items() if value not in (None, {})
        ]
        raise InputError(
            f"{path} was trained in an environment that names {code!r}, and code is imported only if you ask for it. "
            f"Give the recipe that trained it, another environment, or these arguments: {shlex.join(arguments)}"
        )
    return sim


def _find(path: str) -> Path | None:
    try:
        file = find_folder(path, files=[TRAINED_IN]) / TRAINED_IN
    except InputError:  # a user's own class may take any text as its path
        return None
    return file if file.exists() else None


def _find_above(path: str) -> Path | None:
    """Return the `TRAINED_IN` file of the off-policy result whose base policy is at `path`."""
    folder = user_path(path).resolve()
    while folder.name == _BASE and (folder.parent / MANIFEST).is_file():
        folder = folder.parent
    return file if (file := folder / TRAINED_IN).is_file() else None


def _sim_of_run(folder: Path) -> Any:
    """Return the `sim` section of the training run that `folder` is still part of."""
    config = folder.resolve().parent / _RUN_CONFIG
    if folder.resolve().name != _RUN_POLICY or not config.is_file():
        return None
    return read_stored(config).get("sim")


def _sim_of_spec(spec: EnvSpec | None) -> dict[str, Any] | None:
    """Rebuild the `sim` section from the spec, for a policy that was saved without one."""
    # A dataset from elsewhere may borrow a simulator's name. It has no protocol, and its suite is a folder's name.
    if spec is None or spec.simulator not in _OPENED_BY_SUITE or not spec.protocol:
        return None
    parts = spec.parts or (spec,)
    sim = {
        TARGET: compose_groups({"sim": spec.simulator})["sim"][TARGET],
        "suite": [part.suite for part in parts] if spec.parts else spec.suite,
        "tasks": [f"{part.suite}/{task.index}" for part in parts for task in part.tasks],
    }
    if len(limits := {task.max_steps for task in spec.tasks}) == 1:
        sim["max_steps"] = limits.pop()
    if len(sides := {side for size in spec.cameras.values() for side in size}) == 1:
        sim["image_size"] = sides.pop()
    if (kinds := spec.protocol.get("randomise", "none")) != "none" and spec.simulator.startswith("tabletop"):
        sim["randomise"] = kinds.split(", ")
    if (shift := spec.protocol.get("shift", "none")) != "none":
        sim["shift"] = shift
    if "layout shift" in spec.protocol.get("name", ""):
        sim["shift"] = "layout"
    if spec.protocol.get("renderer") in ("fast", "none"):
        sim["renderer"] = spec.protocol["renderer"]
    if spec.protocol.get("physics") == "lean":
        sim["physics"] = "lean"
    return sim


def _code_in(value: Any, key: str = "") -> Iterator[str]:
    """Yield each text within `value` that would import code, open a URL or be interpolated."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _code_in(each, str(name))
    elif isinstance(value, list):
        for each in value:
            yield from _code_in(each, key)
    elif isinstance(value, str):
        imports = key in (TARGET, "factory") or (key != "instruction" and _MODULE_OR_URL.match(value))
        if imports or "${" in value:
            yield value


def _as_argument_text(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.:/-]*", value)
    return value if is_word else escaped(json.dumps(value, ensure_ascii=False))
