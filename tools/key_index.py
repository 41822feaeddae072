"""Write configs/keys.json from the settings' dataclasses."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any, get_type_hints

from hydra.utils import get_class

import vla_rl
from vla_rl.config.arguments import GROUPS, TARGET
from vla_rl.config.groups import compose_groups
from vla_rl.config.key_index import INDEX
from vla_rl.config.recipes import options
from vla_rl.config.values import bounds_of


def index_text() -> str:
    commands = {name: list(_sections(name)) for name in vla_rl.COMMANDS if name != "compare"}
    commands["doctor"] = commands["train"] + commands["doctor"]
    groups = {group: _classes(group) for group in GROUPS}
    classes = [pair for pairs in commands.values() for pair in pairs if pair[1]]
    classes += [(group, cls) for group in groups for cls in groups[group].values()]
    index = {
        "commands": {command: _by_section(pairs) for command, pairs in commands.items()},
        "groups": {group: _by_section(groups[group].items()) for group in groups},
        "largest": _largest(classes),
    }
    return json.dumps(index, indent=1) + "\n"


def _sections(command: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and class of each section that the command may load. The class of a group is None."""
    for name, cls in vars(import_module(f"vla_rl.commands.{command}")).items():
        if name.endswith("Settings") and isinstance(cls, type) and is_dataclass(cls):
            for field in fields(cls):
                hint = get_type_hints(cls)[field.name]
                yield field.name, hint if is_dataclass(hint) and field.name not in GROUPS else None


def _classes(group: str) -> dict[str, type]:
    """Return the group's classes by choice, the default first."""
    targets = {choice: compose_groups({group: choice})[group][TARGET] for choice in options(group)}
    default = compose_groups({}).get(group, {}).get(TARGET)
    return {choice: get_class(targets[choice]) for choice in sorted(targets, key=lambda each: targets[each] != default)}


def _by_section(classes: Iterable[tuple[str, Any]]) -> dict[str, str]:
    keys: dict[str, dict[str, None]] = {}
    for name, cls in classes:
        keys[name] = keys.get(name, {}) | dict.fromkeys(_keys(cls) if cls else ())
    return {name: " ".join(each) for name, each in keys.items()}


def _largest(classes: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """Return, for each integer key, the highest value that any class allows."""
    found: dict[str, float] = {}
    for section, cls in classes:
        for field in fields(cls):
            key, is_whole = f"{section}.{field.name}", get_type_hints(cls)[field.name] in (int, int | None)
            most = bounds_of(cls, field.name).get("le", math.inf) if is_whole else math.inf
            found[key] = max(found.get(key, 0), most)
    return {key: most for key, most in sorted(found.items()) if most < math.inf}


def _keys(cls: type) -> Iterator[str]:
    for field in fields(cls):
        hint = get_type_hints(cls)[field.name]
        if field.init:
            yield from (f"{field.name}.{key}" for key in _keys(hint)) if is_dataclass(hint) else [field.name]


if __name__ == "__main__":
    INDEX.write_text(index_text(), encoding="utf-8")
