"""What `policy=pi0_tiny` and `policy=pi05_tiny` are."""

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
_CAVEAT = "{0}_tiny starts from small random weights. It tries {0}'s code; its scores say nothing about {0}."


def write_tiny_checkpoint(folder: Path, kind: str, conventions: Conventions, spec: EnvSpec) -> None:
    from vla_rl_policies.pi0.random_checkpoint import write_random_weights, write_small_files

    states, actions = conventions.state_size(spec), conventions.action.size
    config = write_small_files(
        folder,
        kind,
        conventions,
        states,
        image_resolution=(_IMAGE, _IMAGE),
        chunk_size=_HORIZON,
        n_action_steps=_HORIZON,
        num_inference_steps=_DENOISING_STEPS,
        max_state_dim=max(_PADDED, states),
        max_action_dim=max(_PADDED, actions),
    )
    write_random_weights(folder, config, _SIZES)
    Manifest(conventions, _HORIZON, _DENOISING_STEPS, "auto", (_CAVEAT.format(kind),)).write(folder, kind)
