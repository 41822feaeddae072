"""A dataset's files, in a folder or on the Hub. Only those that are asked for are downloaded."""

from fnmatch import fnmatch
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.policy.folder import HUB_DEADLINE_S, HUB_NAME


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
    def __init__(self, name: str, listed: list[str], first: str) -> None:
        self.name, self._listed = name, set(listed)
        # The Hub's cache keeps a commit's files in a folder of its name. All later ones come from that commit.
        self.root = self._download(first, revision=None).parents[first.count("/")]

    def matching(self, pattern: str) -> list[str]:
        return sorted(file for file in self._listed if fnmatch(file, pattern))

    def fetch(self, relative: str) -> Path:
        if relative in self._listed and not (self.root / relative).exists():
            self._download(relative, revision=self.root.name)
        return self.root / relative

    def _download(self, relative: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, relative, repo_type="dataset", revision=revision))
        except Exception as error:  # the Hub client raises errors of several libraries
            raise InputError(
                f"The Hugging Face Hub did not provide {relative} of {self.name} ({_summary(error)}). "
                "Check the connection and the free disk space, and run the command again."
            ) from error


def hub_files(name: str, marker: str, advice: str) -> Files:
    """The Hub dataset `name`, which must have the file `marker`. Offline, what was downloaded of it before."""
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"'{name}' does not exist. {advice}")

    from huggingface_hub import HfApi, try_to_load_from_cache

    try:
        listed = [file.rfilename for file in HfApi().dataset_info(name, timeout=HUB_DEADLINE_S).siblings or ()]
    except Exception as error:
        if isinstance(cached := try_to_load_from_cache(name, marker, repo_type="dataset"), str):
            return Files(Path(cached).parents[marker.count("/")], name)
        raise InputError(
            f"'{name}' does not exist here, and the Hugging Face Hub did not provide it ({_summary(error)}). {advice}"
        ) from error
    if marker not in listed:
        raise InputError(
            f"The Hub dataset {name} has no {marker}, so it is not LeRobot's. If it holds HDF5 files, fetch them "
            f"with `hf download {name} --repo-type dataset --local-dir FOLDER` and give data.path=FOLDER."
        )
    return _HubFiles(name, listed, marker)


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0][:160] or type(error).__name__
