"""The arm under franky's impedance controllers, which run at 1 kHz on a native thread."""

from __future__ import annotations

import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np

from vla_rl.contracts import InputError
from vla_rl_robot.compliance import Stiffness
from vla_rl_robot.direct.device import Device
from vla_rl_robot.direct.settings import DirectSettings
from vla_rl_robot.libfranka import described_arm, wrench_on_tool, wrong_arm
from vla_rl_robot.safety import ArmState, Space

_STOPPED = ("Reflex", "UserStopped", "AutomaticErrorRecovery")  # libfranka's modes
_RETRY_S = 0.1
_FIXES = {  # by franky's exception
    "RealtimeException": "Boot a PREEMPT_RT kernel and allow this user real-time priority, as docs/franka_direct.md "
    "describes. robot.waive_realtime=true skips this check, at the risk of reflexes from late packets.",
    "IncompatibleVersionException": "Install the build of franky-control for this arm's system version, as "
    "docs/franka_direct.md describes.",
    "CommandException": "In Desk, unlock the joints and clear any error. Release the user stop.",
}
_UNREACHED = "Check robot.host and the cable, activate FCI in Desk, and end any other program that controls the arm."


class Arm(Device):
    """Only a command that is no hold starts control. Until then, and after a reflex, the arm holds itself."""

    def __init__(self, franky: Any, config: DirectSettings) -> None:
        super().__init__("The arm")
        self._franky, self._config, self._poses = franky, config, config.action.commanded is Space.POSE
        self.state: ArmState | None = None
        self._commands: deque[tuple[np.ndarray, bool]] = deque(maxlen=1)
        self._tracker: Any = None
        self._stiffness = self._applied = Stiffness()  # asked for, and what the tracker has
        self._aborted = self._recover = False
        self._clock, self._read = -1, time.monotonic()  # the arm's own milliseconds, and when they were last read
        connected: Future[None] = Future()
        self._start(lambda: self._run(connected))
        try:
            connected.result()
        except Exception as error:
            fix = _FIXES.get(type(error).__name__, _UNREACHED)
            raise InputError(f"No connection to the arm at {config.host} ({str(error).strip()}). {fix}") from error
        found = described_arm(getattr(self._robot, "model_urdf", ""))  # builds for old systems have none
        if found not in (None, config.safety.arm):
            self.close()
            raise InputError(wrong_arm(f"the model that {config.host} sent", str(found), config.safety.arm))

    @property
    def in_control(self) -> bool:
        return self._tracker is not None

    def command(self, values: np.ndarray, holding: bool) -> None:
        self._commands.append((values, holding))

    def set_stiffness(self, stiffness: Stiffness) -> None:
        self._stiffness = stiffness

    def recover(self) -> None:
        """With no error to recover from, the spring stays on."""
        self._recover = self._aborted or self.state is None or self.state.reflex

    def _run(self, connected: Future[None]) -> None:
        """libfranka may give the thread that connects real-time priority, which the bridge's others must not share."""
        config, realtime = self._config, self._franky.RealtimeConfig
        try:
            self._robot = self._franky.Robot(
                config.host,
                default_torque_threshold=config.reflex.torque,
                default_force_threshold=config.reflex.force,
                realtime_config=realtime.Ignore if config.waive_realtime else realtime.Enforce,
            )
        except Exception as error:
            connected.set_exception(error)
            return
        connected.set_result(None)
        while not self._closing.wait(0.5 / config.control_hz):
            try:
                self._control()
            except Exception as error:  # franky's have no common base
                self._tell(error)
                self._aborted = True
                self._stop()
            try:
                self._measure()
            except Exception as error:
                self._tell(f"No state ({error}). If the connection was cut, start again.")
                self._closing.wait(_RETRY_S)
        self._stop()

    def _control(self) -> None:
        if self._tracker is not None and self._robot.poll_motion():  # raises what aborted the motion
            raise RuntimeError("Its controller has ended.")
        if self._recover:
            self._recover, self._told = False, ""
            self._stop()
            if not self._robot.recover_from_errors():
                raise RuntimeError("Error recovery failed. Release the user stop, or clear the error in Desk.")
            self._aborted = False
            self._commands.clear()
        if not self._commands:
            return
        values, holding = self._commands.pop()
        if self._tracker is None:
            if holding or self._aborted:
                return
            self._tracker = self._track()
        if (stiffness := self._stiffness) != self._applied:
            self._tracker.set_gains(gains=self._franky.CartesianImpedanceGains.diagonal(self._diagonal(stiffness)))
            self._applied = stiffness
        self._tracker.set_target(self._franky.Affine(values[:3], values[3:]) if self._poses else values)

    def _track(self) -> Any:
        """A new controller, whose first target is where the arm is."""
        franky, robot, stiffness = self._franky, self._robot, self._config.stiffness
        if not self._poses:
            return franky.JointImpedanceTracker(robot, stiffness=stiffness.joints)
        self._applied = self._stiffness
        return franky.CartesianImpedanceTracker(
            robot,
            gains=franky.CartesianImpedanceGains.diagonal(self._diagonal(self._applied)),
            posture_task=franky.PostureTask(robot.state.q, float(stiffness.posture)),
        )

    def _diagonal(self, stiffness: Stiffness) -> np.ndarray:
        own = self._config.stiffness
        return stiffness.diagonal(np.repeat((own.translation, own.rotation), 3))

    def _measure(self) -> None:
        """During control franky repeats its last state. One that is new came after the read before this one."""
        state = self._robot.state
        stamp, self._read = self._read, time.monotonic()
        if (clock := state.time.to_msec()) != self._clock:
            self._clock, tool = clock, state.O_T_EE
            pose = np.concatenate((tool.translation, tool.quaternion))
            reflex = self._aborted or state.robot_mode.name in _STOPPED
            force, torque = wrench_on_tool(tool.matrix, state.EE_T_K.matrix, state.K_F_ext_hat_K)
            self.state = ArmState(stamp, pose, np.array(state.q), force, reflex, torque)

    def _stop(self) -> None:
        """Bring the arm to rest and hand it back to its own controller, as far as it still listens."""
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            with suppress(Exception):
                tracker.stop()
