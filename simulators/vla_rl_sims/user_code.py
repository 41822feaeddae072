"""Importing the module that defines a user's own task."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require


def import_named(module: str, suite: str) -> ModuleType:
    """The `module` of `sim.suite=module:name`."""
    require(all(part.isidentifier() for part in module.split(".")), "sim.suite", suite, "MODULE:NAME, without a path")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"sim.suite={suite} needs the module {error.name}, which {sys.executable} cannot find. Install it "
            "there, or put its folder on PYTHONPATH."
        ) from error
