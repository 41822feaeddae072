"""Starting one of our functions in a fresh interpreter, which inherits neither torch nor the user's main script."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# Such processes already fill the cores; threads inside them only compete.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "LP_NUM_THREADS"), "1"
)


def spawn(
    entry: str, descriptors: Sequence[int], python: str | None, lend: Iterable[str], variables: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Call `entry`, a `module:function`, with `descriptors`, of which -1 is none.

    Another `python` than this one borrows the packages named in `lend`, and no others.
    """
    boot, imports = Path(__file__).with_name("boot.py"), json.dumps(_imports(python, lend))
    return subprocess.Popen(
        [python or sys.executable, str(boot), entry, imports, *map(str, descriptors)],
        pass_fds=[each for each in descriptors if each >= 0],
        stdin=subprocess.DEVNULL,
        env={**os.environ, **_ONE_THREAD, **variables},
    )


def reap(process: subprocess.Popen[bytes]) -> int:
    """The exit status of a process that has been told to end. One that does not is killed."""
    try:
        return process.wait(timeout=5)
    except subprocess.TimeoutExpired:
        process.kill()
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot even die
        process.wait(timeout=30)
    return -signal.SIGKILL if process.returncode is None else process.returncode


def _imports(python: str | None, lend: Iterable[str]) -> tuple[list[str], list[str], dict[str, str]]:
    """Folders to search before and after the child's own, and the folder of each package that it borrows."""
    path = [str(Path(entry).absolute()) for entry in sys.path]  # a user's own simulator must be found there too
    if python is None:
        return path, [], {}
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    own = [entry for entry in path if not any(Path(entry).is_relative_to(folder) for folder in installed)]
    lent = {}
    for name in ("vla_rl", *lend):
        spec = importlib.util.find_spec(name) if name != "__main__" else None
        if spec is not None and spec.origin is not None:
            lent[name] = str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
    return [], [entry for entry in own if Path(entry).is_dir()], lent
