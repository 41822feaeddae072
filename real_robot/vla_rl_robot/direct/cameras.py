"""Cameras that are read all the time, so that no frame waits in a queue."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import numpy as np

from vla_rl.contracts import InputError
from vla_rl_robot.direct.device import Device, library
from vla_rl_robot.direct.settings import CaptureConfig
from vla_rl_robot.driver import Frame

REALSENSE = "realsense:"
_RETRY_S = 0.1
_OLDEST_S = 5.0  # a capture time further back, or in the future, is on some other clock


def open_camera(role: str, source: str, capture: CaptureConfig) -> Camera:
    return (RealSense if source.startswith(REALSENSE) else OpenCV)(role, source, capture)


class Camera(Device, ABC):
    """One that dies keeps its last frame, whose age then holds the arm."""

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
                self._tell(error)
                self._closing.wait(_RETRY_S)
        with suppress(RuntimeError):  # it may have been unplugged
            self._release()


class OpenCV(Camera):
    """A device, a stream, or a video file that plays once at its own rate."""

    def _open(self, source: str, capture: CaptureConfig) -> None:
        self._cv2 = cv2 = library("cv2", self._key)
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


class RealSense(Camera):
    """Its colour stream."""

    def _open(self, source: str, capture: CaptureConfig) -> None:
        rs, serial = library("pyrealsense2", self._key), source[len(REALSENSE) :]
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


def _captured(claimed: float | None) -> float:
    now = time.monotonic()
    return claimed if claimed is not None and 0 <= now - claimed <= _OLDEST_S else now


def _frame(stamp: float, pixels: np.ndarray, encoding: str) -> Frame:
    height, width = pixels.shape[:2]
    return Frame(stamp, pixels.tobytes(), encoding if pixels.ndim == 3 else "mono8", height, width, pixels[0].nbytes)
