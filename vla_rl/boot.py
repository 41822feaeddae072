"""The main script of a `ChildProcess`. It runs under any Python from 3.8 with NumPy, even without vla-rl installed."""

from __future__ import annotations

import json
import signal
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _PackageFinder:
    """Finds single packages of the parent process, without exposing the others that are installed beside them."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def main(entry: str, imports: str, *descriptors: str) -> None:
    """Set up the `imports` that the parent sent, and call `entry` (`module:function`) with the file descriptors."""
    for number in (signal.SIGINT, signal.SIGHUP):  # the parent handles these, and a child ends with its channel
        signal.signal(number, signal.SIG_IGN)
    first, last, lent = json.loads(imports)
    own = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    sys.path[:] = dict.fromkeys([*first, *own, *last])
    sys.meta_path.insert(0, _PackageFinder(lent))
    del sys.argv[1:]  # some simulators parse the command line
    try:
        import numpy  # noqa: F401
    except ImportError:
        sys.exit(f"{sys.executable} has no NumPy.")
    module, function = entry.split(":")
    getattr(import_module(module), function)(*map(int, descriptors))


if __name__ == "__main__":
    main(*sys.argv[1:])
