"""A success classifier's labelled episodes: their settings, their splits, and playing a simulator for them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vla_rl.contracts import (
    SPLITS,
    ActionSpec,
    Env,
    EnvSpec,
    Episode,
    InputError,
    Observation,
    bounded,
    derive_seed,
    require,
    unknown,
)
from vla_rl.contracts.errors import MAX_BATCH, MAX_EPISODES
from vla_rl.data.config import chosen_actors
from vla_rl.data.demonstration import Demonstration
from vla_rl.rewards.classifier import ClassifierInputs
from vla_rl.rollout.play import EpisodeState, OnFinish, Player, noop, play
from vla_rl.rollout.recording import Expert, Recorder

_SLIPS, _SLIP_ACTIONS, _SLIP_SIZE = 4, (2, 6), (0.1, 0.8)  # per step limit; actions; of the action's range
_SLIP_OF_TARGET = 0.1
_SHRUNK_AT_ONCE = 64  # frames
_WANTED_SUCCESSES = 0.75  # for each of a task's episodes: one has tens of failure frames, and at most one success


@dataclass
class LabelsConfig:
    """The `labels.*` settings."""

    path: Any = None  # a recording or a folder of pictures, or a list of either; null: play the simulator
    actor: Literal["policy", "expert"] = "policy"  # who plays; the expert adds to a policy's scarce successes
    episodes: int = bounded(600, ge=3, le=MAX_EPISODES)  # to play, over all tasks
    disturbed: float = bounded(0.5, ge=0, le=1)  # the share of played episodes whose actions are upset
    reaction_s: float = bounded(0.5, ge=0, le=3600)  # a robot's frames this shortly before a success are left out
    failures: bool = True  # whether a recording's failed episodes are used
    acted_by: Any = None  # policy, expert, person, or a list of them: only their frames are used; null: anyone's
    split: str | None = None  # of a recording: train, val, test or all; null: train, or all of a deployment

    def __post_init__(self) -> None:
        named = bool(self.paths) and all(isinstance(path, str | int) and path != "" for path in self.paths)
        require(self.path is None or named, "labels.path", self.path, "a recording or pictures, or a list of them")
        chosen_actors("labels.acted_by", self.acted_by)
        require(self.split in (None, "all", *SPLITS), "labels.split", self.split, "train, val, test, all or null")

    def unused_keys(self) -> dict[str, str]:
        if self.path is None:
            return dict.fromkeys(("reaction_s", "failures", "acted_by", "split"), "a simulator gives the labels")
        return dict.fromkeys(("actor", "episodes", "disturbed"), "the labels come from labels.path")

    @property
    def paths(self) -> list[Any]:
        return _listed(self.path) or []


@dataclass
class ClassifierConfig:
    """The `classifier.*` settings."""

    cameras: Any = None  # a role or a list of them; null: all that the labels have
    state: Any = None  # a field or a list of them; null: all that the labels have
    image_size: int = bounded(64, ge=16, le=512)  # every frame is resized to this square
    exclusive_tasks: bool = True  # a frame that shows one task's success shows no other's
    val: float = bounded(0.15, gt=0, lt=1)  # the share of episodes that chooses the threshold
    test: float = bounded(0.25, gt=0, lt=1)  # the share of episodes that is reported
    steps: int = bounded(1000, ge=1, le=10**8)
    batch_size: int = bounded(64, ge=2, le=MAX_BATCH)
    learning_rate: float = bounded(3e-3, gt=0)

    def __post_init__(self) -> None:
        self.cameras, self.state = _listed(self.cameras), _listed(self.state)
        require(self.cameras != [], "classifier.cameras", self.cameras, "at least one role, or null for all")
        require(self.val + self.test < 1, "classifier.val", self.val, "below 1 - classifier.test")
        require(self.batch_size % 2 == 0, "classifier.batch_size", self.batch_size, "even: half of it shows success")


def _listed(value: Any) -> list[Any] | None:
    return value if value is None or isinstance(value, list) else [value]


@dataclass(frozen=True)
class Labelled:
    """Frames that are too alike to be split: an episode of one task, or a picture that stands alone."""

    name: str  # for people
    frames: Observation  # time as the batch axis; NumPy frames, `resized` to the classifier's size
    success: np.ndarray  # bool [T]
    is_episode: bool = True

    @property
    def instruction(self) -> str:
        return self.frames.instructions[0]


@dataclass(frozen=True)
class Labels:
    inputs: ClassifierInputs
    episodes: Sequence[Labelled]
    notes: tuple[str, ...] = ()  # what the source assumed or left out
    for_training: Sequence[Labelled] = ()  # unlike those that it will judge, so no threshold or rate rests on them


def choose_inputs(
    config: ClassifierConfig, cameras: Collection[str], state: dict[str, int], instructions: Sequence[str]
) -> ClassifierInputs:
    """Return what `config` picks from all that a source offers."""
    roles, fields = _pick("classifier.cameras", config.cameras, cameras), _pick("classifier.state", config.state, state)
    if not roles:
        raise InputError("A classifier needs a camera, and these labels have none. Give the simulator one.")
    return ClassifierInputs(
        roles, config.image_size, {name: state[name] for name in fields}, list(dict.fromkeys(instructions))
    )


def require_distinct(roots: Sequence[Path]) -> None:
    if len({root.resolve() for root in roots}) < len(roots):
        raise InputError("labels.path names a folder twice, which would put its pictures into two parts. Name it once.")


def split(episodes: Sequence[Labelled], config: ClassifierConfig, seed: int) -> dict[str, list[Labelled]]:
    """Divide whole episodes into `train`, `val` and `test`. Each has both labels, and about its share of every task."""
    for label, value in (("success", True), ("failure", False)):
        if (found := sum(value in episode.success for episode in episodes)) < 3:
            raise _too_few(f"Only {found} of the {len(episodes)} episodes show {label}")
    kinds: dict[tuple[bool, bool], dict[str, list[Labelled]]] = defaultdict(lambda: defaultdict(list))
    for number in np.random.default_rng(derive_seed("split", seed)).permutation(len(episodes)):
        episode = episodes[number]
        kinds[bool(episode.success.any()), bool(episode.success.all())][episode.instruction].append(episode)

    parts: dict[str, list[Labelled]] = {"train": [], "val": [], "test": []}
    for _, tasks in sorted(kinds.items(), key=lambda item: item[0]):
        # Spread evenly over one row, so that any stretch of it holds the tasks in proportion.
        spread = [(place / len(task), episode) for task in tasks.values() for place, episode in enumerate(task)]
        row = [episode for _, episode in sorted(spread, key=lambda pair: pair[0])]
        test = min(max(round(config.test * len(row)), 1), max(len(row) - 2, 0))
        val = min(max(round(config.val * len(row)), 1), len(row) - test - 1)
        train = len(row) - val - test
        parts["train"] += row[:train]
        parts["val"] += row[train : train + val]
        parts["test"] += row[train + val :]
    for name, part in parts.items():
        if not any(e.success.any() for e in part) or all(e.success.all() for e in part):
            raise _too_few(f"The {len(episodes)} episodes leave the {name} part without one of the two labels")
    return parts


def _pick(key: str, wanted: list[str] | None, offered: Collection[str]) -> list[str]:
    for name in wanted or ():
        if not offered:
            raise InputError(f"{key} names '{name}', but these labels have none. Leave the key out.")
        if str(name) not in offered:
            raise unknown(f"{key} entry", name, offered)
    return [name for name in offered if wanted is None or name in map(str, wanted)]


def _too_few(found: str) -> InputError:
    return InputError(
        f"{found}. Training, validation and the test each need successes and failures from episodes of their own. "
        "Add episodes to labels.path: record more, or add subfolders to success/ and failure/. With a simulator, "
        "raise labels.episodes or choose an actor that succeeds more often."
    )


class _Disturbed(Player):
    """In a share of the episodes the actions slip: a few are pushed aside, and may work the gripper.

    That drops things in wrong places and leaves attempts unfinished, which an expert alone hardly ever shows.
    """

    def __init__(self, actor: Player, env: Env, share: float, seed: int) -> None:
        self._actor, self._spec, self._share, self._seed = actor, env.spec, share, seed
        self.history = actor.history

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        chunks = np.array(self._actor.act(observation, playing))
        for chunk, each in zip(chunks, playing, strict=True):
            rng = np.random.default_rng(derive_seed("slips", each.episode.noise_seed(self._seed)))
            if rng.random() < self._share:
                times = each.steps + np.arange(len(chunk))
                for start in rng.integers(self._spec.task(each.episode.task).max_steps, size=_SLIPS):
                    end = start + rng.integers(*_SLIP_ACTIONS)
                    _slip(chunk, (start <= times) & (times < end), rng, self._spec.action)
        return chunks


def _slip(chunk: np.ndarray, during: np.ndarray, rng: np.random.Generator, action: ActionSpec) -> None:
    if rng.random() < 0.5:
        for index, ends in action.grippers.items():
            chunk[during, index] = sum(ends) - chunk[during, index]
    push = rng.uniform(*_SLIP_SIZE) * rng.uniform(-1, 1, action.size) * action.scale[1]
    # A target lies anywhere in its range, so a share of that would be a leap.
    targets = np.array([part.mode == "absolute" for part in action.coordinates])
    chunk[during] = action.clip(chunk[during] + np.where(targets, _SLIP_OF_TARGET * push, push))


def labelled(
    episode: Demonstration, inputs: ClassifierInputs, unsure: int = 0, actors: Collection[str] | None = None
) -> Labelled | None:
    """Label an episode's first frame and the one after each action. Only a success's last shows success.

    The `unsure` frames before that are left out, and so are those that the actions of other `actors` led to.
    Returns None if no frame is left.
    """
    times, last = np.arange(len(episode) + 1), len(episode)
    kept = (times < last - unsure) | (times == last) | (not episode.success)
    if actors is not None and episode.actors is not None:
        kept &= np.isin(episode.actors, list(actors))[(times - 1).clip(min=0)]
    if not kept.any():
        return None
    seen = compress(episode.iter_observations(include_final=True), kept)
    # A few at a time, since a long episode's frames may not fit in memory at their full size.
    groups = iter(lambda: list(islice(seen, _SHRUNK_AT_ONCE)), [])
    frames = Observation.concat([inputs.shrink(Observation.concat(group)) for group in groups])
    return Labelled(episode.name, frames, (times[kept] == last) & bool(episode.success))


def play_labels(
    env: Env,
    actor: Player,
    inputs: ClassifierInputs,
    plan: Sequence[Episode],
    disturbed: float,
    seed: int,
    on_finish: OnFinish = noop,
) -> list[Labelled]:
    """Record and label `plan`. The actions of `actor` slip in the share `disturbed` of the episodes."""
    found: dict[Episode | None, Labelled] = {}

    def keep(episode: Demonstration) -> None:
        if labels := labelled(episode, inputs):
            found[episode.episode] = labels

    recorder = Recorder(env, keep, "expert" if isinstance(actor, Expert) else "policy")
    play(recorder, plan, _Disturbed(actor, env, disturbed, seed), seed, on_finish=on_finish)
    return [found[episode] for episode in plan]


def labelling_plan(spec: EnvSpec, episodes: int, seed: int) -> list[Episode]:
    """Return the episodes to label. The tasks take turns, on start states that no evaluation uses."""
    turns = (divmod(number, len(spec.tasks)) for number in range(episodes))
    return [Episode(spec.suite, spec.tasks[task].index, "train", index, draw=seed) for index, task in turns]


def plan_for_scarce(plan: Sequence[Episode], episodes: Sequence[Labelled]) -> list[Episode]:
    """Return as many further episodes of each task as it lacks successes."""
    played = Counter(episode.task for episode in plan)
    solved = Counter(episode.task for episode, each in zip(plan, episodes, strict=True) if each.success.any())
    return [
        replace(plan[0], task=task, index=count + number)
        for task, count in played.items()
        for number in range(math.ceil(_WANTED_SUCCESSES * count) - solved[task])
    ]
