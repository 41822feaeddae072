"""`vla-rl collect`: record a dataset from a scripted expert, a policy, or a person who teleoperates a robot."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.settings import load_settings, named_groups, to_values
from vla_rl.contracts import Conventions, Env, EnvSpec, Episode, InputError, RobotConfig, RunError, SimConfig, require
from vla_rl.data.config import DataConfig, ExpertConfig, unused_in_recording
from vla_rl.data.demonstration import Actor
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import RecordingInfo
from vla_rl.data.lerobot.reader import open_lerobot
from vla_rl.data.lerobot.writer import DatasetWriter, EarlierLayout, plain_conventions
from vla_rl.data.reading import RECORDED, UNFINISHED
from vla_rl.data.unfinished import DATASET, LOG, UnfinishedDataset, holds_episodes
from vla_rl.distributed.device import choose_device
from vla_rl.evaluation.evaluate import AgentPlayer
from vla_rl.policy import PolicyConfig
from vla_rl.rollout.play import Player, play
from vla_rl.rollout.recording import ATTEMPTS_PER_SUCCESS, Expert, Recorder, play_until_solved
from vla_rl.runs.folder import LOCK, locked, require_free
from vla_rl.runs.hashes import hash_checkpoint
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.storage import remove, user_path, writing

_EPISODES_PER_TASK = 10
_HOSTING = ("workers", "slots", "timeout_s")  # keys of `sim` that may change when a recording is resumed


@dataclass
class TeleoperationSettings:
    robot: RobotConfig
    data: DataConfig
    seed: int = 0

    def unused_keys(self) -> dict[str, str]:
        return unused_in_recording()


@dataclass
class CollectSettings:
    sim: SimConfig
    data: DataConfig
    expert: ExpertConfig
    seed: int = 0

    def unused_keys(self) -> dict[str, str]:
        return unused_in_recording()


@dataclass
class CollectPolicySettings:
    sim: SimConfig
    data: DataConfig
    policy: PolicyConfig
    sampler: SamplerConfig
    seed: int = 0
    device: str = "auto"

    def unused_keys(self) -> dict[str, str]:
        return unused_in_recording()


@dataclass(frozen=True)
class _Demonstrator:
    player: Player
    actor: Actor
    name: str
    weights: str | None = None  # the hash of a policy's weights


@takes_keywords
def collect(*arguments: str) -> Path:
    """Record episodes into `data.path` as a LeRobot dataset, and return that folder.

    They are the scripted expert's successes, unless an argument names a policy. On a robot they are a person's, and
    failures are kept too. After an interruption, the same arguments go on where it stopped.
    """
    settings, values = load(arguments)
    data = settings.data
    require(not isinstance(data.path, list), "data.path", data.path, "one folder")
    folder, per_task = user_path(data.path), data.episodes_per_task or _EPISODES_PER_TASK
    if isinstance(settings, TeleoperationSettings):
        require(data.failures is not False, "data.failures", False, "true or null: a robot's recording keeps them all")
        return _teleoperate(settings, folder, _conventions(data, settings.robot.spec()), per_task)

    display, failures = Display(), bool(data.failures)
    with _staging_folder(folder) as staging:
        if isinstance(settings, CollectPolicySettings):
            choose_device(settings.device)  # first, so that the simulator takes the same GPU
        conventions = _conventions(data, settings.sim.spec())
        with settings.sim.open() as env:
            spec, demonstrator = env.spec, _demonstrator(settings, env, display)
            fingerprint = _fingerprint(values, spec, conventions, demonstrator)
            info = RecordingInfo(spec, conventions, data.video)
            unfinished = UnfinishedDataset(staging, info, failures, per_task, fingerprint)
            dataset, recorder = unfinished.dataset, Recorder(env, unfinished.add, demonstrator.actor)
            if earlier := len(dataset.episodes):
                display.say(f"Going on from the {earlier} episodes in {staging}")
            with display.episodes("Recording", per_task * len(spec.tasks) - earlier) as count:
                player, seed = demonstrator.player, settings.seed
                kept = play_until_solved(recorder, player, per_task, seed, count, failures, unfinished.attempts)
        short = [f"'{spec.task(task).name}' {solved} times" for task, solved in kept.items() if solved < per_task]
        change = "Lower expert.imperfection" if isinstance(settings, CollectSettings) else "Choose other sim.tasks"
        shortfall = (
            f"{demonstrator.name} solved {' and '.join(short)} in {ATTEMPTS_PER_SUCCESS * per_task} attempts, "
            f"not {per_task}. {change}, or raise sim.max_steps."
        )
        if not dataset.episodes:
            raise RunError(shortfall)
        require_free(folder, "data.path")
        unfinished.finish(folder.resolve())
    wrote = f"Wrote {len(dataset.episodes)} demonstrations ({dataset.frames} actions) to {folder}"
    if short:
        raise RunError(f"{shortfall} {wrote}")
    failed = sum(not each.success for each in dataset.episodes)
    display.say(f"{wrote}. {failed} of them are failures." if failures else wrote)
    return folder


def load(
    arguments: Sequence[str], stored: dict[str, Any] | None = None
) -> tuple[CollectSettings | CollectPolicySettings | TeleoperationSettings, dict[str, Any]]:
    """Return the settings and their plain values. A policy acts only if an argument names it, not a recipe."""
    by_policy = any(argument.lstrip("+").startswith(("policy=", "policy.")) for argument in arguments)
    kind: Any = CollectPolicySettings if by_policy else CollectSettings
    if "robot" in named_groups(arguments):
        if by_policy:
            raise InputError("On a robot, `collect` records a person. `vla-rl deploy` records a policy's episodes.")
        kind = TeleoperationSettings
    settings = load_settings(kind, arguments)
    return settings, to_values(settings)


def _teleoperate(settings: TeleoperationSettings, folder: Path, conventions: Conventions, per_task: int) -> Path:
    """Record until each task has `per_task` successes, counting those of an earlier job. The tasks take turns."""
    spec, display = settings.robot.spec(), Display()
    dataset, earlier = _robot_dataset(folder, spec, conventions, settings.data.video)
    with settings.robot.open() as robot:
        robot.teleoperate()
        env = robot if robot.dry_run else Recorder(robot, dataset.add, "person")
        display.say(f"Recording teleoperation on {spec.choice} in {folder}", "bold")
        display.note(*spec.caveats)
        for attempt in count():
            outcomes = [*earlier, *((each.episode.task, each.success) for each in dataset.episodes)]
            tried, solved = Counter(task for task, _ in outcomes), Counter(task for task, won in outcomes if won)
            display.say(f"{solved.total()} of {per_task * len(spec.tasks)} successes, in {tried.total()} episodes")
            task = min(spec.tasks, key=lambda each: solved[each.index])
            if solved[task.index] >= per_task or (robot.dry_run and attempt):
                return folder
            if attempt >= ATTEMPTS_PER_SUCCESS * per_task * len(spec.tasks):
                break
            episode = Episode(spec.suite, task.index, "train", tried[task.index], draw=settings.seed)
            play(env, [episode], Expert(robot, 0.0), settings.seed)
    raise RunError(f"Too few of {attempt} episodes succeeded. Raise robot.max_steps. {folder} holds them all.")


def _robot_dataset(
    folder: Path, spec: EnvSpec, conventions: Conventions, video: bool
) -> tuple[DatasetWriter, list[tuple[int, bool | None]]]:
    """Return the dataset to record into, and the task and success of any episodes that `folder` holds apart from it."""
    try:
        return DatasetWriter(folder, spec, conventions, video), []
    except EarlierLayout:  # that stays as it is, and `data.path` reads both
        index = open_lerobot(DatasetFiles(folder), DataConfig(str(folder), split="all"))
        earlier = [(task.index, read().success) for task, read in index.episodes]
        return DatasetWriter(folder / RECORDED, spec, conventions, video), earlier


def _demonstrator(settings: CollectSettings | CollectPolicySettings, env: Env, display: Display) -> _Demonstrator:
    if isinstance(settings, CollectSettings):
        return _Demonstrator(Expert(env, settings.expert.imperfection), "expert", "The expert")
    policy = settings.policy.load(env.spec, choose_device(settings.device))
    player = AgentPlayer(deploy(policy, settings.sampler))
    what = "episodes" if settings.data.failures else "successes"
    display.say(f"Recording the {what} of {policy.label} on {env.spec.simulator}/{env.spec.suite}", "bold")
    display.note(*policy.caveats)
    return _Demonstrator(player, "policy", policy.label, hash_checkpoint(policy))


def _fingerprint(
    values: dict[str, Any], spec: EnvSpec, conventions: Conventions, demonstrator: _Demonstrator
) -> dict[str, Any]:
    """Return all that decides the episodes, which resuming must not change, by the names that errors use."""
    found = {key: values.get(key) for key in ("expert", "policy", "sampler", "seed")}
    found |= {f"sim.{key}": value for key, value in values["sim"].items() if key not in _HOSTING}
    found |= {f"data.{key}": bool(values["data"][key]) for key in ("video", "failures")}
    found |= {"data.conventions": conventions.to_dict(), "the policy's weights": demonstrator.weights}
    return found | {"the simulator": asdict(spec) | {"caveats": ()}}


def _conventions(data: DataConfig, spec: EnvSpec) -> Conventions:
    """Return how frames and the state vector are stored. The actions are always the simulator's."""
    if (conventions := data.load_conventions()) is None:
        return plain_conventions(spec)
    if conventions.columns:
        raise InputError(f"`collect` names its own columns. Remove `columns` from {data.conventions}.")
    if problems := conventions.misfits(spec, "data.conventions"):
        raise InputError(f"data.conventions={data.conventions} does not fit {spec.choice}: {'; '.join(problems)}.")
    return conventions


@contextmanager
def _staging_folder(folder: Path) -> Iterator[Path]:
    """Yield the locked folder beside `folder` to record in. It is kept only if it holds episodes to resume from."""
    target = folder.resolve()
    staging = Path(f"{target}{UNFINISHED}")
    if not staging.exists():
        require_free(folder, "data.path")
    new = [parent for parent in target.parents if not parent.exists()]
    if target == Path.cwd() or target.is_mount() or not (new or os.access(target.parent, os.W_OK)):
        raise InputError(f"A rename cannot put the dataset at data.path={folder}. Name a new folder inside it.")
    names = {each.name for each in staging.glob("*")}
    if staging.is_file() or (LOG not in names and names - {LOCK, f".{LOG}.partial"}):
        raise InputError(f"`collect` needs {staging} for its work, but that is in use. Choose another data.path.")

    def clear() -> None:
        if not holds_episodes(staging):
            for name in (DATASET, LOG, f".{LOG}.partial"):
                remove(staging / name)

    try:
        with writing(staging):
            staging.mkdir(parents=True, exist_ok=True)
        with locked(staging, "data.path"):
            try:
                if not (staging / DATASET).exists():  # it may have been renamed just before a kill
                    clear()
                require_free(folder, "data.path")
                yield staging
            finally:
                clear()
    except KeyboardInterrupt:
        if holds_episodes(staging):
            Display().say(f"The finished episodes are in {staging}. Run the same command again to go on.")
        raise
    finally:
        with suppress(OSError):  # raised at the first folder that is not empty
            for empty in (staging, *new):
                empty.rmdir()
