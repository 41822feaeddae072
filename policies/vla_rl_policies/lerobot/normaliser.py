"""The arithmetic of LeRobot's normaliser, on any device and without waiting for it.

LeRobot's step moves all its statistics whenever its input changes device, and uploads a constant in most calls.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from lerobot.configs.types import FeatureType
from lerobot.processor import NormalizerProcessorStep
from torch import Tensor

from vla_rl_policies.lerobot.pipeline import ACTION, STATISTICS


@dataclass(frozen=True)
class _Scaling:
    offset: Tensor
    scale: Tensor
    shift: float  # 1 where `offset` is the lower end of a range, and 0 where it is the mean


class Normaliser:
    """For float32 tensors it gives the very numbers that `step` gives."""

    def __init__(self, step: NormalizerProcessorStep) -> None:
        self._step, self._statistics = step, step.state_dict()
        self._scalings: dict[tuple[str, torch.device], _Scaling | None] = {}

    def observation(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        known, chosen = self._step.features, self._step.normalize_observation_keys
        keys = [key for key in features if key in known and (chosen is None or key in chosen)]
        return {**features, **{key: self._apply(features[key], key, known[key].type) for key in keys}}

    def action(self, actions: Tensor) -> Tensor:
        return self._apply(actions, ACTION, FeatureType.ACTION)

    def _apply(self, values: Tensor, key: str, kind: FeatureType) -> Tensor:
        if (key, values.device) not in self._scalings:
            self._scalings[key, values.device] = self._find_scaling(key, kind, values.device)
        if (scaling := self._scalings[key, values.device]) is None:
            return values
        scaled = (values - scaling.offset) / scaling.scale
        return scaled - scaling.shift if scaling.shift else scaled

    def _find_scaling(self, key: str, kind: FeatureType, device: torch.device) -> _Scaling | None:
        names = STATISTICS.get(self._step.norm_map.get(kind, "IDENTITY"))
        if names is None or f"{key}.{names[0]}" not in self._statistics:
            return None
        first, second = (self._statistics[f"{key}.{name}"].to(device) for name in names)
        if names[1] == "std":
            return _Scaling(first, second + self._step.eps, 0.0)
        return _Scaling(first, torch.where(second == first, self._step.eps, second - first) / 2, 1.0)
