"""Stored files: JSON and safetensors with a format version, written aside and renamed."""

import codecs
import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vla_rl.contracts import InputError, RunError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


def user_path(text: object) -> Path:
    """A path as typed, with `~` expanded where it names a home. Refuses one that the system cannot look up."""
    path = Path(os.path.expanduser(str(text)))  # noqa: PTH111 - pathlib raises on "~name"
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"Cannot use the path {path}: {error.strerror}. Choose another.") from error
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Says so if the disk is full."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        for code in (errno.ENOSPC, errno.EDQUOT):
            if getattr(error, "errno", None) == code or f"(os error {code})" in str(error):
                raise RunError(
                    f"Cannot write {path}: {os.strerror(code)}. What was saved earlier is whole. Free some space; "
                    "run.resume=true then continues a training run or an evaluation."
                ) from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder; it becomes `path` only once it is whole and on disk."""
    aside, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(aside)
            yield aside
            for file in aside.rglob("*") if aside.is_dir() else [aside]:
                _flush(file)
            if path.is_dir():  # a rename cannot replace a folder that holds files
                remove(old)
                path.rename(old)
            aside.replace(path)
        with suppress(OSError):  # not every file system can flush a folder
            _flush(path.parent)
        remove(old)
    finally:
        if old.is_dir() and not path.exists():  # stopped between the two renames
            old.rename(path)
        remove(aside)


def mend(folder: Path) -> None:
    """Do what `replacing` would have done there, had it not been killed."""
    for old in folder.glob(".*.old"):
        if not (path := folder / old.name[1:].removesuffix(".old")).exists():
            old.rename(path)
        remove(old)
    for aside in folder.glob(".*.partial"):
        remove(aside)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as Windows PowerShell writes
        return path.read_text(encoding="utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, *required: str) -> dict[str, Any]:
    """A JSON object, ours or another library's, that has the `required` keys."""
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise damaged(path, error) from error
    if not isinstance(values, dict):
        raise damaged(path, "it holds no JSON object")
    _require_version(path, values.pop("format_version", FORMAT_VERSION))
    if missing := [key for key in required if key not in values]:
        raise damaged(path, f"it lacks {', '.join(missing)}")
    return values


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save_file

    with replacing(path) as aside:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(on_host, aside, metadata={"format": "pt", "format_version": str(FORMAT_VERSION)})
        aside.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    try:
        with safe_open(path, "pt") as file:
            _require_version(path, (file.metadata() or {}).get("format_version", FORMAT_VERSION))
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from error


def check_tensors(path: Path, found: Mapping[str, "Tensor"], expected: Mapping[str, "Tensor"]) -> None:
    """`check_shapes`, for tensors that are in memory."""
    check_shapes(path, *({name: tuple(each.shape) for name, each in part.items()} for part in (found, expected)))


def check_shapes(path: Path, found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a weights file with a missing, unused or differently shaped tensor."""
    problems = {
        "missing": [name for name in expected if name not in found],
        "unused": [name for name in found if name not in expected],
        "of another shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    }
    listed = [f"{len(names)} {kind} ({'; '.join(names[:3])})" for kind, names in problems.items() if names]
    if listed:
        raise InputError(
            f"The tensors in {path} do not match the model: {', '.join(listed)}. "
            "Use the weights and the configuration of one checkpoint."
        )


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is missing, truncated or damaged ({cause}). Copy or download it again.")


def _require_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, and this vla-rl reads {FORMAT_VERSION}. Upgrade vla-rl."
        )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
