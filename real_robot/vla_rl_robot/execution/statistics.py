"""How a command's time on the robot went."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.execution.executor import Executed
from vla_rl_robot.execution.tracking import Progress

_WINDOW = 5  # actions over which motion is summed, so that jerks to and fro count for nothing
_OFTEN = 0.2  # of the actions
_LAGGING, _TELLING_M = 0.55, 0.2  # a share of the motion that was asked for, once that is at least so far


class RunStatistics:
    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self.restarts = self.helped = 0
        self._pauses = self._clipped = 0
        self._asked_m = self._moved_m = self._acting_s = 0.0
        self._waits: Counter[str] = Counter()  # by how they ended
        self._scaled: Counter[str] = Counter()  # actions, by the safety layer's limit
        self._blocked: Counter[str] = Counter()
        self._answers: list[float] = []
        self._ages: dict[str, list[float]] = defaultdict(list)

    def count(self, seen: BridgeStatus, executed: Executed) -> None:
        """An action, and the observation that it answered."""
        self._answers.append(executed.answer_s)
        self._pauses += executed.paused
        self._acting_s += executed.status.time - seen.time
        before, after = seen.limits, executed.status.limits
        blocked = Counter(after.blocked) - Counter(before.blocked)
        if executed.clipped:  # before the bridge could see it
            self._clipped += 1
        if blocked.total() == after.actions - before.actions:  # the bridge counts each setpoint of an action
            self._blocked.update(list(blocked))
        else:
            self._scaled.update(list(Counter(after.scaled) - Counter(before.scaled) + blocked))
        if executed.progress is not None:
            self._waits[executed.progress.value] += 1
        for name, age in ages(seen).items():
            self._ages[name].append(age)

    def follow(self, deltas: np.ndarray, positions: np.ndarray) -> None:
        """An episode's deltas `[T, 3]`, and where the tool was `[T + 1, 3]`, in metres."""
        marks = [*range(0, len(deltas), _WINDOW), len(deltas)]
        asked = np.add.reduceat(deltas, marks[:-1])
        self._asked_m += float(np.linalg.norm(asked, axis=1).sum())
        self._moved_m += float(np.linalg.norm(np.diff(positions[marks], axis=0), axis=1).sum())

    def facts(self, holds: Mapping[str, int], seconds: float) -> dict[str, Any]:
        """`seconds`: the robot's whole time, resets included."""
        covered = self._moved_m / self._asked_m if self._asked_m >= _TELLING_M else None
        actions, timeouts = len(self._answers), self._waits[Progress.TIMED_OUT.value]
        stretch = self._acting_s / (actions * self._period_s) if actions else None
        often_blocked, often_clipped = (each > _OFTEN * actions for each in (self._blocked.total(), self._clipped))
        caveats = {
            f"The arm waited for {self._pauses} of {actions} actions.": self._pauses,
            f"Holds by the safety layer: {_listed(holds)}.": holds,
            f"Of {actions} actions, limits of robot.safety blocked: {_listed(self._blocked)}.": often_blocked,
            f"{self._clipped} of {actions} actions were cut short at the workspace's edge.": often_clipped,
            f"Episodes that were discarded or cut short by a fault, and played again: {self.restarts}.": self.restarts,
            f"Evaluated episodes that count as failures because a person helped: {self.helped}.": self.helped,
            f"{timeouts} of {actions} actions ended at robot.pace.timeout_s, before the arm had caught up.": timeouts,
        }
        if covered is not None and covered < _LAGGING:
            advice = "Check robot.safety's box and speed limits, and robot.pace."
            caveats[f"The arm covered {covered:.0%} of the motion that was asked for. {advice}"] = True
        robot = {
            "actions": actions,
            "seconds": round(seconds, 2),
            "acting_seconds": round(self._acting_s, 2),
            "stretch": stretch,
            "waits": dict(self._waits),
            "pauses": self._pauses,
            "restarts": self.restarts,
            "holds": dict(holds),
            "clipped": self._clipped,
            "scaled": dict(self._scaled),
            "blocked": dict(self._blocked),
            "covered": covered,
            "answer_ms": _median_ms(self._answers),
            "age_ms": {name: _median_ms(each) for name, each in self._ages.items()},
        }
        return {"robot": robot, "caveats": [text for text, happened in caveats.items() if happened]}


def ages(status: BridgeStatus) -> dict[str, float]:
    """Of the state and of each camera's frame, in seconds."""
    assert status.state is not None
    stamps = {"state": status.state.stamp, **{role: frame.stamp for role, frame in status.frames.items()}}
    return {name: status.time - stamp for name, stamp in stamps.items()}


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in counts.items())


def _median_ms(seconds: list[float]) -> float | None:
    return round(1000 * median(seconds), 2) if seconds else None
