"""An algorithm's state by part, and as the flat tensors of one file."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

Parts = dict[str, dict[str, Tensor]]


def join_parts(parts: Parts) -> dict[str, Tensor]:
    return {f"{part}:{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def split_parts(state: Mapping[str, Tensor]) -> Parts:
    parts: Parts = defaultdict(dict)
    for key, tensor in state.items():
        part, name = key.split(":", 1)
        parts[part][name] = tensor
    return parts
