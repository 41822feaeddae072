"""Write configs/keys.json from the settings' dataclasses."""

import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import get_type_hints

from hydra.utils import get_class

import vla_rl
from vla_rl.config.arguments import GROUPS, TARGET
from vla_rl.config.groups import compose_groups
from vla_rl.config.key_index import INDEX
from vla_rl.config.recipes import options


def index_text() -> str:
    commands = {name: _sections(name) for name in vla_rl.__all__ if name.islower() and name != "compare"}
    commands["doctor"] = commands["train"] | commands["doctor"]
    return json.dumps({"commands": commands, "groups": {group: _classes(group) for group in GROUPS}}, indent=1) + "\n"


def _sections(command: str) -> dict[str, str]:
    """Of all the settings classes that the command may load. A group's keys follow from its choice."""
    keys: dict[str, dict[str, None]] = {}
    for name, cls in vars(import_module(f"vla_rl.cli.{command}")).items():
        if name.endswith("Settings") and isinstance(cls, type) and is_dataclass(cls):
            for field in fields(cls):
                hint = get_type_hints(cls)[field.name]
                own = _keys(hint) if is_dataclass(hint) and field.name not in GROUPS else ()
                keys[field.name] = keys.get(field.name, {}) | dict.fromkeys(own)
    return {name: " ".join(each) for name, each in keys.items()}


def _classes(group: str) -> dict[str, str]:
    targets = {choice: compose_groups({group: choice})[group][TARGET] for choice in options(group)}
    default = compose_groups({}).get(group, {}).get(TARGET)
    ordered = sorted(targets, key=lambda choice: targets[choice] != default)
    return {choice: " ".join(_keys(get_class(targets[choice]))) for choice in ordered}


def _keys(cls: type) -> Iterator[str]:
    for field in fields(cls):
        hint = get_type_hints(cls)[field.name]
        if field.init:
            yield from (f"{field.name}.{key}" for key in _keys(hint)) if is_dataclass(hint) else [field.name]


if __name__ == "__main__":
    INDEX.write_text(index_text(), encoding="utf-8")
