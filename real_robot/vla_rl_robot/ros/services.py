"""Threads that call the controller's services, which the bridge's tick must not wait for."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np

from vla_rl_robot.driver import Stiffness
from vla_rl_robot.ros.bus import ServiceError
from vla_rl_robot.ros.settings import RosSettings

_CLOSE_S = 1.0

_PERIOD_S = 0.1
_SILENCE_S = 3.0  # for which the last answer stands: the manager answers nothing while it loads a controller

_RETRY_S = 1.0


class PollingThread(ABC):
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
        """Clean up, as the thread's last call."""

    def _run(self) -> None:
        while not self._closing.is_set():
            self._woken.clear()
            try:
                self._step()
            except Exception as error:  # a thread that died would leave its last verdict standing
                self.problem = str(error) or repr(error)
            self._woken.wait(self._period)
        self._finish()


class ControllerMonitor(PollingThread):
    """Asks the controller_manager whether the impedance controller is following our targets."""

    def __init__(self, config: RosSettings) -> None:
        super().__init__(_PERIOD_S)
        self.active = False  # by the last answer
        self._config, self._answered = config, time.monotonic()
        self.problem = self._silence = (
            f"{config.controller_manager} (robot.controller_manager) does not answer, so the controller's state is "
            "unknown. Launch it, or check robot.namespace. Without one, set robot.controller_manager=null."
        )

    def why_unavailable(self) -> str | None:
        overdue = time.monotonic() - self._answered > max(_SILENCE_S, self._config.safety.state_timeout)
        return self.problem or (self._silence if overdue else None)

    @abstractmethod
    def _poll(self) -> str | None:
        """Set `active`, and return why the arm may not move, or None."""

    def _step(self) -> None:
        try:
            self.problem = self._poll()
        except ServiceError:
            return
        self._answered = time.monotonic()

    def _not_loaded(self, loaded: list[str]) -> str:
        return (
            f"The controller '{self._config.controller_name}' is not loaded. {self._config.controller_manager} has "
            f"{', '.join(loaded) or 'none'}. Load it, or name yours in robot.controller."
        )


class StiffnessClient(PollingThread):
    """Sets a controller's stiffness. It retries until that succeeds, and restores the original at the end."""

    def __init__(self) -> None:
        super().__init__(_RETRY_S)
        self._wanted: Stiffness | None = None
        self._applied: Stiffness | None = None
        self._original: np.ndarray | None = None

    def request(self, stiffness: Stiffness) -> None:
        self._wanted = stiffness
        self.wake()

    def repeat(self) -> None:
        """Set the stiffness again, since the controller may have been reloaded."""
        self._applied = None
        self.wake()

    @abstractmethod
    def _read(self) -> np.ndarray:
        """Return the stiffness `[6]` of translation and of rotation on each axis."""

    @abstractmethod
    def _write(self, diagonal: np.ndarray) -> None:
        """Set the stiffness `[6]`. Raise a ServiceError unless the controller now has these values."""

    def _step(self) -> None:
        wanted = self._wanted
        if wanted is None or wanted == self._applied:
            return
        self._applied = None  # a refusal may have changed some of the values
        try:
            if self._original is None:
                self._original = self._read()
            self._write(wanted.diagonal(self._original))
        except ServiceError as error:
            self.problem = f"The stiffness of robot.compliance was not set. {error}"
        else:
            self._applied, self.problem = wanted, None

    def _finish(self) -> None:
        if self._original is not None:
            with suppress(ServiceError):
                self._write(self._original)
