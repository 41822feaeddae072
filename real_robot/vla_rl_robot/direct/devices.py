"""The arm, the hand and the cameras of `robot=franka_direct`. Each makes its blocking calls on threads of its own."""

from __future__ import annotations

import importlib
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import InputError
from vla_rl_robot.direct.settings import CaptureConfig, DirectSettings
from vla_rl_robot.driver import OPEN_WIDTH, Frame, GoalStatus, Stiffness
from vla_rl_robot.libfranka import described_arm, wrench_on_tool, wrong_arm
from vla_rl_robot.safety import ArmState, Space

_CLOSE_S = 3.0  # franky brings the arm to rest within 2 s, and a bridge is killed after 5

_STOPPED = ("Reflex", "UserStopped", "AutomaticErrorRecovery")  # libfranka's modes
_RETRY_S = 0.1
_FIXES = {  # by the name under which franky exports the exception
    "RealtimeException": "Boot a PREEMPT_RT kernel and allow this user real-time priority, as docs/franka_direct.md "
    "describes. robot.waive_realtime=true skips this check, at the risk of reflexes from late packets.",
    "IncompatibleVersionException": "Install the build of franky-control for this arm's system version, as "
    "docs/franka_direct.md describes.",
    "CommandException": "In Desk, unlock the joints and clear any error. Release the user stop.",
}
_UNREACHED = "Check robot.host and the cable, activate FCI in Desk, and end any other program that controls the arm."

_POLL_S = 0.01

REALSENSE = "realsense:"
_OLDEST_S = 5.0  # a capture time further back, or in the future, is on some other clock


class ThreadedDevice:
    """A device's threads, and its warnings to the operator."""

    def __init__(self, name: str) -> None:
        self._name, self._closing, self._warned = name, threading.Event(), ""
        self._threads: list[threading.Thread] = []

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join(_CLOSE_S)

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name=self._name, daemon=True))
        self._threads[-1].start()

    def _warn(self, trouble: object) -> None:
        """Print a problem once. The safety layer sees only a reflex or silence, and the operator needs the cause."""
        if (text := str(trouble)) != self._warned:
            print(f"{self._name}: {text}", file=sys.stderr, flush=True)
        self._warned = text


class FrankyArm(ThreadedDevice):
    """The arm under franky's impedance controllers, which run at 1 kHz on a native thread.

    The first command that is not a hold starts control. Until then, and after a reflex, the arm holds itself.
    """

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
            fixes = (fix for name, fix in _FIXES.items() if isinstance(error, getattr(franky, name, ())))
            fix = next(fixes, _UNREACHED)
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
        """Ask for error recovery. If there is no error, the controller keeps running."""
        self._recover = self._aborted or self.state is None or self.state.reflex

    def _run(self, connected: Future[None]) -> None:
        """Connect on this thread, since libfranka may give it real-time priority, which no other must get."""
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
            except Exception as error:  # franky's exceptions have no common base
                self._warn(error)
                self._aborted = True
                self._stop()
            try:
                self._measure()
            except Exception as error:
                self._warn(f"No state ({error}). If the connection was cut, start again.")
                self._closing.wait(_RETRY_S)
        self._stop()

    def _control(self) -> None:
        if self._tracker is not None and self._robot.poll_motion():  # raises what aborted the motion
            raise RuntimeError("Its controller has ended.")
        if self._recover:
            self._recover, self._warned = False, ""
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
        """Start a controller whose first target is where the arm is."""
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
        """Read the state. franky repeats it during control, so a new one is stamped with the previous read's time."""
        state = self._robot.state
        stamp, self._read = self._read, time.monotonic()
        if (clock := state.time.to_msec()) != self._clock:
            self._clock, tool = clock, state.O_T_EE
            pose = np.concatenate((tool.translation, tool.quaternion))
            reflex = self._aborted or state.robot_mode.name in _STOPPED
            force, torque = wrench_on_tool(tool.matrix, state.EE_T_K.matrix, state.K_F_ext_hat_K)
            self.state = ArmState(stamp, pose, np.array(state.q), force, reflex, torque)

    def _stop(self) -> None:
        """Bring the arm to rest and hand it back to its own controller, if it still responds."""
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            with suppress(Exception):
                tracker.stop()


class FrankyHand(ThreadedDevice):
    """The Franka Hand. A goal waits for the previous one, unless replaced. `report` gets the latest one's status."""

    def __init__(self, franky: Any, config: DirectSettings, report: Callable[[GoalStatus, str], None]) -> None:
        super().__init__("The hand")
        self._config, self._report = config.gripper, report
        try:
            self._gripper = franky.Gripper(config.host)
            state = self._gripper.state
        except Exception as error:  # franky's exceptions have no common base
            raise InputError(
                f"No connection to the Franka Hand at {config.host} ({str(error).strip()}). Check that it is "
                "mounted and is Desk's end effector, that no other program uses it, and that no firewall drops UDP."
            ) from error
        if state.max_width <= 0:
            raise InputError("The Franka Hand does not know its stroke. Empty it, and home it in Desk.")
        self._open = min(state.max_width, OPEN_WIDTH)
        self.width: float = state.width
        self.silent = False  # libfranka has given up waiting for its state
        self._waiting: bool | None = None  # the goal that waits: True to close
        self._goals = 0
        self._lock = threading.Lock()  # over those two and `report`, and never held while the hand is asked
        self._start(self._watch)
        self._start(self._obey)

    def grip(self, close: bool) -> None:
        with self._lock:
            self._waiting, self._goals = close, self._goals + 1
            self._report(GoalStatus.ACTIVE, "")

    def drop_waiting_goal(self) -> None:
        """Drop a goal that has not begun. One that has must finish, since a stop would release what is held."""
        with self._lock:
            if self._waiting is not None:
                self._waiting = None
                self._report(GoalStatus.FAILED, "The arm was held before the goal began.")

    def _watch(self) -> None:
        while not self._closing.is_set():
            try:
                self.width, self.silent = self._gripper.width, False  # waits for the next state
            except Exception as error:
                self.silent = True
                self._warn(f"No state ({error}).")
                self._closing.wait(_RETRY_S)

    def _obey(self) -> None:
        while not self._closing.wait(_POLL_S):
            with self._lock:
                close, self._waiting, number = self._waiting, None, self._goals
            if close is not None:
                error = self._execute(close)
                with self._lock:
                    if number == self._goals:
                        self._report(GoalStatus.FAILED if error else GoalStatus.SUCCEEDED, error)

    def _execute(self, close: bool) -> str:
        """Run a goal, and return its error, or "" for a success."""
        speed = self._config.speed
        try:
            if close:  # the hand keeps up its force only on an object that is as wide as expected: allow any
                succeeded = self._gripper.grasp(0.0, speed, self._config.force, OPEN_WIDTH, OPEN_WIDTH)
            else:
                succeeded = self._gripper.move(self._open, speed)
        except Exception as error:
            return str(error).strip() or repr(error)
        return "" if succeeded else "The hand reports that it did not succeed."


class CameraDevice(ThreadedDevice, ABC):
    """A camera that is read all the time, so that no frame waits in a queue.

    If it dies, its last frame stays, and that frame's age makes the safety layer hold the arm.
    """

    def __init__(self, role: str, source: str, capture: CaptureConfig) -> None:
        super().__init__(f"The {role} camera")
        self.frame: Frame | None = None
        self._key = f"robot.cameras.{role}={source}"
        self._open(source, capture)
        self._start(self._run)

    @abstractmethod
    def _open(self, source: str, capture: CaptureConfig) -> None: ...

    @abstractmethod
    def _read(self) -> Frame:
        """Wait for the next frame."""

    @abstractmethod
    def _release(self) -> None: ...

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                self.frame = self._read()
            except Exception as error:
                self._warn(error)
                self._closing.wait(_RETRY_S)
        with suppress(RuntimeError):  # it may have been unplugged
            self._release()


class OpenCVCamera(CameraDevice):
    """A device, a stream, or a video file that plays once at its own rate."""

    def _open(self, source: str, capture: CaptureConfig) -> None:
        self._cv2 = cv2 = import_library("cv2", self._key)
        self._video = video = cv2.VideoCapture(int(source) if source.isdecimal() else source)
        if not video.isOpened():
            raise InputError(
                f"{self._key} cannot be opened. Give a device's number or path, a video's path or URL, or "
                f"{REALSENSE}SERIAL. Check that this user may read it and that no other program has it open."
            )
        self._stamped, self._period, self._due = video.getBackendName() == "V4L2", 0.0, time.monotonic()
        if not source.isdecimal() and Path(source).is_file():
            rate = video.get(cv2.CAP_PROP_FPS)
            self._period = 1 / (rate if rate > 0 else capture.fps)
        else:
            video.set(cv2.CAP_PROP_FRAME_WIDTH, capture.width)
            video.set(cv2.CAP_PROP_FRAME_HEIGHT, capture.height)
            video.set(cv2.CAP_PROP_FPS, capture.fps)

    def _read(self) -> Frame:
        self._closing.wait(self._due - time.monotonic())
        self._due += self._period
        if not self._video.grab():
            raise RuntimeError("Its video has ended." if self._period else "It gives no frames.")
        stamp = _captured(self._video.get(self._cv2.CAP_PROP_POS_MSEC) / 1000 if self._stamped else None)
        decoded, pixels = self._video.retrieve()
        if not decoded:
            raise RuntimeError("A frame cannot be decoded.")
        return _frame(stamp, pixels, "bgr8")

    def _release(self) -> None:
        self._video.release()


class RealSenseCamera(CameraDevice):
    """The colour stream of a RealSense."""

    def _open(self, source: str, capture: CaptureConfig) -> None:
        rs, serial = import_library("pyrealsense2", self._key), source[len(REALSENSE) :]
        try:
            context = rs.context()
            serials = [each.get_info(rs.camera_info.serial_number) for each in context.query_devices()]
            if serial not in serials:
                raise InputError(f"{self._key} is not connected. RealSense cameras found: {serials or 'none'}.")
            wanted, self._pipeline = rs.config(), rs.pipeline(context)
            wanted.enable_device(serial)
            wanted.enable_stream(rs.stream.color, capture.width, capture.height, rs.format.rgb8, capture.fps)
            self._pipeline.start(wanted)
        except RuntimeError as error:
            raise InputError(
                f"{self._key} does not stream {capture.width}×{capture.height} at {capture.fps} Hz ({error}). Set "
                "robot.capture.* to a mode that it has, use a USB 3 port, and end any other program that has it open."
            ) from error

    def _read(self) -> Frame:
        colour = self._pipeline.wait_for_frames(1000).get_color_frame()
        age = time.time() - colour.get_timestamp() / 1000  # librealsense maps the camera's clock to the wall's
        return _frame(_captured(time.monotonic() - age), np.asarray(colour.get_data()), "rgb8")

    def _release(self) -> None:
        self._pipeline.stop()


def import_library(module: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_by} needs the 'robot' extra, but {sys.executable} has no {error.name}. In the vla-rl "
            "checkout, run `pip install '.[robot]'`, or set robot.python to an environment that has it."
        ) from error
    except ImportError as error:
        raise InputError(f"{needed_by} cannot load {module} ({error}). Install that system library.") from error


def open_camera(role: str, source: str, capture: CaptureConfig) -> CameraDevice:
    return (RealSenseCamera if source.startswith(REALSENSE) else OpenCVCamera)(role, source, capture)


def _captured(claimed: float | None) -> float:
    """Return the capture time that a camera claims if it is plausible, and otherwise the present time."""
    now = time.monotonic()
    return claimed if claimed is not None and 0 <= now - claimed <= _OLDEST_S else now


def _frame(stamp: float, pixels: np.ndarray, encoding: str) -> Frame:
    height, width = pixels.shape[:2]
    return Frame(stamp, pixels.tobytes(), encoding if pixels.ndim == 3 else "mono8", height, width, pixels[0].nbytes)
