"""Whether the impedance controller follows our targets, as its controller_manager tells."""

from __future__ import annotations

import time
from abc import abstractmethod

from vla_rl_robot.ros.bus import ServiceError
from vla_rl_robot.ros.settings import RosSettings
from vla_rl_robot.ros.worker import Worker

_PERIOD_S = 0.1
_SILENCE_S = 3.0  # for which the last answer stands: the manager answers nothing while it loads a controller


class ControllerMonitor(Worker):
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
        """Set `active`, and return why the arm may not move."""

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
