"""`vla-rl collect robot=...`."""

from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from vla_rl.contracts import Conventions, Episode, RunError
from vla_rl.contracts.robot import RobotConfig
from vla_rl.data.config import DataConfig, unused_in_recording
from vla_rl.data.lerobot.journal import Journal
from vla_rl.data.recording import ATTEMPTS_PER_SUCCESS, Expert
from vla_rl.rollout.play import play
from vla_rl.runs.progress import Display


@dataclass
class TeleoperationSettings:
    robot: RobotConfig
    data: DataConfig
    seed: int = 0

    def unused_keys(self) -> dict[str, str]:
        return unused_in_recording()


def teleoperate(settings: TeleoperationSettings, folder: Path, conventions: Conventions, per_task: int) -> Path:
    """Record until each task has `per_task` successes, counting those of an earlier job. The tasks take turns."""
    spec, display = settings.robot.spec(), Display()
    journal = Journal(folder, spec, conventions, settings.data.video)
    with settings.robot.open() as robot:
        robot.teleoperate()
        robot.record(journal.add)
        display.say(f"Recording teleoperation on {spec.choice} in {folder}", "bold")
        display.note(*spec.caveats)
        for attempt in count():
            tried = Counter(episode.task for episode, _ in journal.outcomes)
            solved = Counter(episode.task for episode, success in journal.outcomes if success)
            display.say(f"{solved.total()} of {per_task * len(spec.tasks)} successes, in {tried.total()} episodes")
            task = min(spec.tasks, key=lambda each: solved[each.index])
            if solved[task.index] >= per_task or (robot.dry_run and attempt):
                return folder
            if attempt >= ATTEMPTS_PER_SUCCESS * per_task * len(spec.tasks):
                break
            episode = Episode(spec.suite, task.index, "train", tried[task.index], draw=settings.seed)
            play(robot, [episode], Expert(robot, 0.0), settings.seed)
    raise RunError(f"Too few of {attempt} episodes succeeded. Raise robot.max_steps. {folder} holds them all.")
