"""Laying one set of values over another."""

from collections.abc import Mapping
from typing import Any

from vla_rl.config.text import Written
from vla_rl.config.values import unpack

_PARTS = ("action", "safety", "gripper", "reset", "scene", "pace", "compliance", "teleop")


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers over earlier ones, key by key within each section."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, section in layer.items():
            if section is None or section == Written(""):  # a heading with nothing under it
                section = {} if name not in ("seed", "device") else section
            below = merged.get(name)
            both = isinstance(below, dict) and isinstance(section, dict)
            merged[name] = _joined(merged[name], section, name) if both else section
    return merged


def _joined(below: Mapping[str, Any], above: Mapping[str, Any], section: str) -> dict[str, Any]:
    """A table replaces the one below, but a robot's parts merge: setting one limit must not drop the others."""
    joined = {
        key: value
        for key, value in below.items()
        if not any(str(key).startswith(f"{table}.") for table in above if table not in _PARTS)
    }
    for key, value in above.items():
        if key in _PARTS:
            value = unpack(value, f"{section}.{key}")
            if isinstance(value, dict):
                for entry in value:  # `safety.dry_run` below must not outlive `safety: {dry_run: ...}` above
                    joined.pop(f"{key}.{entry}", None)
            if isinstance(below.get(key), dict) and (isinstance(value, dict | None) or value == Written("")):
                value = below[key] | (value if isinstance(value, dict) else {})
        joined[key] = value
    return joined
