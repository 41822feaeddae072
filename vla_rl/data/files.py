"""A dataset's files, in a folder or on the Hub. Only those that are asked for are downloaded."""

from fnmatch import fnmatch
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.hub import HUB_NAME, Repository, open_repository


class Files:
    def __init__(self, root: Path, name: str | None = None) -> None:
        self.root, self.name = root, name or str(root)

    def matching(self, pattern: str) -> list[str]:
        """Relative paths, sorted."""
        return sorted(path.relative_to(self.root).as_posix() for path in self.root.glob(pattern))

    def fetch(self, relative: str) -> Path:
        """Where the file is, if it exists."""
        return self.root / relative


class _HubFiles(Files):
    def __init__(self, repository: Repository, name: str) -> None:
        super().__init__(repository.folder, name)
        self._repository = repository

    def matching(self, pattern: str) -> list[str]:
        return sorted(file for file in self._repository.sizes if fnmatch(file, pattern))

    def fetch(self, relative: str) -> Path:
        return self._repository.fetch_file(relative)


def hub_files(name: str, marker: str, advice: str) -> Files:
    """The Hub dataset `name`, which must have the file `marker`. Offline, what was downloaded of it before."""
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"'{name}' does not exist. {advice}")
    repository = open_repository(name, advice, kind="dataset")
    if marker not in repository.sizes:
        raise InputError(
            f"The Hub dataset {name} has no {marker}, so it is not LeRobot's. If it holds HDF5 files, fetch them "
            f"with `hf download {repository.name} --repo-type dataset --local-dir FOLDER` and give data.path=FOLDER."
        )
    repository.fetch_file(marker)
    return _HubFiles(repository, name)
