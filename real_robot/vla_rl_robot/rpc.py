"""Child processes that answer calls: the bridge, the virtual Franka, and a rehearsal's ROS node and master."""

from __future__ import annotations

import shutil
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from vla_rl.contracts import InputError, RunError
from vla_rl.process import ONE_THREAD, ChildProcess
from vla_rl.storage import user_path

_START_S = 300.0  # a first start may compile the virtual Franka's renderer


class RpcProcess:
    """A `ChildProcess` that first gets its settings, and then messages `(method, *arguments)`.

    It answers the settings, and each `ask`, with `(error, result)`. It ends when its channel closes, so it cannot
    outlive this process.

    Args:
        name: what errors call it.
        entry, python, variables: as for `ChildProcess`.
        sockets: handed to the child, and closed here.
    """

    def __init__(
        self,
        name: str,
        entry: str,
        config: object,
        python: str | None = None,
        variables: Mapping[str, str] | None = None,
        sockets: Sequence[socket.socket] = (),
    ) -> None:
        self._name, self._python, self._answered = name, python, False
        lend = ("vla_rl_robot", type(config).__module__.partition(".")[0])
        variables = {**ONE_THREAD, **(variables or {})}
        try:
            self._child = ChildProcess(entry, python, lend, variables, [each.fileno() for each in sockets])
        except OSError as error:
            raise InputError(f"robot.python={python} could not be started: {error.strerror}.") from error
        finally:
            for each in sockets:
                each.close()
        self.process, self._channel = self._child.popen, self._child.channel
        try:
            self.ask(config, timeout=_START_S)
        except BaseException:
            self.close()
            raise

    def tell(self, *message: Any) -> None:
        """Send a message that gets no answer."""
        try:
            self._channel.send(message)
        except OSError as error:
            raise self._died() from error

    def ask(self, *message: Any, timeout: float = 5.0) -> Any:
        """Send a message, and return the result or raise the child's error. A child that is silent is killed."""
        self.tell(*message)
        try:
            if not self._channel.waiting(timeout):
                self.process.kill()  # if it woke up, it would act on what is stale
                raise RunError(f"{self._name} was silent for {timeout:g} s and was stopped.")
            error, result = self._channel.receive()
        except (EOFError, OSError) as cause:
            raise self._died() from cause
        self._answered = True
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._channel.close()
        self._child.join()

    def _died(self) -> Exception:
        status = self._child.join()
        if self._python is not None and not self._answered:
            return InputError(
                f"robot.python={self._python} ended with status {status} before it answered. It must be Python 3.8 or "
                "newer, with NumPy and the robot's middleware."
            )
        return RunError(f"{self._name} ended with status {status}.")


def find_interpreter(given: str | None) -> str | None:
    """Return the absolute path of `robot.python`, which names a program or an environment. None stays None."""
    if given is None:
        return None
    path = user_path(given)
    if (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)) is None:
        raise InputError(f"robot.python={given} is neither a program nor an environment with a bin/python.")
    return str(user_path(found).absolute())
