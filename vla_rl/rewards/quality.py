"""Choosing a classifier's threshold, scoring it on held-out episodes, and drawing its worst mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit, logit

from vla_rl.evaluation.statistics import score
from vla_rl.rewards.classifier import Classifier
from vla_rl.rewards.labels import Labelled
from vla_rl.storage import replacing

_BETA = 0.5  # favours precision: RL seeks out a false reward, and only passes over a missed one
_SUREST = 1e-9  # keeps a threshold between 0 and 1


_COLUMNS, _ROWS = 4, 3  # of each kind of mistake
_NAME = 30  # characters


@dataclass(frozen=True)
class Rate:
    """`count` out of `of`, with its 95% Wilson interval."""

    value: float
    count: int
    of: int
    ci95: tuple[float, float]

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.count} of {self.of}; 95% interval {self.ci95[0]:.1%} to {self.ci95[1]:.1%})"


def rate(flags: Sequence[bool] | np.ndarray) -> Rate | None:
    """Return the share of `flags` that are true, or None if there are none."""
    if not len(flags):
        return None
    scored = score(map(bool, flags))
    return Rate(scored.success, int(np.sum(flags)), scored.episodes, scored.ci95)


def best_threshold(probabilities: np.ndarray, success: np.ndarray) -> float:
    """Return the strictest cut with the best F0.5. It lies halfway, in logits, between its neighbours."""
    logits = logit(probabilities.clip(_SUREST, 1 - _SUREST))
    values, place = np.unique(-logits, return_inverse=True)  # from the surest success down
    hits, accepted = np.bincount(place, success).cumsum(), np.bincount(place).cumsum()
    best = int(np.argmax(hits / (accepted + _BETA**2 * success.sum())))
    below = values[best + 1] if best + 1 < len(values) else values[best] + 1
    return float(expit(-(values[best] + below) / 2))


def rates(episodes: Sequence[Labelled], verdicts: Sequence[np.ndarray]) -> dict[str, Rate | None]:
    """Return precision, recall and false positives by name, from a verdict on each frame of each episode."""
    success, accepted = np.concatenate([episode.success for episode in episodes]), np.concatenate(verdicts)
    whole = [(each.success, said) for each, said in zip(episodes, verdicts, strict=True) if each.is_episode]
    return {
        "precision": rate(success[accepted]),
        "recall": rate(accepted[success]),
        "false_positive_frames": rate(accepted[~success]),
        "false_positive_episodes": rate([bool(said[~true].any()) for true, said in whole if not true.all()]),
        "rewarded_failures": rate([bool(said.any()) for true, said in whole if not true.any()]),
    }


def other_task_rate(classifier: Classifier, episodes: Sequence[Labelled]) -> Rate | None:
    """Return how often an episode's last success is accepted when it is told each other task's instruction."""
    accepted: list[bool] = []
    for episode in episodes:
        others = tuple(text for text in classifier.inputs.instructions if text != episode.instruction)
        if others and episode.success.any():
            frames = episode.frames.take([np.flatnonzero(episode.success)[-1]] * len(others))
            accepted += classifier.verdicts(replace(frames, instructions=others)).tolist()
    return rate(accepted)


def draw_mistakes(
    path: Path, episodes: Sequence[Labelled], probabilities: Sequence[np.ndarray], threshold: float
) -> None:
    """Draw false positives above false negatives, the most confident first, with the cameras side by side."""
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
