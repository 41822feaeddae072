"""What `policy=pi0_tiny` is."""

from dataclasses import replace
from pathlib import Path

from vla_rl.contracts import Camera, Conventions, EnvSpec
from vla_rl_policies.pi0.checkpoint import Manifest
from vla_rl_policies.pi0.sizes import Sizes

_SIZES = Sizes(
    vocabulary=1536,
    vision_width=32,
    vision_depth=1,
    language_width=64,
    expert_width=64,
    depth=2,
    head_size=16,
)
_IMAGE = 56  # pixels: 4 × 4 patches
_HORIZON = 10
_DENOISING_STEPS = 4
_PADDED = 32  # π0's width of states and actions
_ACTION_STD = 0.3  # keeps most random actions inside [-1, 1]
_CAVEAT = "pi0_tiny starts from small random weights. It tries pi0's code; its scores say nothing about pi0."


def tiny_conventions(spec: EnvSpec) -> Conventions:
    """The environment's own actions and cameras, with LIBERO's mirroring and, if it has them, its state."""
    cameras = {role: Camera(f"observation.images.{role}", mirror=True) for role in spec.cameras}
    conventions = Conventions(spec.action, cameras)
    if {"eef_pos", "eef_quat", "finger_pos"} <= set(spec.state):
        return conventions
    return replace(conventions, state=tuple(spec.state))


def write_tiny_checkpoint(folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
    from vla_rl_policies.pi0.random_checkpoint import write_random_checkpoint

    states, actions = conventions.state_size(spec), conventions.action.size
    write_random_checkpoint(
        folder,
        conventions,
        state={"mean": [0.0] * states, "std": [1.0] * states},
        action={"mean": [0.0] * actions, "std": [_ACTION_STD] * actions},
        sizes=_SIZES,
        image_resolution=(_IMAGE, _IMAGE),
        chunk_size=_HORIZON,
        n_action_steps=_HORIZON,
        num_inference_steps=_DENOISING_STEPS,
        max_state_dim=max(_PADDED, states),
        max_action_dim=max(_PADDED, actions),
    )
    Manifest(conventions, _HORIZON, _DENOISING_STEPS, "auto", (_CAVEAT,)).write(folder)
