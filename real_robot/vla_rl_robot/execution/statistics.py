"""How a command's time on the robot went."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np

_STRETCH = 5  # actions over which motion is summed, so that jerks to and fro count for nothing
_LAGGING, _TELLING_M = 0.55, 0.2  # a share of the motion that was asked for, once that is at least so far


class RunStatistics:
    def __init__(self) -> None:
        self.pauses = self.restarts = self.helped = 0
        self._asked_m = self._moved_m = 0.0
        self._answers: list[float] = []
        self._ages: dict[str, list[float]] = defaultdict(list)

    def count(self, answer_s: float, paused: bool, ages: Mapping[str, float]) -> None:
        """An action that came `answer_s` after its observation."""
        self._answers.append(answer_s)
        self.pauses += paused
        for name, age in ages.items():
            self._ages[name].append(age)

    def follow(self, deltas: np.ndarray, positions: np.ndarray) -> None:
        """An episode's deltas `[T, 3]`, and where the tool was `[T + 1, 3]`, in metres."""
        marks = [*range(0, len(deltas), _STRETCH), len(deltas)]
        asked = np.add.reduceat(deltas, marks[:-1])
        self._asked_m += float(np.linalg.norm(asked, axis=1).sum())
        self._moved_m += float(np.linalg.norm(np.diff(positions[marks], axis=0), axis=1).sum())

    def facts(self, holds: Mapping[str, int]) -> dict[str, Any]:
        held = ", ".join(f"{reason.replace('_', ' ')} {count}" for reason, count in holds.items())
        covered = self._moved_m / self._asked_m if self._asked_m >= _TELLING_M else None
        caveats = {
            f"The arm waited for {self.pauses} of {len(self._answers)} actions.": self.pauses,
            f"Holds by the safety layer: {held}.": held,
            f"Episodes that were discarded or cut short by a fault, and played again: {self.restarts}.": self.restarts,
            f"Evaluated episodes that count as failures because a person helped: {self.helped}.": self.helped,
        }
        if covered is not None and covered < _LAGGING:
            advice = "If the policy learned on an arm that covers more, raise robot.gain or robot.slowdown."
            caveats[f"The arm covered {covered:.0%} of the motion that was asked for. {advice}"] = True
        robot = {
            "actions": len(self._answers),
            "pauses": self.pauses,
            "restarts": self.restarts,
            "holds": dict(holds),
            "covered": covered,
            "answer_ms": _median_ms(self._answers),
            "age_ms": {name: _median_ms(ages) for name, ages in self._ages.items()},
        }
        return {"robot": robot, "caveats": [text for text, happened in caveats.items() if happened]}


def _median_ms(seconds: list[float]) -> float | None:
    return round(1000 * median(seconds), 2) if seconds else None
