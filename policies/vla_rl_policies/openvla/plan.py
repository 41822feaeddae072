"""Everything about a policy but its weights, checked against the environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.policy import Motion
from vla_rl_policies.openvla.checkpoint import ACTION_HEAD, PROPRIO, Checkpoint
from vla_rl_policies.openvla.manifest import L1, SEQUENTIAL, Manifest
from vla_rl_policies.openvla.prompts import Prompts
from vla_rl_policies.openvla.statistics import Bounds, choose_dataset, measure, no_statistics, other_suites


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    manifest: Manifest
    prompts: Prompts
    action: Bounds
    state: Bounds | None  # None: no proprioception
    train: str
    caveats: tuple[str, ...] = ()  # for this run only


def make_plan(
    checkpoint: Checkpoint, manifest: Manifest, train: str, spec: EnvSpec, motions: Sequence[Motion] | None
) -> Plan:
    """Refuse what cannot work. `motions`, if given, supply absent statistics."""
    conventions = manifest.conventions
    conventions.check(spec)
    _check_inputs(checkpoint, manifest)
    dataset = choose_dataset(checkpoint, manifest.statistics, spec.suite)
    if motions and (dataset is None or starts_head(checkpoint, manifest.kind)):
        dataset = spec.suite
        checkpoint = replace(checkpoint, statistics={dataset: measure(motions, conventions)})
        manifest = replace(manifest, statistics=None)
    elif dataset is None:
        raise no_statistics(checkpoint, spec.suite)
    elif checkpoint.manifest is None and conventions.action.space != "cartesian":
        raise InputError(
            f"The conventions give {checkpoint.name} {conventions.action.space} actions. OpenVLA-OFT scales those "
            "and their grippers in another way, which is not supported. Use a checkpoint with Cartesian actions."
        )
    action = Bounds.read(checkpoint, dataset, "action", conventions.action.size)
    state = Bounds.read(checkpoint, dataset, "proprio", conventions.state_size(spec)) if conventions.state else None
    caveats = () if manifest.statistics else other_suites(dataset, spec)
    return Plan(checkpoint, manifest, Prompts(checkpoint, spec), action, state, train, caveats)


def starts_head(checkpoint: Checkpoint, kind: str) -> bool:
    """Whether a base model is to get a new L1 head. Only fine-tuning accepts one."""
    return kind == L1 and checkpoint.manifest is None and not checkpoint.part(ACTION_HEAD)


def _check_inputs(checkpoint: Checkpoint, manifest: Manifest) -> None:
    cameras, state = manifest.conventions.cameras, manifest.conventions.state
    single = manifest.kind == SEQUENTIAL
    if len({camera.key for camera in cameras.values()}) < max(len(cameras), 1) or (single and len(cameras) > 1):
        raise InputError(
            f"The conventions feed the cameras {', '.join(cameras) or '(none)'}, but {manifest.kind} sees "
            f"{'exactly one' if single else 'one or more, each with a `key` of its own'}. "
            "Correct policy.conventions=; docs/openvla.md shows how."
        )
    if checkpoint.part(PROPRIO) and not state:
        raise InputError(
            f"{checkpoint.name} has a {PROPRIO}, but the conventions give it no state. "
            "List the fields that it was trained on under `state` in policy.conventions=."
        )
    for name, needed in ((ACTION_HEAD, manifest.kind == L1), (PROPRIO, bool(state))):
        if needed and not checkpoint.part(name) and not starts_head(checkpoint, manifest.kind):
            raise InputError(f"{checkpoint.name} lacks the file of its {name}. Copy or download it again.")
