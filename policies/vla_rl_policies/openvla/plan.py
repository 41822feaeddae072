"""Everything about a policy but its weights, checked against the environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vla_rl.contracts import Conversion, EnvSpec, InputError
from vla_rl.policy import Motion
from vla_rl_policies.fine_tuning import with_demonstrated_range
from vla_rl_policies.openvla import statistics
from vla_rl_policies.openvla.checkpoint import ACTION_HEAD, PROPRIO, Checkpoint
from vla_rl_policies.openvla.manifest import L1, SEQUENTIAL, Manifest
from vla_rl_policies.openvla.prompts import Prompts
from vla_rl_policies.openvla.statistics import Bounds


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    manifest: Manifest
    prompts: Prompts
    action: Bounds
    state: Bounds | None  # None: no proprioception
    train: str
    caveats: tuple[str, ...] = ()  # for this run only
    conversion: Conversion = Conversion()  # noqa: RUF009 - it is frozen
    new_robot: bool = False  # the L1 head and the state projector may have another robot's sizes, or be absent


def make_plan(
    checkpoint: Checkpoint, manifest: Manifest, train: str, spec: EnvSpec, motions: Sequence[Motion], new_robot: bool
) -> Plan:
    """Refuse what cannot work. `motions` supply all statistics for a `new_robot`, and else those that do not fit."""
    conversion = manifest.conventions.conversion(spec)
    _check_inputs(checkpoint, manifest, new_robot)
    if motions:
        manifest = replace(manifest, conventions=with_demonstrated_range(manifest.conventions, spec))
    if new_robot:
        manifest, shown = statistics.demonstrated(replace(manifest, statistics=None, continuous=()), spec, motions)
        dataset, caveats = spec.suite, tuple(text for samples in shown.values() for text in samples.outliers())
        checkpoint = replace(checkpoint, statistics={dataset: statistics.measure(shown, manifest, len(motions))})
    else:
        dataset = _stored_dataset(checkpoint, manifest, spec)
        caveats = () if manifest.statistics else statistics.other_suites(dataset, spec)
    if motions and not new_robot:
        bounds, earlier = _bounds(checkpoint, dataset, manifest, spec), manifest.continuous
        manifest, shown = statistics.demonstrated(manifest, spec, motions)
        unfit = [index for index in manifest.continuous if index not in earlier]
        entry, changes = statistics.refitted(checkpoint.statistics[dataset], bounds, shown, unfit)
        checkpoint, caveats = (
            replace(checkpoint, statistics=checkpoint.statistics | {dataset: entry}),
            caveats + changes,
        )
    bounds, prompts = _bounds(checkpoint, dataset, manifest, spec), Prompts(checkpoint, spec)
    return Plan(
        checkpoint, manifest, prompts, bounds["action"], bounds.get("proprio"), train, caveats, conversion, new_robot
    )


def starts_head(checkpoint: Checkpoint, kind: str) -> bool:
    """Whether a base model is to get a new L1 head. Only fine-tuning accepts one."""
    return kind == L1 and checkpoint.manifest is None and not checkpoint.part(ACTION_HEAD)


def _stored_dataset(checkpoint: Checkpoint, manifest: Manifest, spec: EnvSpec) -> str:
    dataset, action = (
        statistics.choose_dataset(checkpoint, manifest.statistics, spec.suite),
        manifest.conventions.action,
    )
    if dataset is None:
        raise statistics.no_statistics(checkpoint, spec.suite)
    if checkpoint.manifest is None and (action.space != "cartesian" or action.indices("joints")):
        raise InputError(
            f"The conventions give {checkpoint.name} {action.space} actions. OpenVLA-OFT scales those "
            "and their grippers in another way, which is not supported. Use a checkpoint with Cartesian actions."
        )
    return dataset


def _bounds(checkpoint: Checkpoint, dataset: str, manifest: Manifest, spec: EnvSpec) -> dict[str, Bounds]:
    sizes = {"action": manifest.conventions.action.size, "proprio": manifest.conventions.state_size(spec)}
    return {part: Bounds.read(checkpoint, dataset, part, size) for part, size in sizes.items() if size}


def _check_inputs(checkpoint: Checkpoint, manifest: Manifest, new_robot: bool) -> None:
    cameras, state = manifest.conventions.cameras, manifest.conventions.state
    single = manifest.kind == SEQUENTIAL
    if len({camera.key for camera in cameras.values()}) < max(len(cameras), 1) or (single and len(cameras) > 1):
        raise InputError(
            f"The conventions feed the cameras {', '.join(cameras) or '(none)'}, but {manifest.kind} sees "
            f"{'exactly one' if single else 'one or more, each with a `key` of its own'}. "
            "Correct policy.conventions=; docs/openvla.md shows how."
        )
    if new_robot:
        return
    if checkpoint.part(PROPRIO) and not state:
        raise InputError(
            f"{checkpoint.name} has a {PROPRIO}, but the conventions give it no state. "
            "List the fields that it was trained on under `state` in policy.conventions=."
        )
    for name, needed in ((ACTION_HEAD, manifest.kind == L1), (PROPRIO, bool(state))):
        if needed and not checkpoint.part(name):
            raise InputError(f"{checkpoint.name} lacks the file of its {name}. Copy or download it again.")
