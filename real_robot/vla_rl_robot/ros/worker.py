"""A thread for service calls, which the bridge's tick must not wait for."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod

_CLOSE_S = 1.0


class Worker(ABC):
    """Runs `_step` once a period, and sooner after `wake`."""

    def __init__(self, period: float) -> None:
        self.problem: str | None = None  # why the arm may not move, for the operator
        self._period, self._woken, self._closing = period, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=type(self).__name__, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._closing.set()
        self.wake()
        self._thread.join(_CLOSE_S)

    @abstractmethod
    def _step(self) -> None: ...

    def _finish(self) -> None:  # noqa: B027 - optional
        """The thread's last call."""

    def _run(self) -> None:
        while not self._closing.is_set():
            self._woken.clear()
            try:
                self._step()
            except Exception as error:  # a thread that died would leave its last verdict standing
                self.problem = str(error) or repr(error)
            self._woken.wait(self._period)
        self._finish()
