"""The trainer's end of one worker process."""

from __future__ import annotations

import importlib.util
import json
import os
import site
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vla_rl.contracts import InputError, RunError
from vla_rl.contracts.hosted import HostedConfig
from vla_rl.rollout.messages import decode, encode

# Workers already fill the cores; threads inside them only compete.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "LP_NUM_THREADS"), "1"
)


class Worker:
    """A fresh interpreter, so it inherits neither torch nor the user's main script."""

    def __init__(
        self, number: int, config: HostedConfig, python: str | None, variables: Mapping[str, str], frames: int = -1
    ) -> None:
        self._number, self._timeout_s, self._python = number, config.timeout_s, python
        self._answered = False
        boot, imports = Path(__file__).with_name("boot.py"), json.dumps(_imports(config, python))
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [python or sys.executable, str(boot), str(theirs.fileno()), str(frames), imports],
                    pass_fds=[each for each in (theirs.fileno(), frames) if each >= 0],
                    stdin=subprocess.DEVNULL,
                    env={**os.environ, **_ONE_THREAD, **variables},
                )
            except OSError as error:
                if python is None:
                    raise
                raise InputError(f"sim.python={python} could not be started: {error.strerror}.") from error

    def send(self, method: str, *arguments: object) -> None:
        try:
            self._connection.send_bytes(encode((method, arguments)))
        except OSError as error:
            raise self._died() from error

    def receive(self) -> Any:
        if not self._connection.poll(self._timeout_s):
            self._process.kill()
            raise RunError(
                f"Simulator worker {self._number} was silent for {self._timeout_s:g} s and was stopped. "
                "If the simulator is only slow, raise sim.timeout_s."
            )
        try:
            error, result = decode(self._connection.recv_bytes())
        except (EOFError, OSError) as cause:
            raise self._died() from cause
        self._answered = True
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        self._connection.close()

    def join(self) -> int:
        try:
            return self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _died(self) -> Exception:
        status = self.join()
        if self._python is not None and not self._answered and status >= 0:
            return InputError(
                f"sim.python={self._python} ended with status {status} before it answered. It must be Python 3.8 "
                "or newer, with NumPy and the simulator installed."
            )
        crash = "" if self._python else " sim.workers=0 shows a crash in this process."
        return RunError(
            f"Simulator worker {self._number} died with status {status}. Status -9 usually means "
            f"that memory ran out: lower sim.slots.{crash}"
        )


def ask_once(config: HostedConfig, method: str, python: str) -> Any:
    """What a method of `config` returns under another interpreter."""
    worker = Worker(0, config, python, {})
    try:
        worker.send("ask", config, method)
        return worker.receive()
    finally:
        worker.hang_up()
        worker.join()


def _imports(config: HostedConfig, python: str | None) -> tuple[list[str], list[str], dict[str, str]]:
    """Folders to search before and after the worker's own, and the folder of each package that it borrows."""
    path = [str(Path(entry).absolute()) for entry in sys.path]  # a user's own simulator must be found there too
    if python is None:
        return path, [], {}
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    own = [entry for entry in path if not any(Path(entry).is_relative_to(folder) for folder in installed)]
    lent = {}
    for name in ("vla_rl", "vla_rl_sims", type(config).__module__.partition(".")[0]):
        spec = importlib.util.find_spec(name) if name != "__main__" else None
        if spec is not None and spec.origin is not None:
            lent[name] = str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
    return [], [entry for entry in own if Path(entry).is_dir()], lent
