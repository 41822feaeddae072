"""A dataset's files, in a folder or on the Hub. Only those that are asked for are downloaded."""

import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.hub import HUB_NAME, Repository, open_repository
from vla_rl.storage import user_path

_VERSION_TAGS = ("v3.0", "v2.1", "v2.0")  # each release of LeRobot reads the tag of its own format
_LFS_POINTER = b"version https://git-lfs"


class DatasetFiles:
    """The files of a dataset in the folder `root`. `notes` say which copy of a named dataset this is."""

    def __init__(self, root: Path, name: str | None = None, notes: tuple[str, ...] = ()) -> None:
        self.root, self.name, self.notes = root, name or str(root), notes

    def matching(self, pattern: str) -> list[str]:
        """Return sorted relative paths, without hidden files such as those that macOS adds to an archive."""
        found = (path for path in self.root.glob(pattern) if path.name[0] != ".")
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    def fetch(self, relative: str) -> Path:
        """Return the file's local path, downloading it first if necessary. The file may not exist."""
        return require_contents(self.root / relative)


class _HubFiles(DatasetFiles):
    def __init__(self, repository: Repository, name: str) -> None:
        super().__init__(repository.folder, name, (f"The dataset is {repository.pinned}.",))
        self._repository = repository

    def matching(self, pattern: str) -> list[str]:
        return sorted(file for file in self._repository.sizes if fnmatch(file, pattern) and "/." not in file)

    def fetch(self, relative: str) -> Path:
        return self._repository.fetch_file(relative)


def require_contents(path: Path) -> Path:
    """Return `path`, unless it is the pointer that Git LFS leaves in place of a large file."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, and not the file itself. "
                "Install Git LFS, and run `git lfs install && git lfs pull` in the dataset's folder."
            )
    return path


def named_files(name: str, marker: str, advice: str) -> DatasetFiles:
    """Find the dataset `OWNER/NAME` as LeRobot does. It must have the file `marker`.

    That is a recording under HF_LEROBOT_HOME, or else the Hub's dataset at its version tag.
    """
    if not (match := HUB_NAME.fullmatch(name)):
        raise InputError(f"'{name}' does not exist. {advice}")
    home = _lerobot_home()
    local = DatasetFiles(home / name, notes=(f"The dataset {name} is the one in {home / name}.",))
    is_local = not match["revision"] and (local.root / marker).is_file()
    # Older releases downloaded there too. LeRobot distrusts such a copy, which may be partial or out of date.
    if is_local and not (local.root / ".cache/huggingface/download").exists():
        return local
    try:
        repository = open_repository(name, advice, "dataset", _VERSION_TAGS, home / "hub")
    except InputError:
        if is_local:
            return local
        raise
    if marker not in repository.sizes:
        raise InputError(
            f"The Hub dataset {name} has no {marker}, so it is not LeRobot's. If it holds HDF5 files, fetch them "
            f"with `hf download {repository.name} --repo-type dataset --local-dir FOLDER` and give data.path=FOLDER."
        )
    repository.fetch_file(marker)
    return _HubFiles(repository, name)


def _lerobot_home() -> Path:
    from huggingface_hub import constants

    return user_path(os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME, "lerobot"))
