"""What is kept of an observation."""

from dataclasses import dataclass

from torch import Tensor

from vla_rl.policy import Batch
from vla_rl_policies.lerobot.frames import Frames


@dataclass(frozen=True)
class PiInputs(Batch):
    """All that can be kept while the backbone is trained."""

    frames: Frames
    tokens: Tensor  # [B, text length]
    mask: Tensor  # likewise: false on padding
    state: Tensor  # [B, S], normalised
    anchor: Tensor  # [B, S], as observed: relative actions start from it


@dataclass(frozen=True)
class PiContext(Batch):
    """The prefix of T tokens: the patches of each camera that has frames, then the text."""

    keys: Tensor  # [B, layers, heads, T, head size], kept in the backbone's dtype, and float32 for the expert
    values: Tensor  # likewise
    mask: Tensor  # [B, T]: false on text padding
    summary: Tensor  # [B, 2 * backbone width]: the mean output over the patches, and over the text
    state: Tensor
    anchor: Tensor
