"""Reading the demonstrations in `data.path`, whatever their format. Nothing is ever written there."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Conventions, EnvSpec, InputError, Task
from vla_rl.data.config import DataConfig, chosen_actors
from vla_rl.data.demonstration import DatasetIndex, Demonstration, UnusableData
from vla_rl.data.files import DatasetFiles, named_files
from vla_rl.data.hdf5.reader import open_hdf5
from vla_rl.data.lerobot.metadata import INFO
from vla_rl.data.lerobot.reader import open_lerobot
from vla_rl.policy import SeenStartStates
from vla_rl.policy.conventions import with_known_values
from vla_rl.policy.shares import with_shares
from vla_rl.storage import user_path

RECORDED = "recorded"  # the dataset within a run's folder. Any others there are named `recorded-...`.
UNFINISHED = ".unfinished"  # the suffix of the folder in which `collect` works
_HDF5 = (".hdf5", ".h5")
_ADVICE = (
    "Give data.path= a LeRobot dataset, such as a folder that `vla-rl collect` wrote, or HDF5 files of LIBERO, "
    "robomimic, ManiSkill or Isaac Lab."
)
_UNUSED = {
    "conventions": "the data describes itself, and otherwise",
    "state_sizes": "the data has no state vector with those fields to divide",
    "split": "the data has no splits",
}
_NEAR_END = 0.3  # how near a gripper must come to each declared end, as a share of its range
_SAME_SHARE = 1.25  # the ratio up to which two measured shares may be of one arm
_NAMED = 3  # how many of the episodes that are left out a note names


@dataclass(frozen=True)
class Demonstrations:
    """What `read_demonstrations` returns: the chosen episodes, and one spec that holds all their tasks."""

    spec: EnvSpec
    episodes: tuple[Demonstration, ...]
    notes: tuple[str, ...] = ()  # what was assumed, converted or left out, for the user to read
    conventions: Conventions | None = None  # how the first source stores its frames and state, if that was stated
    warnings: tuple[str, ...] = ()  # those of the `notes` which suggest that the data is not as it is declared


def read_demonstrations(data: DataConfig, to_imitate: bool = False) -> Demonstrations:
    """Read the episodes that `data` chooses, and check their numbers. Images stay on disk until they are used.

    The actions of all paths are converted to those of the first. With `to_imitate`, episodes that are known to have
    failed are left out unless `data.failures` is true, and the spec gets the share of each commanded delta that the arm
    was measured to move. With `data.acted_by`, each stretch of those actors' actions counts as an episode.

    Raises `InputError` if the data is missing, too damaged, of unknown meaning, or of kinds that cannot be mixed.
    """
    notes: list[str] = []
    opened = [(str(path), _open(str(path), data, notes)) for path in data.paths]
    sources = [pair for _, files in opened for pair in files.items()]
    spec = _common_spec(sources, notes)
    chosen_notes: list[str] = []
    episodes, tasks = [], []
    for path, files in opened:
        for task, chosen in _choose(path, list(files.values()), spec, data, to_imitate, chosen_notes).items():
            instructions = dict.fromkeys(text for each in chosen for text in each.low_dim.instructions)
            longest = task.max_steps or max(map(len, chosen))
            tasks += [replace(task, instruction=text, max_steps=longest) for text in instructions]
            episodes += [each if each.dataset else replace(each, dataset=path) for each in chosen]
    paths = ", ".join(map(str, data.paths))
    if not episodes and (data.acted_by is not None or not data.successes):
        keys = [f"data.acted_by={data.acted_by}"] * (data.acted_by is not None)
        keys += ["data.successes=false"] * (not data.successes)
        other = ", or give data.failures=true" if not _uses_failures(data, to_imitate) else ""
        raise InputError(f"No episode in {paths} is left under {' and '.join(keys)}. Choose others{other}.")
    if not episodes:
        raise InputError(
            f"No episode in {paths} ended in success, and failures are left out. "
            "Record successes, or give data.failures=true to use the failures."
        )
    if len({task.index for task in tasks}) < len(tasks):
        tasks = [replace(task, index=index) for index, task in enumerate(tasks)]
    _refuse_unused(data, [source for _, source in sources], tasks)
    notes += [*dict.fromkeys(note for _, source in sources for note in source.notes), *chosen_notes]
    if failed := sum(each.success is False for each in episodes):
        notes.append(f"{failed} of the {len(episodes)} demonstrations did not end in success. They are used too.")
    warnings: list[str] = []
    if not all(source.recorded_by_vla_rl for _, source in sources):
        extremes = np.stack([end(each.actions, axis=0) for each in episodes for end in (np.min, np.max)])
        warnings = _action_notes(spec.action, extremes, paths)
        spec = replace(spec, action=spec.action.demonstrated(extremes, paths))
    if to_imitate:
        notes += _dynamics_notes(spec, episodes)
        spec = _with_measured_share(spec, episodes)
    if (actors := chosen_actors("data.acted_by", data.acted_by)) is not None:
        episodes = _parts_by(actors, episodes, notes)
    stored = sources[0][1].conventions
    if stored is not None:
        stored = None if stored.misfits(replace(spec, action=stored.action)) else replace(stored, action=spec.action)
    return Demonstrations(
        replace(spec, tasks=tuple(tasks)), tuple(episodes), (*notes, *warnings), stored, tuple(warnings)
    )


def demonstrated_start_states(config: DataConfig, data: Demonstrations) -> SeenStartStates:
    """Return the start states that the demonstrations show, which are known only for data that vla-rl recorded."""
    seen = SeenStartStates.of(data.spec, (each.episode for each in data.episodes))
    if len(config.paths) > 1 and "train_states" in data.spec.protocol:
        # The spec is the first dataset's, and another may have been recorded on test states.
        return seen | SeenStartStates((), ("test",))
    return seen


class DamagedImageCounter:
    """Counts the episodes in which training finds a damaged image, and refuses more than `data.max_damaged`."""

    def __init__(self, data: DataConfig, total: int, warn: Callable[[str], None]) -> None:
        self._data, self._total, self._warn = data, total, warn
        self._found: dict[str, UnusableData] = {}
        self.notes: list[str] = []

    def __call__(self, demonstration: Demonstration, error: UnusableData) -> None:
        if demonstration.name not in self._found:
            self._found[demonstration.name] = error
            _note_or_refuse(
                [*self._found.values()], self._total, "episodes", len(self._found) < self._total, self._data
            )
            self.notes.append(f"{error.finding}. It is left out from that picture on.")
            self._warn(self.notes[-1])


def lerobot_roots(path: Path) -> list[Path]:
    """Return `path` if it is a LeRobot dataset, and the datasets that were recorded inside it, as in a run's folder."""
    return [root for root in (path, *recordings_in(path)) if (root / INFO).exists()]


def recordings_in(path: Path) -> list[Path]:
    return [path / RECORDED, *sorted(path.glob(f"{RECORDED}-*"))]


def no_recording(run: Path) -> InputError:
    return InputError(
        f"The run in {run} has recorded no episode. In a simulator, `train` needs run.record_gib for that."
    )


def _open(text: str, data: DataConfig, notes: list[str]) -> dict[str, DatasetIndex]:
    """Return the datasets of one path by name. A folder of HDF5 files has one for each file."""
    path = user_path(text)
    if not path.exists():
        if path.suffix.lower() in _HDF5:
            raise InputError(f"The file {path} does not exist. {_ADVICE}")
        if Path(f"{path}{UNFINISHED}").is_dir():
            raise InputError(f"`collect` has not finished {path}. If it was stopped, run the same command again.")
        return {text: open_lerobot(named_files(text, INFO, _ADVICE), data)}
    if roots := lerobot_roots(path):
        return {text if root == roots[0] else str(root): open_lerobot(DatasetFiles(root), data) for root in roots}
    if path.is_file() and path.suffix.lower() not in _HDF5 and not h5py.is_hdf5(path):
        root = next((root for parent in path.absolute().parents for root in lerobot_roots(parent)), None)
        raise InputError(
            f"{path} is no HDF5 file. {f'Did you mean {root}?' if root else 'Unpack any archive.'} {_ADVICE}"
        )
    if files := [path] if path.is_file() else _hdf5_files(path, "*"):
        sources, unusable = {}, []
        for file in files:
            try:
                sources[str(file)] = open_hdf5(file, data)
            except UnusableData as error:
                unusable.append(error)
        notes += _note_or_refuse(unusable, len(files), f"files of {path}", bool(sources), data)
        return sources
    if any(next(path.glob(f"{depth}*.tfrecord*"), None) for depth in ("", "*/")):  # NAME/ or NAME/VERSION/
        raise InputError(
            f"{path} holds an RLDS dataset, which only TensorFlow reads. Convert it to LeRobot's format in an "
            "environment of its own, since TensorFlow's pins conflict with the trainer's, and give data.path= that."
        )
    if (path / "config.yaml").is_file():
        raise no_recording(path)
    inner = [file.parents[1] for file in sorted(path.glob(f"*/{INFO}"))] + [f.parent for f in _hdf5_files(path, "*/*")]
    hint = f" Did you mean {inner[0]}?" if inner else ""
    raise InputError(f"{path} holds neither {INFO} nor an HDF5 file.{hint} {_ADVICE}")


def _hdf5_files(folder: Path, pattern: str) -> list[Path]:
    return [folder / file for file in DatasetFiles(folder).matching(pattern) if Path(file).suffix.lower() in _HDF5]


def _common_spec(sources: list[tuple[str, DatasetIndex]], notes: list[str]) -> EnvSpec:
    """Return the first source's spec, with the state fields that all have. Refuses sources that cannot be mixed."""
    first, spec = sources[0][0], sources[0][1].spec
    state = dict(spec.state)
    for name, source in sources:
        theirs = source.spec
        state = {key: size for key, size in state.items() if key in theirs.state}
        unlike = spec.action.differences(theirs.action)
        differences = {
            "action": theirs.action.conversion(spec.action) is None and unlike,
            "cameras": dict(spec.cameras) != dict(theirs.cameras) and (dict(spec.cameras), dict(theirs.cameras)),
            "state": {key: (size, theirs.state[key]) for key, size in state.items() if size != theirs.state[key]},
        }
        for part, difference in differences.items():
            if difference:
                raise InputError(f"{first} and {name} differ in their {part}: {difference}. Use one kind of data.")
        if unlike:
            notes.append(f"The actions of {name} are converted to those of {first} ({', '.join(unlike)}).")
    frames = {frame: name for name, source in sources if (frame := with_known_values(source.spec).state_frame)}
    if "eef_pos" in state and len(frames) > 1:
        found = " and ".join(f"in the {frame} frame in {name}" for frame, name in frames.items())
        raise InputError(f"The tool's position is {found}. Use one kind of data, or record with robot.state_frame.")
    if dropped := dict.fromkeys(key for _, source in sources for key in source.spec.state if key not in state):
        notes.append(f"Only some of the data has the state {', '.join(dropped)}, so that is left out.")
    return replace(spec, suite="+".join(dict.fromkeys(source.spec.suite for _, source in sources)), state=state)


@dataclass
class _PathEpisodes:
    """The episodes that were read from one path, and those that were not used."""

    episodes: dict[Task, list[Demonstration]]
    unusable: list[UnusableData] = field(default_factory=list)
    failures: int = 0  # how many failed episodes were skipped
    others: int = 0  # how many `data.successes` and `data.acted_by` have left out


def _choose(
    path: str, sources: list[DatasetIndex], spec: EnvSpec, data: DataConfig, to_imitate: bool, notes: list[str]
) -> dict[Task, list[Demonstration]]:
    """Return the chosen episodes of one path by task, converted to `spec`, and add to `notes` what was left out."""
    per_task, lost = data.episodes_per_task, [each for source in sources for each in source.lost]
    counts = Counter(task for source in sources for task, _ in source.episodes)
    held_out = sum(source.held_out for source in sources)
    if held_out and not counts:
        raise InputError(
            f"{path} holds only {held_out} val and test episodes, which are kept out of training. "
            "data.split=all uses them, but a score on their start states is then no longer held out."
        )
    if held_out:
        notes.append(f"{held_out} val and test episodes of {path} are left out. data.split=all uses them.")
    if not counts:
        of_split = f" of data.split={data.split}" if data.split else ""
        raise lost[0] if lost else InputError(f"{path} holds no episode{of_split}. {_ADVICE}")
    task, fewest = counts.most_common()[-1]
    if fewest < (per_task or 0):
        raise InputError(f"{path} has {fewest} episodes of '{task.name}'. Lower data.episodes_per_task={per_task}.")
    chosen = _read(sources, spec, data, _uses_failures(data, to_imitate))
    unmarked = chosen.failures and not any(chosen.episodes.values()) and sources[0].outcomes_optional
    if unmarked and data.failures is None:
        chosen = _read(sources, spec, data, failures=True)
        chosen.episodes = {task: [replace(e, success=None) for e in each] for task, each in chosen.episodes.items()}
        notes.append(f"{path} marks no episode as a success, so its outcomes count as not recorded, and all are used.")

    total, any_read = counts.total() + sum(each.episodes for each in lost), any(chosen.episodes.values())
    notes += _note_or_refuse(
        lost + chosen.unusable, total, f"episodes of {path}", any_read or bool(chosen.failures + chosen.others), data
    )
    if chosen.others:
        notes.append(f"data.successes or data.acted_by leaves out {chosen.others} episodes of {path}.")
    for task, episodes in chosen.episodes.items():
        if len(episodes) < (per_task or 0) and chosen.others:
            raise InputError(
                f"Only {len(episodes)} episodes of '{task.name}' in {path} are of the chosen outcomes and actors. "
                f"Lower data.episodes_per_task={per_task}."
            )
        if len(episodes) < (per_task or 0):
            found = (
                f"{path} has {len(episodes)} {'successes' if chosen.failures else 'whole episodes'} of '{task.name}'"
            )
            why = ", and failures are left out" if chosen.failures else f". {chosen.unusable[0].finding}"
            other = ", or give data.failures=true" if chosen.failures else ""
            raise InputError(f"{found}{why}. Lower data.episodes_per_task={per_task}{other}.")
        if not episodes and not chosen.others:
            notes.append(f"{path} has no {'success' if chosen.failures else 'whole episode'} of '{task.name}'.")
    if chosen.failures:
        notes.append(f"{chosen.failures} episodes of {path} failed, and are left out. data.failures=true uses them.")
    assumed = Counter(note for episodes in chosen.episodes.values() for each in episodes for note in each.notes)
    notes += [f"In {count} episodes of {path}, {note}." for note, count in assumed.items()]
    return {task: episodes for task, episodes in chosen.episodes.items() if episodes}


def _uses_failures(data: DataConfig, to_imitate: bool) -> bool:
    return not (to_imitate and data.successes) if data.failures is None else data.failures


def _read(sources: list[DatasetIndex], spec: EnvSpec, data: DataConfig, failures: bool) -> _PathEpisodes:
    per_task, actors = data.episodes_per_task, chosen_actors("data.acted_by", data.acted_by)
    chosen = _PathEpisodes({task: [] for source in sources for task, _ in source.episodes})
    for source in sources:
        convert = source.spec.action.conversion(spec.action)
        assert convert is not None
        for task, read in source.episodes:
            if len(chosen.episodes[task]) == per_task:
                continue
            try:
                if (episode := read()).success is False and not failures:
                    chosen.failures += 1
                    continue
                unwanted = episode.success is not False and not data.successes
                if unwanted or (actors is not None and not episode.parts_by(actors)):
                    chosen.others += 1
                    continue
                (episode := episode.trimmed()).check(source.spec)
            except UnusableData as error:
                chosen.unusable.append(error)
            else:
                chosen.episodes[task].append(episode.with_state(spec.state).converted(convert))
    return chosen


def _parts_by(actors: list[str], episodes: Sequence[Demonstration], notes: list[str]) -> list[Demonstration]:
    """Return the stretches of `episodes` that the `actors` played, and add to `notes` how much that is."""
    if (unsaid := sum(each.actors is None for each in episodes)) == len(episodes):
        raise InputError("data.acted_by would not be used: the data does not say who acted. Leave it out.")
    if unsaid:
        notes.append(f"{unsaid} demonstrations do not say who acted, and are used whole.")
    parts = [part for each in episodes for part in each.parts_by(actors)]
    kept, total = sum(map(len, parts)), sum(map(len, episodes))
    notes.append(f"data.acted_by keeps {kept} of the {total} actions of these episodes, in {len(parts)} stretches.")
    return parts


def _note_or_refuse(
    unusable: Sequence[UnusableData], total: int, what: str, any_left: bool, data: DataConfig
) -> list[str]:
    """Return a note on what is `unusable`, or refuse it if it exceeds both one item and `data.max_damaged`."""
    if not unusable:
        return []
    count, first = sum(each.episodes for each in unusable), unusable[0]
    allowed = max(data.max_damaged * total, 1) if data.max_damaged else 0
    if not any_left and total == 1:
        raise first
    if count > allowed or not any_left:
        rest = " Or give data.max_damaged=1 to use the rest." if any_left else ""
        raise InputError(f"{count} of the {total} {what} cannot be used. {first.finding}. {first.advice}{rest}")
    findings = " ".join(f"{each.finding}." for each in unusable[:_NAMED])
    return [f"{count} of the {total} {what} cannot be used, and are left out. {findings}"]


def _refuse_unused(data: DataConfig, sources: list[DatasetIndex], tasks: list[Task]) -> None:
    """Refuse any `data.*` key that had no effect on this data."""
    for key, why in _UNUSED.items():
        if getattr(data, key) not in (None, "all") and not any(key in source.used_keys for source in sources):
            raise InputError(f"data.{key} would not be used: {why}. Leave it out.")
    instructed = sorted({task.name for task in tasks if task.instruction == data.instruction_of(task.name)})
    if len(instructed) > 1 and isinstance(data.instruction, str):
        example = ", ".join(f"{name}: TEXT" for name in instructed)
        raise InputError(
            f"data.instruction is one text for {len(instructed)} tasks. Write data.instruction='{{{example}}}'."
        )
    if data.instruction and not instructed:
        if blank := [task.name for task in tasks if not task.instruction]:
            raise InputError(f"data.instruction names none of the tasks that lack one: {', '.join(blank)}.")
        raise InputError("data.instruction would not be used: the data has its own. Leave it out.")


def _action_notes(action: ActionSpec, extremes: np.ndarray, paths: str) -> list[str]:
    """Return a warning wherever the `extremes` `[N, D]` of the stored actions do not fit what `action` declares."""
    notes, least, most = [], extremes.min(axis=0), extremes.max(axis=0)
    for index, (opens, closes) in action.grippers.items():
        low, high = sorted((float(end[index]) - opens) / (closes - opens) for end in (least, most))
        spans = abs(low) < _NEAR_END and abs(high - 1) < _NEAR_END
        rests = high - low < _NEAR_END and min(abs(low), abs(high - 1)) < _NEAR_END / 10  # as in a task of pushing
        if not (spans or rests):
            notes.append(
                f"In {paths}, the action's {action.names[index]} runs from {least[index]:g} to {most[index]:g}, "
                f"but it is declared to close at {closes:g} and to open at {opens:g}. If that is wrong, the policy's "
                "gripper will be too: give the true ends in data.conventions, and they are converted."
            )
    lows, highs = action.limits
    margin = (highs - lows) / 20
    for index in np.flatnonzero((least < lows - margin) | (most > highs + margin))[:1].tolist():
        notes.append(
            f"In {paths}, the action's {action.names[index]} runs from {least[index]:g} to {most[index]:g}, beyond "
            f"the usual {lows[index]:g} to {highs[index]:g}. Check `mode` and the units in data.conventions."
        )
    return notes


def _dynamics_notes(spec: EnvSpec, episodes: Sequence[Demonstration]) -> list[str]:
    """Return a note if the arm followed its commands differently in different paths."""
    by_path: dict[str, list[Demonstration]] = {}
    for episode in episodes:
        by_path.setdefault(episode.dataset, []).append(episode)
    if len(by_path) < 2:
        return []
    found = {path: _with_measured_share(replace(spec, share=None), each).share for path, each in by_path.items()}
    shares = {path: share for path, share in found.items() if share is not None}
    if not shares or max(shares.values()) <= _SAME_SHARE * min(shares.values()):
        return []
    listed = " and ".join(f"{share:.0%} in {path}" for path, share in shares.items())
    return [f"The data mixes dynamics: of each delta, the arm moved {listed}. The policy will learn a blend of them."]


def _with_measured_share(spec: EnvSpec, episodes: Sequence[Demonstration]) -> EnvSpec:
    """Add the measured share of a delta to `spec`. Only some steps are fitted, so the episodes are shuffled first."""
    order = np.random.default_rng(0).permutation(len(episodes))
    return with_shares(spec, ((episodes[index].low_dim.state, episodes[index].actions) for index in order))
