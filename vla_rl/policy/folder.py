"""Finding a checkpoint folder, here or on the Hub."""

import re
import threading
from collections.abc import Sequence
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.storage import user_path

MANIFEST = "vla_rl.json"
"""In every policy that we save: its `kind` (a `policy=` choice), `conventions` and how it acts."""

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_DEADLINE_S = 8.0


def find_folder(path: str, files: Sequence[str] | None = None, advice: str = "") -> Path:
    """The folder `path`, or the Hub repository of that name (only `files`, if given), downloaded."""
    folder = user_path(path)
    if folder.is_dir():
        return folder
    advice = advice or "Give policy.path= a checkpoint folder, such as a run's policy/ folder."
    if folder.exists():
        raise InputError(f"'{path}' is a file, not a folder. {advice}")
    if not HUB_NAME.fullmatch(path):
        raise InputError(f"The folder '{path}' does not exist. {advice}")

    from huggingface_hub import snapshot_download

    patterns = None if files is None else list(files)
    unreachable = _probe_hub(path)
    try:
        return Path(snapshot_download(path, allow_patterns=patterns, local_files_only=bool(unreachable)))
    except Exception as error:  # the Hub client raises errors of several libraries
        raise InputError(
            f"'{path}' is not a folder here, and the Hugging Face Hub did not provide it "
            f"({unreachable or _first_line(error)}). {advice}"
        ) from error


def list_files(path: str) -> list[str]:
    """The files of a folder or a Hub repository, as relative paths, without downloading any."""
    if not user_path(path).is_dir() and HUB_NAME.fullmatch(path) and not _probe_hub(path):
        from huggingface_hub import HfApi

        return HfApi().list_repo_files(path)
    folder = find_folder(path, files=[MANIFEST])
    return [file.relative_to(folder).as_posix() for depth in range(1, 5) for file in folder.glob("/".join("*" * depth))]


def _probe_hub(name: str) -> str | None:
    """Why the Hub cannot serve `name`, or None. The client's own retries would take minutes offline."""
    from huggingface_hub import HfApi

    outcome: list[str | None] = []

    def ask() -> None:
        try:
            HfApi().model_info(name, timeout=HUB_DEADLINE_S)
            outcome.append(None)
        except Exception as error:
            outcome.append(_first_line(error))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_DEADLINE_S)
    return outcome[0] if outcome else f"no answer in {HUB_DEADLINE_S:g} s"


def _first_line(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)[:160]
