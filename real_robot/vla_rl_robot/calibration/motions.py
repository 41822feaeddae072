"""Driving the test motions through the safety layer, and recording what the arm and the cameras do."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.cameras.images import picture
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.safety import Space
from vla_rl_robot.settings import FrankaSettings

_POLL_S = 0.01
_JOINTS = [0, 1, 3]  # the base, the shoulder and the elbow
_ARM_M = 0.5  # what a radian of these counts for
_OUTSIDE_M = 0.005  # of the box, where a soft arm may hang
_PAUSE_S = 1.0  # before the first step and after the last
_STILL_M, _STILL_S = 0.0002, 0.5  # a step is over once the arm has moved so little for so long
_LONGEST_S = 5.0  # or so long after the command has arrived
_FOLLOWED = 0.25  # the least share of a step that tells anything
_TOUCH_N = 5.0  # friction and the model's errors change the estimate by less over a few centimetres
_PICTURE = 32, 32  # so coarse that a step moves the image by a pixel or two


@dataclass(frozen=True)
class Step:
    axis: int
    samples: slice


@dataclass
class Recording:
    """Commands and measurements are `[3]`, in metres along the three axes that are moved."""

    commanded_at: list[float] = field(default_factory=list)
    commanded: list[np.ndarray] = field(default_factory=list)
    measured_at: list[float] = field(default_factory=list)
    measured: list[np.ndarray] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    forces: list[np.ndarray] = field(default_factory=list)  # untared, one for each rest; none if the arm reports none
    pictures: dict[str, dict[float, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))  # by role and stamp
    frame_ages: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by their stamps


class Motions:
    """Out and back along x, y and z, or with three joints, from wherever the arm stands."""

    def __init__(self, config: FrankaSettings, client: BridgeClient, step_m: float) -> None:
        self._config, self._client, self._step_m = config, client, step_m
        self._cartesian = config.action.commanded is Space.POSE
        self._axes, self._metres = ([0, 1, 2], 1.0) if self._cartesian else (_JOINTS, _ARM_M)
        self._cameras = {role: replace(camera, fit="pad") for role, camera in config.sources().items()}
        self._recording, self._forces = Recording(), list[np.ndarray]()

    def plan(self, status: BridgeStatus) -> np.ndarray:
        """The step `[3]` of each axis, in its own unit: upwards if there is room, and else towards more room."""
        assert status.state is not None
        safety, position = self._config.safety, status.state.pose[:3]
        box_low, box_high = (np.array(corner) for corner in safety.box)
        if np.abs(np.clip(position, box_low, box_high) - position).max() > _OUTSIDE_M:
            raise InputError(
                f"The tool is at {position.round(3).tolist()}, outside the box from {box_low.tolist()} to "
                f"{box_high.tolist()}. Guide it into the box, clear of everything, and calibrate again."
            )
        low, high = (box_low, box_high) if self._cartesian else safety.joint_range()
        here, size = self._measured(status)[self._axes], self._step_m / self._metres
        below, above = here - np.array(low)[self._axes], np.array(high)[self._axes] - here
        if (room := self._metres * np.maximum(below, above).min()) < self._step_m:
            raise InputError(
                f"calibrate.step_m is {self._step_m:g}, but the limits leave only {room:.3f} m on one axis. Lower it."
            )
        signs = np.where(above >= below, 1.0, -1.0)
        if self._cartesian and above[2] >= size:
            signs[2] = 1.0
        return size * signs

    def describe(self, steps: np.ndarray) -> str:
        if self._cartesian:
            moves = [f"{1000 * step:+.0f} mm along {axis}" for step, axis in zip(steps, "xyz", strict=True)]
            return f"the tool moves {', '.join(moves)}, and back after each"
        moves = [f"joint {joint + 1} by {step:+.3f} rad" for step, joint in zip(steps, _JOINTS, strict=True)]
        return f"the arm turns {', '.join(moves)}, and back after each"

    def run(self, steps: np.ndarray) -> Recording:
        """Raises a RunError if the arm is held, touches something or does not follow."""
        start = self._sample().command
        assert start is not None
        self._client.bridge.tell("act", self._client.epoch, start)
        self._pause()
        self._weigh()
        for axis, step in enumerate(steps):
            self._step(axis, start + step * np.eye(7)[self._axes[axis]])
            self._step(axis, start)
        self._pause()
        self._client.bridge.tell("rest")
        return self._recording

    def _step(self, axis: int, target: np.ndarray) -> None:
        client, recording = self._client, self._recording
        first, began = len(recording.measured) - 1, client.now()
        limit = self._config.safety.translation_speed if self._cartesian else _ARM_M * self._config.safety.joint_speed
        client.bridge.tell("act", client.epoch, target)
        was = origin = recording.measured[first][axis]
        moved_at, followed = began, False
        while (now := self._sample().time) - began < self._step_m / limit + _LONGEST_S:
            position = recording.measured[-1][axis]
            if abs(position - was) > _STILL_M:
                was, moved_at = position, now
            followed = abs(position - origin) >= _FOLLOWED * self._step_m
            if followed and now - moved_at >= _STILL_S:
                break
        self._weigh()
        if not followed:
            client.bridge.tell("stop", "a calibration that the arm does not follow")
            raise RunError(
                f"The arm covered {1000 * abs(was - origin):.1f} mm of a step of {1000 * self._step_m:g} mm. Check "
                "that its controller is active and that nothing is in the way, or raise calibrate.step_m."
            )
        recording.steps.append(Step(axis, slice(first, len(recording.measured))))

    def _pause(self) -> None:
        began = self._client.now()
        while self._sample().time - began < _PAUSE_S:
            pass

    def _weigh(self) -> None:
        """Note the force of the arm at rest. One that differs from the first is a contact."""
        if not self._forces:
            return
        forces = self._recording.forces
        forces.append(np.mean(self._forces[-round(_STILL_S / 2 / _POLL_S) :], axis=0))
        if (change := np.linalg.norm(forces[-1] - forces[0])) > _TOUCH_N:
            self._client.bridge.tell("stop", "a contact in the calibration")
            raise RunError(
                f"The force changed by {change:.1f} N in one step, so the arm touches something. Guide it into free "
                "space, and calibrate again."
            )

    def _sample(self) -> BridgeStatus:
        client, recording, epoch = self._client, self._recording, self._client.epoch
        client.sleep(_POLL_S)
        status = client.status(frames=True)
        if status.epoch != epoch:
            raise RunError(f"The arm was held, so nothing was measured. {status.fault} Calibrate again.")
        client.bridge.tell("keep_alive", epoch)
        assert status.state is not None and status.command is not None
        recording.commanded_at.append(status.time)
        recording.commanded.append(self._metres * status.command[self._axes])
        recording.measured_at.append(status.state.stamp)
        recording.measured.append(self._metres * self._measured(status)[self._axes])
        if status.state.force is not None:
            self._forces.append(status.state.force + status.tare[:3])
        for role, camera in self._cameras.items():
            frame, pictures = status.frames[role], recording.pictures[role]
            recording.frame_ages[role].append(status.time - frame.stamp)
            if frame.stamp not in pictures:
                pictures[frame.stamp] = picture(frame, camera, _PICTURE).ravel()
        return status

    def _measured(self, status: BridgeStatus) -> np.ndarray:
        assert status.state is not None
        return status.state.pose if self._cartesian else status.state.joints
