"""The packages that a simulator needs, and where they are kept if they conflict with the trainer's."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vla_rl.contracts import InputError


@dataclass(frozen=True)
class SideEnvironment:
    """A simulator's requirements, and the virtual environment that `vla-rl setup` builds for them."""

    name: str  # as in sim=NAME
    pins: Mapping[str, str]  # the version of each distribution that the adapter is written for
    others: tuple[str, ...] = ()  # further requirements, for an environment without vla-rl's own
    extra: str | None = None  # the extra that installs it beside the trainer, if that can be done
    python_version: str | None = None  # None: the trainer's

    @property
    def folder(self) -> Path:
        return cache_folder() / "simulators" / self.name

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def receipt(self) -> Path:
        """The list of what was installed. It is written last, so an interrupted or outdated build does not count."""
        return self.folder / "requirements.txt"

    def requirements(self) -> list[str]:
        return [*(f"{name}=={version}" for name, version in self.pins.items()), *self.others]

    def built(self) -> bool:
        """Return whether the environment exists and was built for the present requirements."""
        whole = self.python.exists() and self.receipt.is_file()
        return whole and self.receipt.read_text(encoding="utf-8").splitlines() == self.requirements()

    def lacking(self) -> list[str]:
        """Return a phrase for each pin that this interpreter does not meet."""
        found = {name: installed_version(name) for name in self.pins}
        return [
            f"{name} {pin} (found {found[name] or 'none'})" for name, pin in self.pins.items() if found[name] != pin
        ]

    def require(self) -> None:
        """Refuse this interpreter unless it meets the pins."""
        if lacking := self.lacking():
            beside = f" Or install it beside the trainer: `pip install '.[{self.extra}]'` in the checkout."
            raise InputError(
                f"sim={self.name} needs {', '.join(lacking)} under {sys.executable}. Run `vla-rl setup "
                f"sim={self.name}` to give it an environment of its own, or name one with sim.python=PATH."
                f"{beside if self.extra else ''}"
            )


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def find_python(given: str) -> str:
    """Return the interpreter that `sim.python` names. Links are not followed, or a venv's Python would leave it."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    found = shutil.which(str(path / "bin" / "python") if path.is_dir() else os.path.expanduser(given))  # noqa: PTH111
    if found is None:
        raise InputError(
            f"sim.python={given} is neither a program nor an environment with a bin/python. Correct it, or "
            "leave it out and run `vla-rl setup` with the same sim=."
        )
    return str(Path(found).absolute())


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vla-rl"
