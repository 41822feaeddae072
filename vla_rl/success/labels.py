"""What every source of labels is read into, and its division into episodes to train on, choose by and report."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vla_rl.contracts import InputError, Observation
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import unknown
from vla_rl.success.config import ClassifierConfig
from vla_rl.success.inputs import Inputs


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
    inputs: Inputs
    episodes: Sequence[Labelled]
    notes: tuple[str, ...] = ()  # what the source assumed or left out
    for_training: Sequence[Labelled] = ()  # unlike those that it will judge, so no threshold or rate rests on them


def choose_inputs(
    config: ClassifierConfig, cameras: Collection[str], state: dict[str, int], instructions: Sequence[str]
) -> Inputs:
    """What `config` picks from all that a source offers."""
    roles, fields = _pick("classifier.cameras", config.cameras, cameras), _pick("classifier.state", config.state, state)
    if not roles:
        raise InputError("A classifier needs a camera, and these labels have none. Give the simulator one.")
    return Inputs(roles, config.image_size, {name: state[name] for name in fields}, list(dict.fromkeys(instructions)))


def require_distinct(roots: Sequence[Path]) -> None:
    if len({root.resolve() for root in roots}) < len(roots):
        raise InputError("labels.path names a folder twice, which would put its pictures into two parts. Name it once.")


def split(episodes: Sequence[Labelled], config: ClassifierConfig, seed: int) -> dict[str, list[Labelled]]:
    """Whole episodes as `train`, `val` and `test`. Each has both labels, and about its share of every task."""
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
