"""Choosing, checking and computing the statistics that scale actions and states to [-1, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.contracts.errors import unknown
from vla_rl.policy import Motion
from vla_rl.policy.frames import upload
from vla_rl_policies.openvla.actions import opening_from_env
from vla_rl_policies.openvla.checkpoint import STATISTICS, Checkpoint

_EPSILON = 1e-8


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


def measure(motions: Sequence[Motion], conventions: Conventions) -> dict[str, Any]:
    """One dataset's entry, as OpenVLA's training writes it. The gripper's opening is not scaled."""
    actions = torch.from_numpy(np.concatenate([motion.actions for motion in motions]))
    scaled = [True] * (actions.shape[1] - 1) + [False]
    entry: dict[str, Any] = {
        "action": {**_describe(opening_from_env(actions, conventions.action).numpy()), "mask": scaled},
        "num_transitions": len(actions),
        "num_trajectories": len(motions),
    }
    if conventions.state:
        entry["proprio"] = _describe(np.concatenate([conventions.state_vector(each.observation) for each in motions]))
    return entry


def _describe(values: np.ndarray) -> dict[str, list[float]]:
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    moments = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0), "max": values.max(0)}
    return {name: each.tolist() for name, each in {**moments, "q01": low, "q99": high}.items()}
