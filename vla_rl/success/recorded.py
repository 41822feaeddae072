"""Labels from a robot's recordings, in which a person said how each episode ended."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vla_rl.contracts import InputError, Observation
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.files import Files
from vla_rl.data.lerobot.layout import Origin
from vla_rl.data.reading import lerobot_roots, read_demonstrations
from vla_rl.storage import user_path
from vla_rl.success.config import ClassifierConfig, LabelsConfig
from vla_rl.success.inputs import Inputs
from vla_rl.success.labels import Labelled, Labels, choose_inputs, require_distinct
from vla_rl.success.pictures import read_pictures


def read_labels(labels: LabelsConfig, config: ClassifierConfig) -> Labels:
    """What `labels.path` holds: recordings, or else folders of pictures."""
    found = [lerobot_roots(user_path(path)) for path in labels.paths]
    if not (roots := [root for each in found for root in each]):
        return read_pictures(labels.paths, config)
    if [] in found:
        raise InputError(
            f"labels.path names the recording {roots[0]}, and {labels.paths[found.index([])]}, which is none. "
            "Give only recordings, or only folders of pictures."
        )
    return _read_recordings(roots, labels.reaction_s, config)


def _read_recordings(roots: Sequence[Path], reaction_s: float, config: ClassifierConfig) -> Labels:
    require_distinct(roots)
    for root in roots:
        if (origin := Origin.read(Files(root))) is None or not origin.is_journal:
            raise InputError(
                f"labels.path={root} was not recorded on a robot by vla-rl, so its last frames may not show how the "
                "episodes ended. Give a robot's recording or pictures, or leave labels.path out to play a simulator."
            )
    data = read_demonstrations(DataConfig(path=[str(root) for root in roots], failures=True, max_damaged=0))
    spec = data.spec
    inputs = choose_inputs(config, spec.cameras, dict(spec.state), [task.instruction for task in spec.tasks])
    unsure = math.floor(round(reaction_s * spec.action.rate_hz, 6))
    episodes = [_labelled(each, inputs, unsure) for each in data.episodes]
    notes = list(spec.caveats)
    if dropped := sum(len(each) + 1 for each in data.episodes) - sum(len(each.success) for each in episodes):
        notes.append(
            f"{dropped} frames lie within labels.reaction_s={reaction_s:g} before a success, and are left out."
        )
    return Labels(inputs, episodes, tuple(notes))


def _labelled(episode: Demonstration, inputs: Inputs, unsure: int) -> Labelled:
    """A person presses late, so the `unsure` frames before a success may show it already."""
    last = len(episode)
    skipped = range(last - unsure, last) if episode.success else range(0)
    kept = [inputs.kept(seen) for time, seen in enumerate(episode.moments(to_end=True)) if time not in skipped]
    success = (np.arange(len(kept)) == len(kept) - 1) & bool(episode.success)
    return Labelled(episode.name, Observation.concat(kept), success)
