"""The picture that `doctor` draws: the simulator's frames beside those that the network gets."""

import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from vla_rl.contracts import Observation
from vla_rl.policy import Policy
from vla_rl.storage import replacing

PICTURE = "sees.png"

_INCHES = 2.8  # of one panel


def policy_pictures(policy: Policy, observation: Observation) -> dict[str, np.ndarray] | None:
    """Return the network's uint8 inputs `[H, W, 3]` for the first row, by camera key. None: it does not show them."""
    with torch.no_grad():
        pictures = policy.pictures(observation)
    if pictures is None:
        return None
    return {
        key: (each[0] * 255).round().clamp(0, 255).byte().movedim(0, 2).cpu().numpy() for key, each in pictures.items()
    }


def write_picture(path: Path, title: str, rows: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Draw `rows`, each of which holds frames `[H, W, 3]` by name. Pixels are enlarged without smoothing."""
    from matplotlib.figure import Figure

    columns = max(len(frames) for frames in rows.values())
    figure = Figure((_INCHES * columns + 0.5, _INCHES * len(rows) + 0.6), dpi=110, layout="constrained")
    figure.suptitle(textwrap.fill(title, 32 * columns, max_lines=3), parse_math=False, fontsize=10)
    for line, (label, frames) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for axes, (name, frame) in zip(line, frames.items(), strict=False):
            axes.imshow(frame, interpolation="nearest")
            axes.set_title(f"{name}\n{frame.shape[1]} × {frame.shape[0]}", parse_math=False, fontsize=9)
            axes.set(xticks=[], yticks=[])
        for axes in line[len(frames) :]:
            axes.set_visible(False)
        line[0].set_ylabel(label, fontweight="bold")
    with replacing(path) as aside, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # an instruction may be in any script
        figure.savefig(aside, format="png")
