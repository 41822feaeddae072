"""openpi's norm_stats.json, as LeRobot's statistics and back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl.contracts import InputError
from vla_rl.storage import damaged, read_json, write_text
from vla_rl_policies.lerobot.pipeline import ACTION, STATE

NORM_STATS = "norm_stats.json"
NONE = "none"

_FEATURES = {"state": STATE, "actions": ACTION}
# openpi divides by std + 1e-6 or q99 - q01 + 1e-6, and multiplies by the same on the way out.
_EPSILONS = {"mean": 0.0, "std": 1e-6, "q01": 0.0, "q99": 1e-6}


@dataclass(frozen=True)
class NormStats:
    place: str  # within the checkpoint
    values: dict[str, Any]  # by openpi's feature and statistic

    @classmethod
    def find(cls, folder: Path, place: str | None) -> "NormStats | None":
        """The file at `place`, else the only one beneath `folder`, copies aside."""
        if place == NONE:
            return None
        places = sorted(path.relative_to(folder).as_posix() for path in folder.rglob(NORM_STATS))
        listed = f"Give policy.openpi_statistics= one of: {', '.join(places or [NONE])}."
        if place is not None:
            places = [each for each in places if folder / place in (folder / each, (folder / each).parent)]
            if not places:
                raise InputError(f"{folder} has no statistics at {place}. {listed}")
        found = [cls(each, read_json(folder / each, "norm_stats")["norm_stats"]) for each in places]
        if any(each.values != found[0].values for each in found):
            raise InputError(f"{folder} has the statistics of several robots. {listed} For `vla-rl sft`, give {NONE}.")
        return min(found, key=lambda each: len(each.place), default=None)

    @classmethod
    def from_tensors(cls, place: str, tensors: dict[str, Tensor]) -> "NormStats":
        return cls(place, {}).updated(tensors)

    def updated(self, tensors: dict[str, Tensor]) -> "NormStats":
        """With those features replaced of which LeRobot's `tensors` hold every statistic."""
        values = {
            feature: {name: (tensors[f"{key}.{name}"].double() - extra).tolist() for name, extra in _EPSILONS.items()}
            for feature, key in _FEATURES.items()
            if all(f"{key}.{name}" in tensors for name in _EPSILONS)
        }
        return NormStats(self.place, self.values | values)

    def tensors(self, folder: Path, sizes: dict[str, int], quantiles: bool) -> dict[str, Tensor]:
        """LeRobot's statistics, of `sizes` coordinates by its keys. Older files pad them to 32 with zeros."""
        path = folder / self.place
        tensors: dict[str, Tensor] = {}
        for feature, key in _FEATURES.items():
            names = list(_EPSILONS)[: 4 if quantiles else 2]
            stored = {name: self._numbers(path, feature, name) for name in names}
            used = ((stored["mean"] != 0) | (stored["std"] != 0)).nonzero()
            size = len(stored["mean"])
            if size != sizes[key]:
                size = int(used.max()) + 1 if len(used) else 0
            if size != sizes[key]:
                raise InputError(
                    f"{path} describes {size} coordinates of `{feature}`, and the conventions give {sizes[key]}. "
                    "Choose a policy.path= that was trained for this simulator, or correct policy.conventions=."
                )
            tensors |= {f"{key}.{name}": (stored[name][:size] + _EPSILONS[name]).float() for name in names}
        return tensors

    def write(self, folder: Path) -> None:
        """Under assets/, where openpi looks, and where it was: RLinf looks beside the weights."""
        for place in {self.place, f"assets/{self.place.removeprefix('assets/')}"}:
            write_text(folder / place, json.dumps({"norm_stats": self.values}, indent=2) + "\n")

    def _numbers(self, path: Path, feature: str, name: str) -> Tensor:
        try:
            numbers = torch.tensor(self.values[feature][name], dtype=torch.float64)
            if numbers.shape == (len(self.values[feature]["mean"]),):
                return numbers
        except (KeyError, TypeError, ValueError, RuntimeError):
            pass
        raise damaged(path, f"it lacks {feature}.{name} as a list of numbers, one for each coordinate")
