"""A picture of the held-out frames that a classifier got most wrong."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vla_rl.storage import replacing
from vla_rl.success.labels import Labelled

_COLUMNS, _ROWS = 4, 3  # of each kind of mistake
_NAME = 30  # characters


def draw_mistakes(
    path: Path, episodes: Sequence[Labelled], probabilities: Sequence[np.ndarray], threshold: float
) -> None:
    """False positives above false negatives, the most confident first, with the cameras side by side."""
    frames = [
        (float(probability), episode, time)
        for episode, each in zip(episodes, probabilities, strict=True)
        for time, probability in enumerate(each)
        if (probability > threshold) != episode.success[time]
    ]
    frames.sort(key=lambda frame: frame[0])
    kinds = {
        "False positives": [frame for frame in reversed(frames) if frame[0] > threshold],
        "False negatives": [frame for frame in frames if frame[0] <= threshold],
    }
    rows = [min(-(-len(wrong) // _COLUMNS), _ROWS) for wrong in kinds.values()]
    heights = [0.4 + count * (2.5 / len(episodes[0].frames.images) + 0.6) for count in rows]
    figure = Figure(figsize=(2.6 * _COLUMNS, sum(heights)), layout="constrained")
    panels = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
    for panel, count, (kind, wrong) in zip(panels, rows, kinds.items(), strict=True):
        panel.suptitle(f"{kind} at a threshold of {threshold:.4g}: {len(wrong)}", fontweight="bold")
        for place, axes in enumerate(panel.subplots(count, _COLUMNS).flat if count else ()):
            axes.set_axis_off()
            if place < len(wrong):
                probability, episode, time = wrong[place]
                axes.imshow(np.concatenate([camera[time] for camera in episode.frames.images.values()], axis=1))
                axes.set_title(_caption(probability, episode, time), fontsize=8, parse_math=False)
    with replacing(path) as aside:
        figure.savefig(aside, format="png", dpi=110)


def _caption(probability: float, episode: Labelled, time: int) -> str:
    name = episode.name if len(episode.name) <= _NAME else f"…{episode.name[-_NAME:]}"
    when = f"frame {time + 1} of {len(episode.success)}, " if episode.is_episode else ""
    ending = "" if episode.success.any() or not episode.is_episode else " (failed)"
    return "\n".join(filter(None, [episode.instruction[:45], name + ending, f"{when}p = {probability:.4g}"]))
