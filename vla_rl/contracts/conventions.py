"""What a checkpoint expects of its inputs and means by its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from vla_rl.contracts.action import ActionSpec, Conversion
from vla_rl.contracts.errors import InputError, require, unknown
from vla_rl.contracts.observation import Array, Observation, flipped
from vla_rl.contracts.specs import EnvSpec

AXIS_ANGLE = "eef_axis_angle"
"""A state field that is derived from `eef_quat`."""

RESCALE_ADVICE = (
    "Set sim.rescale=false if they are in the units of the environment's Box, as recorded demonstrations usually are, "
    "or sim.rescale=true if -1 and 1 stand for the Box's ends."
)

OF_TRAINING = ("state_frame", "share", "rotation_share")
"""The fields that `Conventions` and `EnvSpec` have in common."""

DROID_VELOCITIES = ActionSpec(
    size=8, space="joint", mode="velocity", radians_per_unit=1.0, rate_hz=15.0, gripper_close=1.0, gripper_open=0.0
)
DROID_DELTAS = replace(DROID_VELOCITIES, mode="delta", radians_per_unit=0.2)
"""DROID calls its actions velocities, and executes each as a target up to 0.2 rad from the measured joints."""

MAX_SHARE = 2.0

_STATE_FRAMES = ("base", "world")
_BRANCHES = ("keep_sign", "positive_x", "shortest")


@dataclass(frozen=True)
class Camera:
    """`key` is the checkpoint's name for the camera. The flips apply to the upright, unmirrored frame."""

    key: str
    mirror: bool = False
    upside_down: bool = False


@dataclass(frozen=True)
class Conventions:
    """What a policy or a dataset means by its actions, frames and state.

    Attributes:
        cameras: the checkpoint's key and flips for each camera role.
        state: the fields that are joined into the state vector, in order.
        axis_angle: which of q and -q becomes a rotation vector: the simulator's own sign, x >= 0, or w >= 0. It matters
            because a gripper that points down is half a turn from the identity, where they give opposite vectors.
        columns: for datasets only, where a state field, `state` (the vector), `action` or `success` is stored.
        state_frame, share, rotation_share: those of the `EnvSpec` that the policy was trained in, or None if unknown.
            They are stored with that spec, and are no part of the policy's hash.
    """

    action: ActionSpec
    cameras: Mapping[str, Camera] = field(default_factory=dict)
    state: tuple[str, ...] = ("eef_pos", AXIS_ANGLE, "finger_pos")
    axis_angle: str = "keep_sign"
    columns: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict, compare=False)
    state_frame: str | None = field(default=None, compare=False)
    share: float | None = field(default=None, compare=False)
    rotation_share: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.axis_angle not in _BRANCHES:
            raise unknown("axis_angle branch", self.axis_angle, _BRANCHES)
        if self.state_frame not in (None, *_STATE_FRAMES):
            raise unknown("state_frame", self.state_frame, _STATE_FRAMES)
        for name in ("share", "rotation_share"):
            share = getattr(self, name)
            fits = share is None or (isinstance(share, (int, float)) and 0 < share <= MAX_SHARE)
            require(fits, name, share, f"above 0 and at most {MAX_SHARE:g}, or null")
        if self.share is None and not self.action.differences(DROID_VELOCITIES):
            per_action = self.action.radians_per_unit / self.action.rate_hz
            object.__setattr__(self, "share", per_action / DROID_DELTAS.radians_per_unit)

    def trained_in(self, other: EnvSpec | Conventions) -> Conventions:
        """Return these conventions with the state's frame and the shares of `other`."""
        return replace(self, **{name: getattr(other, name) for name in OF_TRAINING})

    def misfits(self, spec: EnvSpec, subject: str = "the policy") -> list[str]:
        """Return a clause for each way in which `spec`'s actions, cameras or state differ from these."""
        place = "robot" if spec.group == "robot" else "simulator"
        problems = [
            f"action {name} is {ours} for {subject} and {theirs} for the {place}"
            for name, (ours, theirs) in action_for(self.action, spec.action).differences(spec.action).items()
        ]
        for what, needed, offered in (
            ("camera", list(self.cameras), spec.cameras),
            ("state field", ["eef_quat" if name == AXIS_ANGLE else name for name in self.state], spec.state),
        ):
            problems += [
                f"{subject} needs the {what} '{name}' and the {place} has {', '.join(offered) or 'none'}"
                for name in needed
                if name not in offered
            ]
        return problems

    def conversion(self, spec: EnvSpec) -> Conversion:
        """Return the map to `spec`'s actions, for the caller to apply. Refuses what cannot be converted exactly."""
        conversion = action_for(self.action, spec.action).conversion(spec.action)
        if self.action.rescaled and scaling_in_doubt(self.action, spec) and conversion == Conversion():
            middle, half = spec.action.scale
            conversion = Conversion(tuple(range(len(half))), tuple(half.tolist()), tuple(middle.tolist()))
            converted = spec.action
        elif conversion in (None, Conversion()):
            converted = self.action
        else:
            converted = replace(spec.action, rescaled=self.action.rescaled)
        replace(self, action=converted).check(spec)
        assert conversion is not None
        return conversion

    def check(self, spec: EnvSpec) -> None:
        """Refuse an environment unless these actions mean the same there, and it has these cameras and this state."""
        if scaling_in_doubt(self.action, spec):
            raise InputError(f"{spec.choice} cannot tell how the policy's actions are meant. {RESCALE_ADVICE}")
        is_dataset = spec.action.rescaled is False and spec.simulator != "gymnasium"
        if not is_dataset and not self.misfits(spec) and self.action.exceeds(spec.action):
            raise InputError(
                f"The policy was taught actions beyond -1 and 1, which {spec.choice} would clip. If it takes them, "
                "state their range as sim.action.low and sim.action.high, or as `low` and `high` of your ActionSpec. "
                "To clip them, state -1 and 1."
            )
        if problems := self.misfits(spec):
            advice = "robot, or correct robot.action.* and robot.cameras" if spec.group == "robot" else "simulator"
            if spec.simulator in ("gymnasium", "isaac"):  # whose meanings the user states
                advice += ", or correct sim.action, sim.cameras and sim.state"
            raise InputError(
                f"The policy does not fit {spec.choice}: {'; '.join(problems)}. "
                f"Choose a policy= or policy.path= that was trained for this {advice}."
            )
        if "eef_pos" in self.state and {self.state_frame, spec.state_frame} == set(_STATE_FRAMES):
            raise InputError(
                f"The policy knows the tool's position in the {self.state_frame} frame, and {spec.choice} gives it in "
                f"the {spec.state_frame} frame. {_frame_advice(spec)}"
            )

    def state_size(self, spec: EnvSpec) -> int:
        return sum(3 if name == AXIS_ANGLE else spec.state[name] for name in self.state)

    def state_vector(self, observation: Observation) -> np.ndarray:
        """Return the state fields joined into float32 `[B, state_size]`."""
        state = observation.state
        parts = [
            axis_angle(state["eef_quat"], self.axis_angle) if name == AXIS_ANGLE else state[name] for name in self.state
        ]
        return np.concatenate(parts, axis=1).astype(np.float32)

    def frames(self, observation: Observation) -> dict[str, Array]:
        """Return uint8 `[B, H, W, 3]` by the checkpoint's key, flipped as it expects, on the observation's device."""
        turned = {}
        for role, camera in self.cameras.items():
            axes = [axis for axis, flip in ((1, camera.upside_down), (2, camera.mirror)) if flip]
            turned[camera.key] = flipped(observation.images[role], axes)
        return turned

    def to_dict(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if key != "columns" or value}
        values = {key: value for key, value in values.items() if key not in OF_TRAINING}
        return {**values, "action": self.action.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], source: str) -> Conventions:
        """The inverse of `to_dict`. `source` names the file in errors."""
        try:
            action = ActionSpec.from_dict(values["action"])
            if action.absolute and "rescaled" not in values["action"]:
                # Stored without the key, a policy's targets are shares of a Gymnasium environment's Box.
                action = replace(action, rescaled=True)
            parsed = {
                **values,
                "action": action,
                "cameras": {role: Camera(**camera) for role, camera in values["cameras"].items()},
                "state": tuple(values.get("state", cls.state)),
            }
            return cls(**parsed)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{source} does not hold valid conventions: {cause}. See docs/conventions.md for the keys."
            ) from error


def action_for(action: ActionSpec, target: ActionSpec) -> ActionSpec:
    """Return `action`, but read DROID's "velocities" as deltas if `target` executes them as DROID does."""
    if action.differences(DROID_VELOCITIES) or target.differences(DROID_DELTAS):
        return action
    return replace(target, rescaled=action.rescaled)


def _frame_advice(spec: EnvSpec) -> str:
    if spec.group != "robot":
        return "Fine-tune it with `vla-rl sft` on this simulator's demonstrations, or choose another policy."
    if spec.state_frame == "world":
        return "Leave out robot.state_frame."
    return (
        "Say where the arm's base stood in that world: robot.state_frame=libero_table or another scene of "
        "docs/conventions.md, or robot.state_frame='{base_position: [X,Y,Z]}'."
    )


def scaling_in_doubt(action: ActionSpec, spec: EnvSpec) -> bool:
    """Return whether a Gymnasium environment has guessed whether to rescale actions, and `action` disagrees."""
    chosen = spec.simulator == "gymnasium" and "rescale" not in spec.protocol
    return chosen and {action.rescaled, spec.action.rescaled} == {True, False}


def axis_angle(quat: np.ndarray, branch: str) -> np.ndarray:
    """Return the rotation vectors `[B, 3]` of xyzw quaternions `[B, 4]`, with angles in [0, 2π]."""
    if branch != "keep_sign":
        quat = np.where(quat[:, [0 if branch == "positive_x" else 3]] < 0, -quat, quat)
    w = np.clip(quat[:, 3:], -1.0, 1.0)
    sine = np.sqrt(1.0 - w * w)
    return np.where(sine > 1e-10, quat[:, :3] * 2.0 * np.arccos(w) / np.maximum(sine, 1e-10), 0.0)


def quaternion(vectors: np.ndarray) -> np.ndarray:
    """Return xyzw `[..., 4]` for rotation vectors `[..., 3]`. An angle beyond π gives w < 0, which keeps the sign."""
    vectors = vectors.astype(np.float64)
    angle = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.concatenate([vectors * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2)], axis=-1)
