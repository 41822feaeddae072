"""Importing the module that defines a user's own task."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from vla_rl.contracts import InputError, require


def import_named(module: str, value: str, key: str = "sim.suite") -> ModuleType:
    """A `module` that the setting `key=value` needs, such as that of `sim.suite=module:name`."""
    require(all(part.isidentifier() for part in module.split(".")), key, value, "MODULE:NAME, without a path")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{key}={value} needs the module {module}, which cannot be imported under {sys.executable}: {error}. "
            "Install what is missing there, put its folder on PYTHONPATH, or name another Python with sim.python=PATH."
        ) from error
