"""What `policy=pi0_tiny` is."""

from pathlib import Path

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl_policies.lerobot.checkpoint import Manifest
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
_CAVEAT = "pi0_tiny starts from small random weights. It tries pi0's code; its scores say nothing about pi0."


def write_tiny_checkpoint(folder: Path, conventions: Conventions, spec: EnvSpec) -> None:
    from vla_rl_policies.pi0.random_checkpoint import write_random_checkpoint

    states, actions = conventions.state_size(spec), conventions.action.size
    write_random_checkpoint(
        folder,
        conventions,
        states,
        sizes=_SIZES,
        image_resolution=(_IMAGE, _IMAGE),
        chunk_size=_HORIZON,
        n_action_steps=_HORIZON,
        num_inference_steps=_DENOISING_STEPS,
        max_state_dim=max(_PADDED, states),
        max_action_dim=max(_PADDED, actions),
    )
    Manifest(conventions, _HORIZON, _DENOISING_STEPS, "auto", (_CAVEAT,)).write(folder, "pi0")
