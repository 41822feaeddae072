"""How long a training run will take: from its first steps, and then from its first iteration."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from vla_rl.algorithms.base import Algorithm
from vla_rl.contracts import EnvSpec
from vla_rl.runs.plan import Workload
from vla_rl.runs.progress import Display, clock
from vla_rl.runs.settings import Learning

_WARM_UP_STEPS = 3  # they build tasks and compile
_FEWEST_STEPS = 4
_WINDOW_S = 5.0


@dataclass(frozen=True)
class Duration:
    """Of a workload, given the seconds that one iteration and one evaluated episode take."""

    workload: Workload
    iteration_s: float
    episode_s: float

    @property
    def seconds(self) -> float:
        return self.workload.iterations * self.iteration_s + self.workload.evaluation * self.episode_s

    def __str__(self) -> str:
        return (
            f"{clock(self.seconds)}: {self.workload.say_iterations()} of {self.iteration_s:.3g} s, and "
            f"{clock(self.workload.evaluation * self.episode_s)} of evaluation. Episodes shorten as the policy improves"
        )


class Forecast:
    """The first learner's. The other `learners` are taken to keep its pace."""

    def __init__(
        self,
        settings: Learning,
        spec: EnvSpec,
        workload: Workload,
        algorithm: Algorithm,
        learners: int,
        display: Display,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._spec, self._workload, self._algorithm = settings, spec, workload, algorithm
        self._learners, self._display, self._now = learners, display, now
        self._steps = self._actions = self._actions_then = 0
        self._then = now()
        self._times_steps = spec.group != "robot"  # there a person sets the pace
        self._iterated = self._updated = False

    def on_actions(self, count: int) -> None:
        """A step of `count` actions has ended."""
        if not self._times_steps:
            return
        self._steps += 1
        self._actions += count * self._learners
        if self._steps <= _WARM_UP_STEPS:
            self._then, self._actions_then = self._now(), self._actions
            return
        seconds, actions = self._now() - self._then, self._actions - self._actions_then
        if actions and seconds >= _WINDOW_S and self._steps >= _WARM_UP_STEPS + _FEWEST_STEPS:
            self._times_steps, pace = False, actions / seconds
            left = max(self._workload.actions - self._actions, 0) / pace
            self._say(
                f"Forecast from the first steps, at {pace:,.{0 if pace >= 10 else 2}f} actions a second: {clock(left)} "
                "more if every episode runs to its step limit. That leaves out the updates, and building later tasks.",
                left,
            )

    def on_iteration(self, number: int, row: Mapping[str, float]) -> None:
        """`row` holds its metrics. It is timed if it is the first, or the first that updates the policy."""
        self._times_steps = False
        if self._updated:
            return
        warm_up = self._algorithm.warming_up(number)
        if warm_up and self._iterated:
            return
        self._iterated, self._updated = True, not warm_up
        algo, budget = self._settings.algo, self._algorithm.iterations_left()
        last = algo.iterations if budget is None else min(algo.iterations, number + budget)
        if number >= last:
            return
        phases = {name: spent for name, spent in row.items() if name.endswith("_s")}
        iteration_s = sum(spent for name, spent in phases.items() if name not in ("wall_s", "validate_s"))
        episode_s = (iteration_s - phases.get("update_s", 0.0)) / row["episodes"]
        left = Duration(Workload.of(self._settings, self._spec, number, last), iteration_s, episode_s)
        omitted = f" That leaves out the policy's updates, which begin after {warm_up}." if warm_up else ""
        self._say(f"Forecast from iteration {number}: another {left}.{omitted}", left.seconds)

    def _say(self, text: str, seconds: float) -> None:
        if (hours := self._settings.run.max_hours) is not None and seconds > 3600 * hours:
            text += f" run.max_hours={hours:g} may end training sooner."
        self._display.say(text)
