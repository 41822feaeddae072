"""The base classes of every family's settings, and the conventions that a policy gets when `sft` fine-tunes it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from vla_rl.contracts import (
    AXIS_ANGLE,
    MAX_WIDTH,
    Camera,
    Conventions,
    EnvSpec,
    InputError,
    action_for,
    bounded,
    require,
)
from vla_rl.policy import LIBERO, PRESETS, Motion, Policy, PolicyConfig, as_trained, list_files, load_conventions
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.precision import Precision

_ARM_POSE = ("eef_pos", "eef_quat", "finger_pos")
_SAME_AS_POSE = ("joint_pos", "gripper_pos")
# A policy reads these only if the conventions name them. They depend on the pace of execution, which differs between
# a person and a policy, and they tempt a policy to copy its last action.
OPT_IN_STATE_FIELDS = ("eef_force", "eef_torque", "eef_vel")

TrainedPart = Literal["expert", "lora", "full"]


@dataclass
class FamilyConfig(PolicyConfig):
    """The settings that all families share. A family implements `_load`."""

    new_robot: bool = False  # for `sft`: take actions, cameras, state and statistics from the demonstrations

    def load(self, spec: EnvSpec, device: torch.device) -> Policy:
        require(not self.new_robot, "policy.new_robot", True, "false: only `vla-rl sft` moves a policy to a new robot")
        return self._load(spec, device, ())

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        policy = self._load(replace(spec, state_frame=None), device, motions)  # it may learn another frame
        named = stored_conventions(spec, motions).state if motions else ()
        policy.caveats += unread_input_caveats(policy.conventions, spec, named)
        was, now = policy.conventions.state_frame, spec.state_frame
        if was and now and was != now and "eef_pos" in policy.conventions.state and not self.new_robot:
            policy.caveats += (
                f"The checkpoint knew the tool's position in the {was} frame, and learns the {now} frame.",
            )
        policy.conventions = policy.conventions.trained_in(spec)
        return policy

    @abstractmethod
    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        """Load the policy for `spec`. `motions` are the demonstrations in `sft`, and are empty otherwise."""

    @contextmanager
    def _suggest_new_robot(self, in_sft: bool) -> Iterator[None]:
        """Wrap checks of a checkpoint against an environment. In `sft`, their errors also suggest `new_robot`."""
        try:
            yield
        except InputError as error:
            if not in_sft or self.new_robot:
                raise
            raise type(error)(
                f"{error} To move the checkpoint to the robot of these demonstrations, give policy.new_robot=true."
            ) from error


@dataclass
class BackboneConfig(FamilyConfig):
    """The settings of a family whose backbone is large, and is frozen unless `train` says otherwise."""

    conventions: str | None = None  # "libero", "droid", or a YAML or JSON file; null: the checkpoint's
    precision: Precision = "auto"  # of the frozen backbone
    train: TrainedPart = "expert"  # the head alone, the head and adapters in the backbone (lora), or everything (full)
    lora_rank: int | None = bounded(None, ge=1, le=MAX_WIDTH)  # null: that of the checkpoint's adapters, else 32

    def unused_keys(self) -> dict[str, str]:
        return {} if self.train == "lora" else {"lora_rank": "policy.train is not lora"}

    def _as_trained(self, conventions: Conventions) -> Conventions:
        """Add the state frame and shares that the checkpoint stores. They override a preset's, but not a file's."""
        return as_trained(conventions, self.path, stated=self.conventions not in (None, *PRESETS))

    def _given_conventions(self) -> Conventions | None:
        return None if self.conventions is None else self._as_trained(load_conventions(self.conventions))

    def for_export(self) -> Self:
        """Load in float32 if there are adapters: they are merged in float32, and the export is checked in it."""
        has_adapters = self.path is not None and ADAPTERS in list_files(self.path)
        train = "expert" if self.train == "lora" else self.train  # new adapters would be merged for nothing
        return replace(self, precision="float32" if has_adapters else self.precision, train=train)


def arm_state(spec: EnvSpec) -> tuple[str, ...]:
    """The default state fields: the tool's pose and the fingers if `spec` has them, as in LIBERO, else all."""
    return Conventions.state if set(_ARM_POSE) <= set(spec.state) else tuple(spec.state)


def unread_state_fields(state: Sequence[str], spec: EnvSpec) -> tuple[str, ...]:
    """The fields of `spec` that would add information to `state`, such as a goal. Joints add none to a pose."""
    read = {"eef_quat" if field == AXIS_ANGLE else field for field in state}
    known = read | set(_SAME_AS_POSE) if set(_ARM_POSE) <= read else read
    if spec.group == "robot":
        known = known | set(OPT_IN_STATE_FIELDS)
    return tuple(field for field in spec.state if field not in known)


def unread_input_caveats(conventions: Conventions, spec: EnvSpec, named: Sequence[str] = ()) -> tuple[str, ...]:
    """A caveat that lists the cameras and state fields of `spec` which `conventions` do not feed to the policy.

    One of the `OPT_IN_STATE_FIELDS` is listed for a robot only if the dataset has `named` it.
    """
    unread = [f"the camera '{role}'" for role in spec.cameras if role not in conventions.cameras]
    wanted = [field for field in named if field in OPT_IN_STATE_FIELDS and field not in conventions.state]
    unread += [
        f"the state field '{field}'"
        for field in dict.fromkeys((*unread_state_fields(conventions.state, spec), *wanted))
    ]
    return (f"The policy does not read {', '.join(unread)}.",) if unread else ()


def stored_conventions(spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
    """The conventions that the dataset states, else the usual ones of LIBERO, else the environment's own."""
    usual = LIBERO if spec.simulator == "libero" else Conventions(spec.action, {}, arm_state(spec))
    return motions[0].conventions or usual


def demonstrated_conventions(spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
    """Conventions that read every input of the demonstrations, in their units, order and flips, keyed by role."""
    stored = stored_conventions(spec, motions)
    cameras = {role: replace(stored.cameras.get(role, Camera(role)), key=role) for role in spec.cameras}
    state = tuple(field for field in stored.state if ("eef_quat" if field == AXIS_ANGLE else field) in spec.state)
    return Conventions(spec.action, cameras, state + unread_state_fields(state, spec), stored.axis_angle)


def with_demonstrated_range(conventions: Conventions, spec: EnvSpec) -> Conventions:
    """Give `conventions` the action range of `spec`, provided that the actions of both have the same meaning."""
    differs = action_for(conventions.action, spec.action).differences(spec.action)
    return conventions if differs else replace(conventions, action=spec.action)


def pad_or_crop(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Crop `weight` to `shape` or pad it with zeros, so that a new input has no effect until it is learnt."""
    shared = tuple(slice(min(sizes)) for sizes in zip(weight.shape, shape, strict=True))
    result = weight.new_zeros(tuple(shape))
    result[shared] = weight[shared]
    return result
