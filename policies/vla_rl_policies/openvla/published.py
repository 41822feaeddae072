"""The published LIBERO checkpoints, and what is assumed of a checkpoint that another library wrote."""

from collections.abc import Sequence
from dataclasses import replace

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.hub import split_reference
from vla_rl.policy import PRESETS, MissingConventions, Motion, load_conventions
from vla_rl_policies.fine_tuning import demonstrated_conventions
from vla_rl_policies.openvla.checkpoint import PROPRIO, Checkpoint, advice
from vla_rl_policies.openvla.manifest import BIDIRECTIONAL, CAUSAL, L1, PARALLEL, SEQUENTIAL, Manifest
from vla_rl_policies.openvla.plan import starts_head

_SUITES = ("spatial", "object", "goal", "10")
PUBLISHED = {
    SEQUENTIAL: {f"libero_{suite}": f"openvla/openvla-7b-finetuned-libero-{suite}" for suite in _SUITES},
    PARALLEL: {
        **{f"libero_{suite}": f"Haozhan72/Openvla-oft-SFT-libero-{suite}-traj1" for suite in _SUITES},
        "libero_10": "Haozhan72/Openvla-oft-SFT-libero10-traj1",
    },
    L1: {f"libero_{suite}": f"moojink/openvla-7b-oft-finetuned-libero-{suite}" for suite in _SUITES},
}
"""By kind and suite."""

OFT_HORIZON = 8  # a constant of OFT's code for LIBERO, which no checkpoint stores
ASSUMED_CONVENTIONS = (
    "The checkpoint does not state its conventions, so those of OpenVLA's LIBERO datasets are assumed, with the "
    "wrist camera only if it has proprioception. Confirm them with policy.conventions=libero, or give a file."
)
ASSUMED_ATTENTION = (
    "The checkpoint does not state its attention, so OFT's bidirectional one is assumed. Confirm it with "
    "policy.attention=bidirectional, or give causal if it was trained on stock transformers or flash attention."
)


def default_path(kind: str, spec: EnvSpec) -> str:
    if spec.simulator != "libero" or spec.suite not in PUBLISHED[kind]:
        raise InputError(f"No published {kind} checkpoint fits {spec.choice} on {spec.suite}. {advice(kind)}")
    return PUBLISHED[kind][spec.suite]


def read_conventions(name: str, checkpoint: Checkpoint, kind: str) -> Conventions:
    """`policy.conventions`, less what the checkpoint has no input for. A file's cameras are taken as they are."""
    conventions = load_conventions(name)
    if checkpoint.part(PROPRIO) or starts_head(checkpoint, kind):
        return conventions
    count = len(checkpoint.manifest.conventions.cameras) if checkpoint.manifest else 1
    cameras = list(conventions.cameras.items())[: count if name in PRESETS else None]
    return replace(conventions, cameras=dict(cameras), state=())


def dataset_conventions(
    kind: str, spec: EnvSpec, motions: Sequence[Motion], has_state: bool, first: str = "scene"
) -> Conventions:
    """Those of the demonstrations, with the camera `first` in front. OpenVLA itself sees only one."""
    conventions = demonstrated_conventions(spec, motions)
    cameras = sorted(conventions.cameras.items(), key=lambda pair: pair[0] != first)
    if not cameras:
        raise InputError(f"{kind} needs a camera, and is given none. policy=mini_blind learns from the state alone.")
    state = conventions.state if has_state else ()
    return replace(conventions, cameras=dict(cameras[: 1 if kind == SEQUENTIAL else None]), state=state)


def assume_manifest(checkpoint: Checkpoint, kind: str, given: Conventions | None, spec: EnvSpec) -> Manifest:
    known = split_reference(checkpoint.source)[0] in PUBLISHED[kind].values()
    if given is None and not known and spec.simulator != "libero":
        raise MissingConventions(
            f"{checkpoint.name} does not say what its cameras and actions mean, and there is no usual answer "
            f"for {spec.choice}. Give policy.conventions=FILE; docs/openvla.md shows how to write it."
        )
    caveats = [ASSUMED_CONVENTIONS] if kind == SEQUENTIAL else [ASSUMED_CONVENTIONS, ASSUMED_ATTENTION]
    horizon, attention = (1, CAUSAL) if kind == SEQUENTIAL else (OFT_HORIZON, BIDIRECTIONAL)
    conventions = given or read_conventions("libero", checkpoint, kind)
    return Manifest(kind, conventions, horizon, horizon, attention, caveats=() if known else tuple(caveats))
