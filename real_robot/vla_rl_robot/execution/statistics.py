"""Statistics of a robot's timing, limits and holds, for `summary.json` and the report's caveats."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.execution.executor import ExecutedAction
from vla_rl_robot.execution.tracking import WaitResult

_WINDOW = 5  # actions over which motion is summed, so that jerks to and fro count for nothing
_OFTEN = 0.2  # the share of actions from which blocking or clipping is worth a caveat
_LAGGING, _MIN_ASKED_M = 0.55, 0.2  # warn below this share of the asked motion, once that is this long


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

    def count(self, seen: BridgeStatus, executed: ExecutedAction) -> None:
        """Count an executed action. `seen` is the status of the observation that it answered."""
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
        """Compare an episode's deltas `[T, 3]` with the tool's positions `[T + 1, 3]`, both in metres."""
        marks = [*range(0, len(deltas), _WINDOW), len(deltas)]
        asked = np.add.reduceat(deltas, marks[:-1])
        self._asked_m += float(np.linalg.norm(asked, axis=1).sum())
        self._moved_m += float(np.linalg.norm(np.diff(positions[marks], axis=0), axis=1).sum())

    def facts(self, holds: Mapping[str, int], seconds: float) -> dict[str, Any]:
        """Return the result of `Robot.facts`. `seconds` is the robot's whole time, resets included."""
        covered = self._moved_m / self._asked_m if self._asked_m >= _MIN_ASKED_M else None
        actions = len(self._answers)
        stretch = self._acting_s / (actions * self._period_s) if actions else None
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
        return {"robot": robot, "caveats": self._caveats(holds, covered)}

    def _caveats(self, holds: Mapping[str, int], covered: float | None) -> list[str]:
        actions, caveats = len(self._answers), []
        if self._pauses:
            caveats.append(f"The arm waited for {self._pauses} of {actions} actions.")
        if holds:
            caveats.append(f"Holds by the safety layer: {_listed(holds)}.")
        if self._blocked.total() > _OFTEN * actions:
            caveats.append(f"Of {actions} actions, limits of robot.safety blocked: {_listed(self._blocked)}.")
        if self._clipped > _OFTEN * actions:
            caveats.append(f"{self._clipped} of {actions} actions were cut short at the workspace's edge.")
        if self.restarts:
            caveats.append(f"Episodes that were discarded or cut short by a fault, and played again: {self.restarts}.")
        if self.helped:
            caveats.append(f"Evaluated episodes that count as failures because a person helped: {self.helped}.")
        if timeouts := self._waits[WaitResult.TIMED_OUT.value]:
            caveats.append(
                f"{timeouts} of {actions} actions ended at robot.pace.timeout_s, before the arm had caught up."
            )
        if covered is not None and covered < _LAGGING:
            advice = "Check robot.safety's box and speed limits, and robot.pace."
            caveats.append(f"The arm covered {covered:.0%} of the motion that was asked for. {advice}")
        return caveats


def ages(status: BridgeStatus) -> dict[str, float]:
    """Return the age in seconds of the state and of each camera's frame."""
    assert status.state is not None
    stamps = {"state": status.state.stamp, **{role: frame.stamp for role, frame in status.frames.items()}}
    return {name: status.time - stamp for name, stamp in stamps.items()}


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in counts.items())


def _median_ms(seconds: list[float]) -> float | None:
    return round(1000 * median(seconds), 2) if seconds else None
