"""Choosing a classifier's threshold, and scoring it on held-out episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from vla_rl.evaluation.statistics import score
from vla_rl.success.classifier import Classifier
from vla_rl.success.labels import Labelled

_BETA = 0.5  # favours precision: RL seeks out a false reward, and only passes over a missed one
_SUREST = 1e-9  # keeps a threshold between 0 and 1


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
    """None where there is nothing to count."""
    if not len(flags):
        return None
    scored = score(map(bool, flags))
    return Rate(scored.success, int(np.sum(flags)), scored.episodes, scored.ci95)


def best_threshold(probabilities: np.ndarray, success: np.ndarray) -> float:
    """The cut with the best F0.5, and the strictest of equals: halfway, in logits, between its neighbours."""
    logits = logit(probabilities.clip(_SUREST, 1 - _SUREST))
    values, place = np.unique(-logits, return_inverse=True)  # from the surest success down
    hits, accepted = np.bincount(place, success).cumsum(), np.bincount(place).cumsum()
    best = int(np.argmax(hits / (accepted + _BETA**2 * success.sum())))
    below = values[best + 1] if best + 1 < len(values) else values[best] + 1
    return float(expit(-(values[best] + below) / 2))


def rates(episodes: Sequence[Labelled], verdicts: Sequence[np.ndarray]) -> dict[str, Rate | None]:
    """`verdicts` holds the classifier's for each frame of each episode."""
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
    """How often an episode's last success is accepted when it is told each other task's instruction."""
    accepted: list[bool] = []
    for episode in episodes:
        others = tuple(text for text in classifier.inputs.instructions if text != episode.instruction)
        if others and episode.success.any():
            frames = episode.frames.take([np.flatnonzero(episode.success)[-1]] * len(others))
            accepted += classifier.verdicts(replace(frames, instructions=others)).tolist()
    return rate(accepted)
