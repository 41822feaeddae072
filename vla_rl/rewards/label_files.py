"""Labels from recorded episodes, or from pictures in `PATH/[CAMERA/]success|failure/[EPISODE/]FRAME.png`."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vla_rl.contracts import InputError, Observation
from vla_rl.data.config import DataConfig, chosen_actors
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import RecordingInfo
from vla_rl.data.reading import lerobot_roots, no_recording, read_demonstrations
from vla_rl.rewards.classifier import NO_INSTRUCTION, ClassifierInputs, resized
from vla_rl.rewards.labels import (
    ClassifierConfig,
    Labelled,
    Labels,
    LabelsConfig,
    choose_inputs,
    labelled,
    require_distinct,
)
from vla_rl.storage import read_text, user_path

_LAYOUT = "Lay the pictures out as PATH/[CAMERA/]success/[EPISODE/]FRAME.png, and likewise under failure/."
_LABELS, _SUFFIXES = ("failure", "success"), (".png", ".jpg", ".jpeg")
_ONLY_CAMERA, _INSTRUCTION = "scene", "instruction.txt"


@dataclass(frozen=True)
class _FrameName:
    """The name that the pictures of several cameras share."""

    label: str
    episode: str | None
    frame: str

    def __str__(self) -> str:
        return "/".join(part for part in (self.label, self.episode, self.frame) if part)


def read_pictures(paths: Sequence[object], config: ClassifierConfig) -> Labels:
    """Read labels from `paths`, each of which holds one task's pictures."""
    roots = [user_path(path) for path in paths]
    require_distinct(roots)
    cameras, instructions = [_cameras(root) for root in roots], [_instruction(root) for root in roots]
    if NO_INSTRUCTION in instructions and any(instructions):
        lacking = roots[instructions.index(NO_INSTRUCTION)]
        raise InputError(f"{lacking} has no {_INSTRUCTION}, though another of labels.path has. Write its task there.")
    inputs = choose_inputs(config, dict.fromkeys(role for each in cameras for role in each), {}, instructions)

    episodes: list[Labelled] = []
    skipped: list[Path] = []
    for root, folders, instruction in zip(roots, cameras, instructions, strict=True):
        if missing := [role for role in inputs.cameras if role not in folders]:
            raise InputError(f"{root} has no camera '{missing[0]}'. Add it, or choose others with classifier.cameras.")
        files = {role: _files(folders[role], skipped) for role in inputs.cameras}
        episodes += _episodes(root, files, instruction, inputs)
    notes = []
    if skipped:
        notes.append(f"Files that are neither PNG nor JPEG were left out: {len(skipped)}, such as {skipped[0]}.")
    if alone := sum(not episode.is_episode for episode in episodes):
        notes.append(
            f"{alone} pictures lie in no episode's subfolder, so each was split off by itself. If several come from "
            "one recording, the held-out figures are too good: give each recording a subfolder."
        )
    return Labels(inputs, episodes, tuple(notes))


def read_picture(path: Path) -> np.ndarray:
    """Return upright uint8 RGB `[H, W, 3]`. Transparency is ignored."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.asarray(image.convert("RGBA"))[..., :3]
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the picture {path} ({error}). Copy it again, or remove it.") from error


def _entries(folder: Path) -> list[Path]:
    """List `folder` without what an operating system hides there, and with frame 9 before frame 10."""
    try:
        shown = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check labels.path.") from error
    return sorted(shown, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), path.name), path.name))


def _label_folders(folder: Path) -> list[Path]:
    found = [path for path in _entries(folder) if path.is_dir() and path.name.lower() in _LABELS]
    return sorted(found, key=lambda path: path.name.lower())  # an episode's failures come before its successes


def _cameras(root: Path) -> dict[str, Path]:
    named = {path.name: path for path in _entries(root) if path.is_dir() and path.name.lower() not in _LABELS}
    named = {role: path for role, path in named.items() if _label_folders(path)}
    if bool(named) == bool(_label_folders(root)):
        found = f"both in itself and under {next(iter(named))}/" if named else "neither in itself nor one level down"
        raise InputError(f"labels.path={root} has success/ or failure/ {found}. {_LAYOUT}")
    return named or {_ONLY_CAMERA: root}


def _instruction(root: Path) -> str:
    return read_text(root / _INSTRUCTION).strip() if (root / _INSTRUCTION).exists() else NO_INSTRUCTION


def _files(camera: Path, skipped: list[Path]) -> dict[_FrameName, Path]:
    """One camera's pictures. Other files are added to `skipped`."""
    files: dict[_FrameName, Path] = {}
    for label in _label_folders(camera):
        for entry in _entries(label):
            for file in _entries(entry) if entry.is_dir() else [entry]:
                moment = _FrameName(label.name.lower(), None if file is entry else entry.name, file.stem)
                if file.is_dir():
                    raise InputError(f"{file} is a folder inside an episode. {_LAYOUT}")
                if file.suffix.lower() not in _SUFFIXES:
                    skipped.append(file)
                elif files.setdefault(moment, file) != file:
                    raise InputError(f"{files[moment]} and {file} name the same frame. Remove or rename one.")
    if not files:
        raise InputError(f"{camera} has no PNG or JPEG file under success/ or failure/. {_LAYOUT}")
    return files


def _episodes(
    root: Path, files: dict[str, dict[_FrameName, Path]], instruction: str, inputs: ClassifierInputs
) -> list[Labelled]:
    groups: dict[str, list[_FrameName]] = defaultdict(list)
    for moment in dict.fromkeys(moment for camera in files.values() for moment in camera):
        if blind := [role for role in files if moment not in files[role]]:
            raise InputError(
                f"{root / blind[0]} lacks {moment}, which another camera has. Give every camera the same file names, "
                "or choose cameras with classifier.cameras."
            )
        groups[moment.episode or str(moment)].append(moment)

    def frames(role: str, moments: list[_FrameName]) -> np.ndarray:
        pictures = (read_picture(files[role][moment])[None] for moment in moments)
        return np.concatenate([resized(picture, inputs.image_size).numpy() for picture in pictures])

    return [
        Labelled(
            str(root / name),
            Observation({role: frames(role, moments) for role in files}, {}, (instruction,) * len(moments)),
            np.array([moment.label == "success" for moment in moments]),
            is_episode=moments[0].episode is not None,
        )
        for name, moments in groups.items()
    ]


def read_labels(labels: LabelsConfig, config: ClassifierConfig) -> Labels:
    """Read what `labels.path` holds: recordings, or else folders of pictures."""
    paths = [user_path(path) for path in labels.paths]
    found = [lerobot_roots(path) for path in paths]
    if not (roots := [root for each in found for root in each]):
        for key in ("failures", "acted_by", "split"):
            if getattr(labels, key) != getattr(LabelsConfig, key):
                raise InputError(
                    f"labels.{key} chooses among recorded episodes, and labels.path has none. Leave it out."
                )
        if runs := [path for path in paths if (path / "config.yaml").is_file()]:
            raise no_recording(runs[0])
        return read_pictures(labels.paths, config)
    if [] in found:
        raise InputError(
            f"labels.path names the recording {roots[0]}, and {labels.paths[found.index([])]}, which is none. "
            "Give only recordings, or only folders of pictures."
        )
    require_distinct(roots)
    return _read_recordings([{root: _recording(root) for root in each} for each in found], labels, config)


def _recording(root: Path) -> RecordingInfo:
    info = RecordingInfo.read(DatasetFiles(root))
    if info is None or not (info.final_rows or all(each.final for each in info.episodes)):
        raise InputError(
            f"labels.path={root} does not hold the last observation of each episode, which shows how it ended. "
            "Record it anew with vla-rl, give pictures, or leave labels.path out to play a simulator."
        )
    return info


def _read_recordings(
    paths: Sequence[Mapping[Path, RecordingInfo]], labels: LabelsConfig, config: ClassifierConfig
) -> Labels:
    """`paths` has the datasets of each entry of `labels.path`."""
    roots = {str(root): info for path in paths for root, info in path.items()}
    if labels.reaction_s != LabelsConfig.reaction_s and all(info.spec.group != "robot" for info in roots.values()):
        raise InputError("labels.reaction_s would have no effect, since a simulator gave the labels. Leave it out.")
    wanted: set[tuple[str, str]] = set()  # a dataset, and a split of it
    for path in paths:
        splits = {each.episode.split for info in path.values() for each in info.episodes}
        chosen = labels.split or ("train" if "train" in splits else "all")
        wanted |= {(str(root), split) for root in path for split in splits if chosen in (split, "all")}

    data = read_demonstrations(DataConfig(path=list(roots), failures=True, split="all", max_damaged=0))
    stored = list({each.name: each for each in data.episodes}.values())  # one dataset may lie inside another
    in_split = [each for each in stored if each.episode and (each.dataset, each.episode.split) in wanted]
    actors = chosen_actors("labels.acted_by", labels.acted_by)
    used = [each for each in in_split if (each.success or labels.failures) and (not actors or each.parts_by(actors))]
    spec, notes = data.spec, list(data.spec.caveats)
    inputs = choose_inputs(config, spec.cameras, dict(spec.state), [task.instruction for task in spec.tasks])
    unsure = math.floor(round(labels.reaction_s * spec.action.rate_hz, 6))  # a person presses the key late
    late = [unsure if each.success and roots[each.dataset].spec.group == "robot" else 0 for each in used]
    episodes = [labelled(each, inputs, frames, actors) for each, frames in zip(used, late, strict=True)]

    if left_out := len(stored) - len(in_split):
        notes.append(f"{left_out} episodes are of other splits, and are left out. labels.split=all uses them.")
    if left_out := len(in_split) - len(used):
        notes.append(f"labels.failures or labels.acted_by leaves out {left_out} episodes.")
    if held_out := sum(each.episode is not None and each.episode.split != "train" for each in used):
        notes.append(f"{held_out} of the episodes were played as val or test episodes.")
    if dropped := sum(min(frames, len(each)) for each, frames in zip(used, late, strict=True)):
        notes.append(
            f"{dropped} frames lie within labels.reaction_s={labels.reaction_s:g} before a success, and are left out."
        )
    return Labels(inputs, [each for each in episodes if each is not None], tuple(notes))
