"""What every family does alike when `sft` starts from a base model, or moves a checkpoint to another robot."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vla_rl.contracts import AXIS_ANGLE, Camera, Conventions, EnvSpec, InputError, action_for, require
from vla_rl.policy import LIBERO, Motion, Policy, PolicyConfig

_ARM_POSE = ("eef_pos", "eef_quat", "finger_pos")
_SAME_AS_POSE = ("joint_pos", "gripper_pos")
# They follow the pace of execution, which a person and a policy do not share, and invite copying the last action.
ONLY_IF_NAMED = ("eef_force", "eef_torque", "eef_vel")


@dataclass
class FamilyConfig(PolicyConfig):
    """A family writes `_load`, whose `motions` are empty outside `sft`."""

    new_robot: bool = False  # for `sft`: take actions, cameras, state and statistics from the demonstrations

    def load(self, spec: EnvSpec, device: torch.device) -> Policy:
        require(not self.new_robot, "policy.new_robot", True, "false: only `vla-rl sft` moves a policy to a new robot")
        return self._load(spec, device, ())

    def load_for_sft(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy:
        policy = self._load(replace(spec, state_frame=None), device, motions)  # it may learn another frame
        policy.caveats += unread_inputs(
            policy.conventions, spec, stored_conventions(spec, motions).state if motions else ()
        )
        was, now = policy.conventions.state_frame, spec.state_frame
        if was and now and was != now and "eef_pos" in policy.conventions.state and not self.new_robot:
            policy.caveats += (
                f"The checkpoint knew the tool's position in the {was} frame, and learns the {now} frame.",
            )
        policy.conventions = policy.conventions.trained_in(spec)
        return policy

    @abstractmethod
    def _load(self, spec: EnvSpec, device: torch.device, motions: Sequence[Motion]) -> Policy: ...

    @contextmanager
    def _fitting(self, in_sft: bool) -> Iterator[None]:
        """Around the checks of a trained checkpoint against a spec. In `sft`, their refusals name the way out."""
        try:
            yield
        except InputError as error:
            if not in_sft or self.new_robot:
                raise
            raise type(error)(
                f"{error} To move the checkpoint to the robot of these demonstrations, give policy.new_robot=true."
            ) from error


def arm_state(spec: EnvSpec) -> tuple[str, ...]:
    """The tool's pose and the fingers if the environment gives them, as in LIBERO, and else all its fields."""
    return Conventions.state if set(_ARM_POSE) <= set(spec.state) else tuple(spec.state)


def unread_state(state: Sequence[str], spec: EnvSpec) -> tuple[str, ...]:
    """The fields of `spec` that would add to `state`, such as a goal. Joints add nothing to the pose of the tool."""
    read = {"eef_quat" if field == AXIS_ANGLE else field for field in state}
    known = read | set(_SAME_AS_POSE) if set(_ARM_POSE) <= read else read
    if spec.group == "robot":
        known = known | set(ONLY_IF_NAMED)
    return tuple(field for field in spec.state if field not in known)


def unread_inputs(conventions: Conventions, spec: EnvSpec, named: Sequence[str] = ()) -> tuple[str, ...]:
    """A caveat that names the cameras and the state which a policy of these `conventions` is not given."""
    unread = [f"the camera '{role}'" for role in spec.cameras if role not in conventions.cameras]
    wanted = [field for field in named if field in ONLY_IF_NAMED and field not in conventions.state]
    unread += [
        f"the state field '{field}'" for field in dict.fromkeys((*unread_state(conventions.state, spec), *wanted))
    ]
    return (f"The policy does not read {', '.join(unread)}.",) if unread else ()


def stored_conventions(spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
    """The dataset's. One of LIBERO that states none gets those which every library's LIBERO client uses."""
    usual = LIBERO if spec.simulator == "libero" else Conventions(spec.action, {}, arm_state(spec))
    return motions[0].conventions or usual


def demonstrated_conventions(spec: EnvSpec, motions: Sequence[Motion]) -> Conventions:
    """All that the demonstrations hold, in their own numbers, order and flips. Cameras are named by role."""
    stored = stored_conventions(spec, motions)
    cameras = {role: replace(stored.cameras.get(role, Camera(role)), key=role) for role in spec.cameras}
    state = tuple(field for field in stored.state if ("eef_quat" if field == AXIS_ANGLE else field) in spec.state)
    return Conventions(spec.action, cameras, state + unread_state(state, spec), stored.axis_angle)


def with_demonstrated_range(conventions: Conventions, spec: EnvSpec) -> Conventions:
    """Where the numbers mean the same, a fine-tuned policy takes the range and the scaling of what it is taught."""
    differs = action_for(conventions.action, spec.action).differences(spec.action)
    return conventions if differs else replace(conventions, action=spec.action)


def resized(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """`weight` cut or padded with zeros to `shape`, so that a new input has no effect until it is learnt."""
    shared = tuple(slice(min(sizes)) for sizes in zip(weight.shape, shape, strict=True))
    result = weight.new_zeros(tuple(shape))
    result[shared] = weight[shared]
    return result
