"""What a training run will fetch and play, which it says before it does either."""

from collections.abc import Sequence
from dataclasses import dataclass

from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.contracts import EnvSpec
from vla_rl.contracts.downloads import Download
from vla_rl.runs.checkpoint_folder import saved_numbers
from vla_rl.runs.folder import RunFolder, readable_rows
from vla_rl.runs.progress import Display
from vla_rl.runs.settings import Learning


@dataclass(frozen=True)
class Workload:
    """The episodes that a run has yet to play."""

    before: int  # of the test before training
    training: int
    validation: int
    after: int
    iterations: int
    actions: int  # if every episode runs to its step limit

    @classmethod
    def of(
        cls,
        settings: Learning,
        spec: EnvSpec,
        done: int | None = None,
        last: int | None = None,
        tested: int = 0,
        trained: int = 0,
    ) -> "Workload":
        """Args:
        done: the iterations done. None: the first test and validation are not over.
        last: the last iteration, if it comes before `algo.iterations`.
        tested: the finished episodes of a test that was interrupted.
        trained: the actions that training has taken.
        """
        algo, val, limits = settings.algo, settings.val, [task.max_steps for task in spec.tasks]
        first = done or 0
        last = max(algo.iterations if last is None else last, first)
        test = settings.eval.episodes * len(limits)
        before, after = (max(test - tested, 0), test) if done is None else (0, max(test - tested, 0))
        validations = last // val.every - first // val.every
        if done is None:
            validations += 1  # of the starting policy
        if last % val.every:
            validations += 1  # of the last one
        validation, training = validations * val.episodes * len(limits), (last - first) * algo.most_episodes()

        training_actions = training * max(limits)  # a curriculum may choose any task
        if isinstance(algo, OffPolicyConfig):
            training_actions = min(training_actions, max(algo.max_actions - trained, 0))
        evaluation_actions = (before + validation + after) * sum(limits) // len(limits)
        return cls(before, training, validation, after, last - first, training_actions + evaluation_actions)

    @classmethod
    def left_in(cls, folder: RunFolder, settings: Learning, spec: EnvSpec) -> "Workload":
        """Without what a resumed run has done."""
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
        return f"up to {self.training + self.evaluation:,} episodes and {self.actions:,} actions: {listed}"


def announce(settings: Learning, spec: EnvSpec, folder: RunFolder, display: Display) -> None:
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
