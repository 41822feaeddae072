"""OpenVLA's action scale: the statistics that map actions and states to [-1, 1], the token bins, and grippers.

The model gives a two-state gripper as an opening, from 0 (closed) to 1 (open).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import EnvSpec, InputError, unknown
from vla_rl.policy import Motion, upload
from vla_rl_policies.openvla.checkpoint import STATISTICS, Grippers, OpenVLACheckpoint, OpenVLAManifest
from vla_rl_policies.statistics import FeatureSamples

_EPSILON = 1e-8
_GRIPPER_TOLERANCE = 1e-3  # within this fraction of its travel from an end, a gripper is fully open or closed


@dataclass(frozen=True)
class Bounds:
    """Maps the 1st and 99th percentiles to −1 and 1. A coordinate that is not scaled has −1 and 1 as its bounds."""

    low: Tensor
    span: Tensor

    def normalise(self, values: Tensor) -> Tensor:
        """Normalise and clip, with 0 for a constant coordinate, as in OpenVLA's training data."""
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
    def read(cls, checkpoint: OpenVLACheckpoint, key: str, part: str, size: int) -> "Bounds":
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


def to_bins(actions: Tensor, bins: int) -> Tensor:
    """Map each action to a token: the index of the last edge that it reaches, of `bins` even edges on [-1, 1]."""
    edges = torch.linspace(-1, 1, bins, dtype=torch.float64, device=actions.device)
    return torch.bucketize(actions.double().clamp(-1, 1).contiguous(), edges, right=True) - 1


def from_bins(tokens: Tensor, bins: int) -> Tensor:
    """Map each token to the middle of its bin. The last edge has no bin of its own, and shares the one before it."""
    return (2 * tokens.clamp(max=bins - 2) + 1).float() / (bins - 1) - 1


def opening_to_env(actions: Tensor, grippers: Grippers) -> Tensor:
    """Replace each gripper's opening in `actions` `[..., A]` with the command to open (above 0.5) or to close."""
    commands = actions.clone()
    for index, (opens, closes) in grippers.items():
        commands[..., index] = torch.where(actions[..., index] > 0.5, opens, closes)
    return commands


def opening_from_env(actions: Tensor, grippers: Grippers) -> Tensor:
    """Replace each gripper's command in `actions` `[..., A]` with an opening from 0 to 1."""
    openings = actions.clone()
    for index, (opens, closes) in grippers.items():
        openings[..., index] = ((actions[..., index] - closes) / (opens - closes)).clamp(0, 1)
    return openings


def choose_dataset(checkpoint: OpenVLACheckpoint, chosen: str | None, suite: str) -> str | None:
    """Return the key of the `chosen` statistics, else of the suite's, else of the only ones, else None."""
    keys = list(checkpoint.statistics)
    name = chosen or suite
    if found := [key for key in (name, f"{name}_no_noops") if key in keys]:
        return found[0]
    if chosen:
        raise unknown("policy.statistics", chosen, keys or ["(the checkpoint has none)"])
    return keys[0] if len(keys) == 1 else None


def other_suite_caveats(dataset: str, spec: EnvSpec) -> tuple[str, ...]:
    """A caveat if the checkpoint's only statistics are named after other suites of this simulator."""
    trained_on = dataset.removesuffix("_no_noops")
    unseen = [part.suite for part in spec.parts or (spec,) if part.suite not in trained_on.split("+")]
    if not unseen or not dataset.startswith(f"{spec.simulator}_"):
        return ()
    return (
        f"The checkpoint's action statistics are those of {trained_on}, so it was probably not trained on "
        f"{', '.join(unseen)}. Choose another policy.path=, or confirm them with policy.statistics={dataset}.",
    )


def no_statistics_error(checkpoint: OpenVLACheckpoint, suite: str) -> InputError:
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


def continuous_grippers(manifest: OpenVLAManifest, actions: np.ndarray) -> tuple[int, ...]:
    """The grippers that are continuous in `manifest`, or that `actions` `[N, D]` hold between open and closed."""
    found = set(manifest.continuous)
    for index, ends in manifest.two_state_grippers.items():
        misses = np.abs(actions[:, index, None] - np.array(ends)).min(axis=1)
        if misses.max() > _GRIPPER_TOLERANCE * abs(ends[0] - ends[1]):
            found.add(index)
    return tuple(sorted(found))


def demonstration_samples(
    manifest: OpenVLAManifest, spec: EnvSpec, motions: Sequence[Motion]
) -> tuple[OpenVLAManifest, dict[str, FeatureSamples]]:
    """Return `manifest` with any newly continuous grippers, and the demonstrated "action" and "proprio" values."""
    conventions = manifest.conventions
    actions = conventions.conversion(spec).inverse(np.concatenate([motion.actions for motion in motions]))
    manifest = replace(manifest, continuous=continuous_grippers(manifest, actions))
    actions = opening_from_env(torch.from_numpy(actions), manifest.two_state_grippers).numpy()
    demonstrated = {"action": FeatureSamples.of_actions([actions], conventions, bound=1.0)}
    if conventions.state:
        demonstrated["proprio"] = FeatureSamples.of_states(motions, conventions, spec, bound=1.0)
    return manifest, demonstrated


def measure_statistics(
    demonstrated: dict[str, FeatureSamples], manifest: OpenVLAManifest, episodes: int
) -> dict[str, Any]:
    """Measure one dataset's entry, in the form that OpenVLA's training writes. An opening is not scaled.

    The model clamps at `q01` and `q99`, so those hold the extremes.
    """
    entry: dict[str, Any] = {"num_transitions": len(demonstrated["action"].values), "num_trajectories": episodes}
    for part, samples in demonstrated.items():
        measured = samples.measure()
        entry[part] = {name: measured[name].tolist() for name in ("mean", "std", "min", "max", "q01", "q99")}
    grippers = manifest.two_state_grippers
    entry["action"]["mask"] = [index not in grippers for index in range(manifest.conventions.action.size)]
    return entry


def refit_statistics(
    entry: dict[str, Any], bounds: dict[str, Bounds], demonstrated: dict[str, FeatureSamples], unfit: Sequence[int]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Measure again the coordinates of a dataset's `entry` that do not fit, with caveats that name them.

    `unfit` lists grippers that have become continuous, whose statistics are still those of an opening.
    """
    entry = dict(entry)
    caveats: list[str] = []
    for part, samples in demonstrated.items():
        centre, scale = bounds[part].scaling()
        if part == "action":
            scale[list(unfit)] = 0.0  # which no varying coordinate fits
        caveats += samples.caveats(centre, scale)
        misfits, stored = samples.misfits(centre, scale), entry[part]
        measured = {**samples.measure(), "mask": np.ones_like(misfits)}
        changed = {name: np.where(misfits, measured[name], stored[name]).tolist() for name in stored.keys() & measured}
        entry[part] = stored | changed
    return entry, tuple(caveats)
