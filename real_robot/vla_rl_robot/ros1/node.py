"""The virtual Franka as franka_ros would present it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vla_rl_robot.ros.bus import Bus
from vla_rl_robot.ros.node import RosNode, exerted_wrench
from vla_rl_robot.ros1.controller import PARTS, RECONFIGURE, doubles, doubles_of
from vla_rl_robot.ros1.settings import Ros1Settings
from vla_rl_robot.ros1.transforms import transform_of
from vla_rl_robot.safety import ArmState

_MOST_DAMPING = (400.0, 30.0)  # SERL's
_IDENTITY = np.eye(4).ravel().tolist()


class Ros1Node(RosNode):
    def __init__(self, config: Ros1Settings, bus: Bus, send: Callable[[str, Any], None]) -> None:
        super().__init__(config, bus, send)
        self._name, law = config.controller_name, self._law
        names = [f"{part}_{gain}" for gain in ("stiffness", "damping") for part in PARTS]
        self._gains = dict(zip(names, (*law.stiffness, *(law.damping or ()))))
        self._most = dict(zip(names, (*law.most_stiffness, *_MOST_DAMPING)))
        self._states = bus.publisher(config.state_topic, "franka_msgs/FrankaState")
        self._serve_gripper(config, "franka_gripper")
        self._serve_recovery(config)
        slash = "" if law.damping else "/"  # SERL's name has none
        bus.serve(f"{config.controller_path}{slash}{RECONFIGURE}", "dynamic_reconfigure/Reconfigure", self._reconfigure)
        if manager := config.controller_manager:
            bus.serve(f"{manager}/list_controllers", "controller_manager_msgs/ListControllers", self._list)
        bus.start()

    def _publish_state(self, state: ArmState) -> None:
        measured = {
            "O_T_EE": transform_of(state.pose),
            "EE_T_K": _IDENTITY,
            "q": state.joints.tolist(),
            "K_F_ext_hat_K": exerted_wrench(state).ravel().tolist(),
            "O_F_ext_hat_K": exerted_wrench(state, in_base=True).ravel().tolist(),
        }
        self._states.send({**self._status(state), **measured})

    def _list(self, request: Any) -> dict[str, Any]:
        fields = {"name": self._name, "state": "running" if self._active["controller"] else "stopped"}
        return {"controller": [self._bus.message("controller_manager_msgs/ControllerState", fields)]}

    def _reconfigure(self, request: Any) -> dict[str, Any]:
        for name, value in doubles_of(request).items():
            if name in self._gains:
                self._gains[name] = min(max(value, 0.0), self._most[name])
        self._send("stiffness", tuple(self._gains.values()))
        return {"config.doubles": doubles(self._bus.message, self._gains)}
