"""What a training run will fetch and play, and how long that will take."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from vla_rl.algorithms.base import Algorithm, AlgorithmConfig
from vla_rl.contracts import Download, EnvSpec
from vla_rl.runs.checkpoints import saved_numbers
from vla_rl.runs.folder import RunFolder, readable_rows
from vla_rl.runs.progress import Display, clock
from vla_rl.training.settings import RLSettings

_WARM_UP_STEPS = 3  # they build tasks and compile
_FEWEST_STEPS = 4
_WINDOW_S = 5.0


def last_iteration(algo: AlgorithmConfig, spec: EnvSpec, done: int, played: int) -> int:
    """Return about where the run ends, after `done` iterations of `played` actions. It is `done` only at the end."""
    if algo.max_actions is None or not (longest := algo.most_actions(spec)):
        return algo.iterations
    room, pace = algo.max_actions - played - longest, played / done if played else longest
    return min(algo.iterations, done if room < 0 else done + 1 + int(room / pace))


@dataclass(frozen=True)
class Workload:
    """The episodes that a run has yet to play."""

    before: int  # of the test before training
    training: int
    validation: int
    after: int
    iterations: int
    actions: int  # if every episode runs to its step limit
    by_budget: bool = False  # whether `algo.max_actions` ends the run, so that shorter episodes make more iterations

    @classmethod
    def of(
        cls,
        settings: RLSettings,
        spec: EnvSpec,
        done: int | None = None,
        last: int | None = None,
        tested: int = 0,
        trained: int = 0,
    ) -> "Workload":
        """Count the episodes that are left.

        Args:
            done: the iterations done. None: the first test and validation are not over.
            last: the last iteration, if it comes before `algo.iterations`.
            tested: the finished episodes of a test that was interrupted.
            trained: the actions that training has taken.
        """
        algo, val, limits = settings.algo, settings.val, [task.max_steps for task in spec.tasks]
        first = done or 0
        budget, longest = algo.max_actions, algo.most_actions(spec)
        by_budget = False
        if last is None:
            last = algo.iterations
            if budget is not None and longest and (affordable := first + (budget - trained) // longest) < last:
                last, by_budget = affordable, True
        last = max(last, first)
        test = settings.eval.episodes * len(limits)
        before, after = (max(test - tested, 0), test) if done is None else (0, max(test - tested, 0))
        validations = last // val.every - first // val.every
        if done is None:
            validations += 1  # of the starting policy
        if last % val.every:
            validations += 1  # of the last one
        validation, training = validations * val.episodes * len(limits), (last - first) * algo.most_episodes()

        training_actions = (last - first) * longest
        if budget is not None:
            training_actions = min(training_actions, max(budget - trained, 0))
        evaluation_actions = (before + validation + after) * sum(limits) // len(limits)
        return cls(before, training, validation, after, last - first, training_actions + evaluation_actions, by_budget)

    @classmethod
    def left_in(cls, folder: RunFolder, settings: RLSettings, spec: EnvSpec) -> "Workload":
        """Return the workload without what the run in `folder` has done, if it is resumed."""
        if not settings.run.resume:
            return cls.of(settings, spec)
        done = max(saved_numbers(folder.checkpoints), default=None)
        stages = [row.get("stage") for row in folder.rows(folder.episodes) if isinstance(row, dict)]
        if done is None:
            return cls.of(settings, spec, tested=stages.count("before"))
        testing = done >= settings.algo.iterations and not folder.summary.exists()
        if done >= settings.algo.iterations and (ending := folder.finished()) and ending.after:
            return cls(0, 0, 0, 0, 0, 0)
        rows = [row for row in readable_rows(folder.metrics) if row["iteration"] == done]
        trained = rows[0].get("env_steps", 0) if rows else 0
        return cls.of(settings, spec, done, tested=stages.count("after") if testing else 0, trained=trained)

    @property
    def evaluation(self) -> int:
        return self.before + self.validation + self.after

    def say_iterations(self) -> str:
        return f"{self.iterations:,} iteration{'' if self.iterations == 1 else 's'}"

    def __str__(self) -> str:
        parts = {
            "to test before training": self.before,
            f"to train in {self.say_iterations()}": self.training,
            "to validate": self.validation,
            "to test after training": self.after,
        }
        listed = ", ".join(f"{count:,} {purpose}" for purpose, count in parts.items() if count) or "none is left"
        total = f"{self.training + self.evaluation:,} episodes and {self.actions:,} actions: {listed}"
        if self.by_budget:
            return f"{total}. Episodes that end early leave room for more, within algo.max_actions"
        return f"up to {total}"


def announce(settings: RLSettings, spec: EnvSpec, folder: RunFolder, display: Display) -> None:
    """Print the plan. It fetches no weights or assets, and starts no simulator."""
    for line in describe_downloads([*settings.policy.downloads(spec), *settings.place.downloads()]):
        display.say(line)
    display.say(f"Will play {Workload.left_in(folder, settings, spec)}.")


def describe_downloads(downloads: Sequence[Download]) -> list[str]:
    lines = [f"Will fetch {each.what}, {each.name} ({_size(each.nbytes)})." for each in downloads]
    for name in dict.fromkeys(each.name for each in downloads if each.gated):
        lines.append(f"Needs access to {name}: accept its terms on its Hugging Face page, and run `hf auth login`.")
    return lines


def _size(nbytes: int | None) -> str:
    if nbytes is None:
        return "size unknown"
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{max(nbytes / 2**20, 1):.0f} MiB"


@dataclass(frozen=True)
class Duration:
    """How long a workload takes, given the seconds that one iteration and one evaluated episode take."""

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
    """Prints how long the run will take: from its first steps, and again from its first iteration.

    It times rank 0, and takes the other `learners` to keep that pace.
    """

    def __init__(
        self,
        settings: RLSettings,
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
        last = last_iteration(self._settings.algo, self._spec, number, int(row["env_steps"]))
        if number >= last:
            return
        playing_s = row["simulate_s"] + row["infer_s"]
        iteration_s, episode_s = playing_s + row["update_s"], playing_s / max(row["episodes"], 1)
        left = Duration(Workload.of(self._settings, self._spec, number, last), iteration_s, episode_s)
        omitted = f" That leaves out the policy's updates, which begin after {warm_up}." if warm_up else ""
        self._say(f"Forecast from iteration {number}: another {left}.{omitted}", left.seconds)

    def _say(self, text: str, seconds: float) -> None:
        if (hours := self._settings.run.max_hours) is not None and seconds > 3600 * hours:
            text += f" run.max_hours={hours:g} may end training sooner."
        self._display.say(text)
