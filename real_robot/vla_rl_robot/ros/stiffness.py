"""Setting a controller's stiffness through its services."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import suppress

import numpy as np

from vla_rl_robot.compliance import Stiffness
from vla_rl_robot.ros.bus import ServiceError
from vla_rl_robot.ros.worker import Worker

_RETRY_S = 1.0


class StiffnessClient(Worker):
    """It tries until the controller agrees, and gives the controller its own values back at the end."""

    def __init__(self) -> None:
        super().__init__(_RETRY_S)
        self._wanted: Stiffness | None = None
        self._applied: Stiffness | None = None
        self._original: np.ndarray | None = None

    def request(self, stiffness: Stiffness) -> None:
        self._wanted = stiffness
        self.wake()

    def repeat(self) -> None:
        """For a controller that may have been loaded again."""
        self._applied = None
        self.wake()

    @abstractmethod
    def _read(self) -> np.ndarray:
        """`[6]`: the stiffness of translation and of rotation on each axis."""

    @abstractmethod
    def _write(self, diagonal: np.ndarray) -> None:
        """Raises a ServiceError unless the controller now has these values."""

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
