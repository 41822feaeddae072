"""Finding a checkpoint folder, here or on the Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from vla_rl.contracts import InputError
from vla_rl.hub import HUB_NAME, Repository, open_repository
from vla_rl.storage import damaged, user_path

MANIFEST = "vla_rl.json"
"""In every policy that we save: its `kind` (a `policy=` choice), `conventions` and how it acts."""

_ADVICE = "Give policy.path= a checkpoint folder, such as a run's policy/ folder."


@dataclass(frozen=True)
class Source:
    """A folder or a Hub repository that loading reads."""

    key: str  # the `policy.*` setting that can name it
    what: str  # for people, such as "the checkpoint"
    path: str
    files: tuple[str, ...] | None = None  # patterns; None: all
    advice: str = ""

    def repository(self) -> Repository | None:
        return find_repository(self.path, self.advice)


def whole_checkpoint(path: str | None) -> tuple[Source, ...]:
    """The sources of a policy that reads all of `policy.path`, and nothing else."""
    return () if path is None else (Source("path", "the checkpoint", path),)


def find_repository(path: str, advice: str = "") -> Repository | None:
    """The Hub repository `path`, or None if `path` is a folder here."""
    folder, advice = user_path(path), advice or _ADVICE
    if folder.is_dir():
        return None
    if folder.exists():
        raise InputError(f"'{path}' is a file, not a folder. {advice}")
    if not HUB_NAME.fullmatch(str(path)):
        raise InputError(f"The folder '{path}' does not exist. {advice}")
    return open_repository(str(path), advice)


def find_folder(path: str, files: Sequence[str] | None = None, advice: str = "") -> Path:
    """The folder `path`, or the Hub repository of that name (only `files`, if given), downloaded."""
    repository = find_repository(path, advice)
    return _local_folder(path) if repository is None else repository.fetch(files, advice)


def list_files(path: str) -> list[str]:
    """The files of a folder or a Hub repository, as relative paths, without downloading any."""
    if (repository := find_repository(path)) is not None:
        return list(repository.sizes)
    folder = _local_folder(path)
    return [file.relative_to(folder).as_posix() for depth in range(1, 5) for file in folder.glob("/".join("*" * depth))]


def tensor_types(path: str, file: str) -> dict[str, str]:
    """The dtype, such as "BF16", of each tensor in the safetensors `file` of `path`, without downloading it."""
    repository = find_repository(path)
    stored = (_local_folder(path) if repository is None else repository.folder) / file
    if repository is not None and not stored.is_file():
        return repository.tensor_types(file)
    try:
        with safe_open(stored, "pt") as tensors:
            names = tensors.keys()
            return {name: tensors.get_slice(name).get_dtype() for name in names}
    except (OSError, SafetensorError) as error:
        raise damaged(stored, error) from error


def _local_folder(path: str) -> Path:
    """LeRobot's trainer puts the policy one level down in each of its checkpoints, beside the optimiser's state."""
    folder = user_path(path)
    inner = folder / "pretrained_model"
    return (
        inner if inner.is_dir() and not any((folder / name).exists() for name in (MANIFEST, "config.json")) else folder
    )
