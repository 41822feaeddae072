"""Choosing, checking and computing the statistics that scale actions and states to [-1, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import EnvSpec, InputError, unknown
from vla_rl.policy import Motion, upload
from vla_rl_policies.openvla.actions import opening_from_env
from vla_rl_policies.openvla.checkpoint import STATISTICS, Checkpoint
from vla_rl_policies.openvla.manifest import Manifest
from vla_rl_policies.statistics import Samples

_EPSILON = 1e-8
_AT_AN_END = 1e-3  # of a gripper's travel


@dataclass(frozen=True)
class Bounds:
    """The 1st and 99th percentiles, which become −1 and 1. A coordinate that is not scaled has those very bounds."""

    low: Tensor
    span: Tensor

    def normalise(self, values: Tensor) -> Tensor:
        """Clipped, and 0 for a constant coordinate, as in OpenVLA's training data."""
        return self.unclipped(values).clamp(-1, 1)

    def unclipped(self, values: Tensor) -> Tensor:
        low, span = upload(self.low, values.device), upload(self.span, values.device)
        return torch.where(span > _EPSILON, 2 * (values - low) / (span + _EPSILON) - 1, 0.0)

    def unnormalise(self, values: Tensor) -> Tensor:
        return (values + 1) / 2 * (upload(self.span, values.device) + _EPSILON) + upload(self.low, values.device)

    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The value that normalises to 0, and the distance from it that normalises to 1."""
        half = self.span.double().numpy() / 2
        return self.low.double().numpy() + half, half

    @classmethod
    def read(cls, checkpoint: Checkpoint, key: str, part: str, size: int) -> "Bounds":
        """The bounds of the `size` coordinates of `part` ("action" or "proprio") in the dataset `key`."""
        where = f"The statistics '{key}' of {checkpoint.name}"
        try:
            stored = checkpoint.statistics[key][part]
            low, high = (np.array(stored[name], float) for name in ("q01", "q99"))
            scaled = np.array(stored.get("mask", np.ones_like(low)), bool)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{where} lack the numbers {part}.q01 and {part}.q99. Use the {STATISTICS} that its training wrote."
            ) from error
        if {low.shape, high.shape, scaled.shape} != {(size,)}:
            raise InputError(
                f"{where} have {low.size} numbers for `{part}`, and the conventions give {size}. "
                "Choose a policy.path= that was trained for this simulator, or correct policy.conventions=."
            )
        if not (np.isfinite(high - low).all() and (low <= high).all()):
            raise InputError(f"{where} must have finite {part}.q01 <= {part}.q99. Correct its {STATISTICS}.")
        low, span = np.where(scaled, low, -1.0), np.where(scaled, high - low, 2.0)
        return cls(torch.tensor(low, dtype=torch.float32), torch.tensor(span, dtype=torch.float32))


def choose_dataset(checkpoint: Checkpoint, chosen: str | None, suite: str) -> str | None:
    """The key of the `chosen` statistics, else of the suite's, else of the only ones."""
    keys = list(checkpoint.statistics)
    name = chosen or suite
    if found := [key for key in (name, f"{name}_no_noops") if key in keys]:
        return found[0]
    if chosen:
        raise unknown("policy.statistics", chosen, keys or ["(the checkpoint has none)"])
    return keys[0] if len(keys) == 1 else None


def other_suites(dataset: str, spec: EnvSpec) -> tuple[str, ...]:
    """A caveat if the checkpoint's only statistics are named after other suites of this simulator."""
    trained_on = dataset.removesuffix("_no_noops")
    unseen = [part.suite for part in spec.parts or (spec,) if part.suite not in trained_on.split("+")]
    if not unseen or not dataset.startswith(f"{spec.simulator}_"):
        return ()
    return (
        f"The checkpoint's action statistics are those of {trained_on}, so it was probably not trained on "
        f"{', '.join(unseen)}. Choose another policy.path=, or confirm them with policy.statistics={dataset}.",
    )


def no_statistics(checkpoint: Checkpoint, suite: str) -> InputError:
    fine_tune = "fine-tune it with `vla-rl sft`, which takes them from the demonstrations"
    if not checkpoint.statistics:
        return InputError(
            f"{checkpoint.name} has no action statistics: neither {STATISTICS} nor `norm_stats` in its config. "
            f"Copy the file that its training wrote, or {fine_tune}."
        )
    return InputError(
        f"{checkpoint.name} has no statistics for {suite}, but for: {', '.join(checkpoint.statistics)}. "
        f"Choose one with policy.statistics=, or {fine_tune}."
    )


def continuous_grippers(manifest: Manifest, actions: np.ndarray) -> tuple[int, ...]:
    """Those of `manifest`, and any other that the demonstrated `actions` `[N, D]` do not only open and close."""
    found = set(manifest.continuous)
    for index, ends in manifest.two_state_grippers.items():
        misses = np.abs(actions[:, index, None] - np.array(ends)).min(axis=1)
        if misses.max() > _AT_AN_END * abs(ends[0] - ends[1]):
            found.add(index)
    return tuple(sorted(found))


def demonstrated(manifest: Manifest, spec: EnvSpec, motions: Sequence[Motion]) -> tuple[Manifest, dict[str, Samples]]:
    """`manifest` with the grippers that `motions` show to be continuous, and the parts that have statistics."""
    conventions = manifest.conventions
    actions = conventions.conversion(spec).inverse(np.concatenate([motion.actions for motion in motions]))
    manifest = replace(manifest, continuous=continuous_grippers(manifest, actions))
    actions = opening_from_env(torch.from_numpy(actions), manifest.two_state_grippers).numpy()
    shown = {"action": Samples.of_actions([actions], conventions, bound=1.0)}
    if conventions.state:
        shown["proprio"] = Samples.of_states(motions, conventions, spec, bound=1.0)
    return manifest, shown


def measure(shown: dict[str, Samples], manifest: Manifest, episodes: int) -> dict[str, Any]:
    """One dataset's entry, in the form that OpenVLA's training writes. An opening is not scaled.

    The model clamps at `q01` and `q99`, so those hold the extremes.
    """
    entry: dict[str, Any] = {"num_transitions": len(shown["action"].values), "num_trajectories": episodes}
    for part, samples in shown.items():
        measured = samples.measure()
        entry[part] = {name: measured[name].tolist() for name in ("mean", "std", "min", "max", "q01", "q99")}
    grippers = manifest.two_state_grippers
    entry["action"]["mask"] = [index not in grippers for index in range(manifest.conventions.action.size)]
    return entry


def refitted(
    entry: dict[str, Any], bounds: dict[str, Bounds], shown: dict[str, Samples], unfit: Sequence[int]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A dataset's `entry` with the coordinates measured again that do not fit, and caveats that name them.

    `unfit` are action coordinates whose statistics are those of an opening, which they no longer are.
    """
    entry = dict(entry)
    caveats: list[str] = []
    for part, samples in shown.items():
        centre, scale = bounds[part].scaling()
        if part == "action":
            scale[list(unfit)] = 0.0  # which no varying coordinate fits
        caveats += samples.caveats(centre, scale)
        misfits, stored = samples.misfits(centre, scale), entry[part]
        measured = {**samples.measure(), "mask": np.ones_like(misfits)}
        changed = {name: np.where(misfits, measured[name], stored[name]).tolist() for name in stored.keys() & measured}
        entry[part] = stored | changed
    return entry, tuple(caveats)
