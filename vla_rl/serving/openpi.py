"""The messages of openpi's example clients for LIBERO and DROID, and the number of actions that each needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.contracts import AXIS_ANGLE, ActionSpec, Camera, Conventions, InputError, Observation
from vla_rl.contracts.conventions import DROID_DELTAS, DROID_VELOCITIES, quaternion
from vla_rl.policy import KNOWN
from vla_rl.serving.messages import Inputs, Message, resized

OPENPI_LIBERO = Conventions(
    ActionSpec(),
    {"scene": Camera("observation/image", mirror=True), "wrist": Camera("observation/wrist_image", mirror=True)},
    **KNOWN["libero"],
)
_STATE = "observation/state"
_LIBERO_STATE = {"eef_pos": 3, AXIS_ANGLE: 3, "finger_pos": 2}
_LIBERO_FIELDS = {"eef_pos": 3, "eef_quat": 4, "finger_pos": 2}
_DROID_CAMERAS = {"scene": Camera("observation/exterior_image_1_left"), "wrist": Camera("observation/wrist_image_left")}
_DROID_STATE = {"joint_pos": "observation/joint_position", "gripper_pos": "observation/gripper_position"}
OPENPI_DROID = Conventions(DROID_VELOCITIES, _DROID_CAMERAS, tuple(_DROID_STATE), **KNOWN["droid"])
_DROID_IMAGE = 224, 224


@dataclass(frozen=True)
class OpenpiClient:
    """One of openpi's example clients."""

    name: str
    executes: int  # how many actions of each answer it executes
    option: str  # its command-line option that changes `executes`
    length: int | None = None  # the length that it asserts of an answer; None: at least `executes`


LIBERO = OpenpiClient("LIBERO", 5, "replan_steps")
DROID = OpenpiClient("DROID", 8, "open_loop_horizon", length=10)


class Translator:
    """Turns openpi's keys into ours. `conventions` give the policy's own state vector and its cameras' flips."""

    def __init__(self, inputs: Inputs, conventions: Conventions, action: ActionSpec) -> None:
        self._inputs, self._conventions, self._action = inputs, conventions, action
        self._own = {name: 3 if name == AXIS_ANGLE else inputs.state[name] for name in conventions.state}

    def translate(self, message: Message) -> tuple[Message, OpenpiClient | None]:
        """Return the message with our keys added where it lacks them, and the example client that sent it, if any."""
        example = None
        if not self._inputs.lacking(message):
            return message, None
        if _DROID_STATE["joint_pos"] in message or _DROID_CAMERAS["scene"].key in message:
            example, cameras, state = DROID, _DROID_CAMERAS, self._droid_state(message)
        elif _STATE in message or any(camera.key in message for camera in OPENPI_LIBERO.cameras.values()):
            is_libero, state = self._vector_state(message)
            cameras = dict(OPENPI_LIBERO.cameras) if is_libero else self._own_cameras()
            sized_alike = is_libero or sum(self._own.values()) == sum(_LIBERO_STATE.values())
            example = LIBERO if sized_alike and self._action.size == OPENPI_LIBERO.action.size else None
        else:
            return message, None
        ours = {f"state/{name}": values for name, values in state.items()}
        for place, role in self._roles().items():
            if f"images/{role}" not in message:
                ours[f"images/{role}"] = self._upright(message, cameras[place])
        return {**ours, **message}, example

    def _roles(self) -> dict[str, str]:
        """Return the policy's camera roles that stand for openpi's "scene" and "wrist"."""
        roles = sorted(self._inputs.cameras, key=lambda role: role not in ("scene", "wrist"))
        found: dict[str, str] = {}
        for role in roles:
            found.setdefault("wrist" if "wrist" in role or "hand" in role else "scene", role)
        return found

    def _own_cameras(self) -> dict[str, Camera]:
        """Return the cameras of another robot's client, whose frames are flipped as in the policy's dataset."""
        cameras = {}
        for place, role in self._roles().items():
            own = self._conventions.cameras.get(role, Camera(role))
            cameras[place] = Camera(OPENPI_LIBERO.cameras[place].key, own.mirror, own.upside_down)
        return cameras

    def _upright(self, message: Message, camera: Camera) -> np.ndarray:
        """Return upright uint8 frames. Like openpi's server, take channels first and floats from 0 to 1 too."""
        frames = self._inputs.array(message, camera.key, 3)
        if frames.ndim < 3 or 3 not in (frames.shape[-1], frames.shape[-3]):
            raise InputError(f"{camera.key} has the shape {list(frames.shape)}, and must be RGB, [H, W, 3].")
        if frames.shape[-1] != 3:
            frames = np.moveaxis(frames, -3, -1)
        if frames.dtype.kind == "f" and ((frames >= 0) & (frames <= 1)).all():
            frames = (255 * frames).round().astype(np.uint8)
        if frames.dtype != np.uint8:
            raise InputError(f"{camera.key} is {frames.dtype}, and must be uint8, or floats from 0 to 1.")
        flips = {-3: camera.upside_down, -2: camera.mirror}
        return np.flip(frames, tuple(axis for axis, flip in flips.items() if flip))

    def _vector_state(self, message: Message) -> tuple[bool, dict[str, np.ndarray]]:
        """Return whether the message is LIBERO's, and its state by field."""
        own_size, libero_size = sum(self._own.values()), sum(_LIBERO_STATE.values())
        reads_libero = self._inputs.state.items() <= _LIBERO_FIELDS.items()
        if _STATE not in message and not any(key.startswith("state/") for key in self._inputs.lacking(message)):
            return reads_libero and self._action.size == OPENPI_LIBERO.action.size, {}
        vector = self._inputs.array(message, _STATE, 1)
        size = vector.shape[-1]
        if size == own_size:
            return list(self._own.items()) == list(_LIBERO_STATE.items()), _split(vector, self._own)
        if size == libero_size and reads_libero:
            return True, _split(vector, _LIBERO_STATE)
        if not self._inputs.state:
            return False, {}
        fields = ", ".join(f"{name} ({size})" for name, size in self._own.items())
        raise InputError(f"{_STATE} has the shape {list(vector.shape)}, and must have [{own_size}]: {fields}.")

    def _droid_state(self, message: Message) -> dict[str, np.ndarray]:
        action = self._action
        velocities = action.size == 8 and all(part.mode == "velocity" for part in action.coordinates[:7])
        if not velocities and action.differences(DROID_DELTAS):
            raise InputError(
                f"These are the keys of openpi's DROID client, which executes 7 joint velocities and a gripper. This "
                f"policy gives {action.size} numbers ({action.space}, {action.coordinates[0].mode}). Serve a DROID "
                "policy, or have a client that executes these actions send the keys in docs/serving.md."
            )
        state = {name: self._inputs.array(message, key, 1) for name, key in _DROID_STATE.items()}
        if list(self._own.values()) == [8]:  # one field, in which a dataset has joined the two
            return dict.fromkeys(self._own, np.concatenate(list(state.values()), axis=-1))
        return state


def _split(vector: np.ndarray, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    fields = dict(zip(sizes, np.split(vector, np.cumsum(list(sizes.values()))[:-1], axis=-1), strict=True))
    if AXIS_ANGLE in fields:
        with np.errstate(invalid="ignore", over="ignore"):  # what is not finite is refused by name afterwards
            fields.setdefault("eef_quat", quaternion(fields.pop(AXIS_ANGLE)))
    return fields


def lengthened(actions: np.ndarray, length: int, action: ActionSpec) -> np.ndarray:
    """Pad `[N, D]` to `length` with actions that hold the robot still. If none is known to, add nothing."""
    held = [part.kind == "gripper" or part.mode == "absolute" for part in action.coordinates]
    zero_rests = [part.mode in ("delta", "target_delta", "velocity") for part in action.coordinates]
    if len(actions) >= length or not np.logical_or(held, zero_rests).all():
        return actions
    still = np.where(held, actions[-1], 0).astype(actions.dtype)
    return np.concatenate([actions, np.tile(still, (length - len(actions), 1))])


def as_libero(observation: Observation, row: int) -> dict[str, Any]:
    """Return what openpi's LIBERO example sends, but for its resizing, which the server repeats."""
    one = observation.take([row])
    frames = {key: frame[0] for key, frame in OPENPI_LIBERO.frames(one).items()}
    return {**frames, _STATE: OPENPI_LIBERO.state_vector(one)[0], "prompt": one.instructions[0]}


def as_droid(observation: Observation, row: int) -> dict[str, Any]:
    """Return what openpi's DROID example sends."""
    one = observation.take([row])
    frames = {key: resized(frame, _DROID_IMAGE)[0] for key, frame in OPENPI_DROID.frames(one).items()}
    return {**frames, **{key: one.state[name][0] for name, key in _DROID_STATE.items()}, "prompt": one.instructions[0]}
