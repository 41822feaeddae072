"""Stored files: JSON and safetensors with a format version and a checksum, written aside and renamed."""

import codecs
import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vla_rl.contracts import InputError, RunError

__all__ = [
    "check_shapes",
    "check_tensors",
    "damaged",
    "read_json",
    "read_tensors",
    "replacing",
    "user_path",
    "write_json",
    "write_tensors",
    "write_text",
]

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1

_CHECKSUM = "vla_rl_crc32"  # in a safetensors file's metadata
_FULL = errno.ENOSPC, errno.EDQUOT
_UNWRITABLE = errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT, errno.ESTALE, errno.EIO


class DamagedFile(InputError):
    """A stored file cannot be read. Its argument says what was found, and its message adds the usual advice."""

    def __str__(self) -> str:
        return f"{self.args[0]} Copy or download it again."


def user_path(text: object) -> Path:
    """Return a path that a user typed, with `~` expanded. Refuses one that the system cannot look up."""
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
    """Turn a full disk, or a missing or read-only folder, into a `RunError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        for code in (*_FULL, *_UNWRITABLE):
            if getattr(error, "errno", None) == code or f"(os error {code})" in str(error):
                file = getattr(error, "filename", None)
                other = f" ({file})" if file and path.name not in str(file) else ""
                advice = "Free some space" if code in _FULL else "Check that its folder exists and can be written"
                raise RunError(
                    f"Cannot write {path}: {os.strerror(code)}{other}. What was saved earlier is whole. {advice}; "
                    "run.resume=true then continues a training run or an evaluation."
                ) from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which replaces `path` only once it is complete and on disk."""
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
        with suppress(OSError, RunError):  # `mend` does it later
            if old.is_dir() and not path.exists():  # stopped between the two renames
                old.rename(path)
            remove(aside)


def mend(folder: Path) -> None:
    """Clean up in `folder` after a `replacing` that was killed: restore the old version, and delete partial ones."""
    for old in folder.glob(".*.old"):
        if not (path := folder / old.name[1:].removesuffix(".old")).exists():
            old.rename(path)
        remove(old)
    for aside in folder.glob(".*.partial"):
        remove(aside)


def remove(path: Path) -> None:
    with writing(path):
        if path.is_dir():
            shutil.rmtree(path)
        elif os.path.lexists(path):
            path.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Delete a folder so that a kill leaves all of it under its name, or nothing."""
    aside = folder.with_name(f".{folder.name}.partial")
    with writing(folder):
        remove(aside)
        folder.rename(aside)
        remove(aside)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, or of a UTF-16 one with a BOM, as Windows PowerShell writes them."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, *required: str) -> dict[str, Any]:
    """Return the JSON object in `path`, without its `format_version`. Refuses one that lacks a `required` key."""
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
    """Write a safetensors file atomically, with a format version and a checksum."""
    from safetensors.torch import save_file

    with replacing(path) as aside:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {"format": "pt", "format_version": str(FORMAT_VERSION), _CHECKSUM: _checksum(on_host)}
        save_file(on_host, aside, metadata=metadata)
        aside.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner


def read_tensors(path: Path, verify: bool = True) -> dict[str, "Tensor"]:
    """Return the file's tensors, memory-mapped. `verify` checks the checksum, which reads all of them."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _require_version(path, metadata.get("format_version", FORMAT_VERSION))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from error
    if verify and _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors):
        raise damaged(path, "its checksum differs from the one that it was saved with")
    return tensors


def is_whole(folder: Path, *required: str) -> bool:
    """Return whether a saved model has weights and the `required` files, and its tensors and JSON can be read."""
    files = [file for file in folder.rglob("[!.]*") if file.is_file()]
    try:
        for file in files:
            if file.suffix == ".safetensors":
                read_tensors(file)
            elif file.suffix == ".json":
                json.loads(read_text(file))
    except (InputError, json.JSONDecodeError):
        return False
    return any(file.suffix != ".json" for file in files) and all((folder / name).is_file() for name in required)


def check_tensors(path: Path, found: Mapping[str, "Tensor"], expected: Mapping[str, "Tensor"]) -> None:
    """Like `check_shapes`, for tensors that are in memory."""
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
    """Return the error for a stored file that cannot be read because of `cause`."""
    return DamagedFile(f"{path} is missing, truncated or damaged ({cause}).")


def without_advice(error: InputError) -> str:
    """Return the error's message without the advice to copy the file again, for a caller that can do without it."""
    return error.args[0] if isinstance(error, DamagedFile) else str(error)


def _checksum(tensors: Mapping[str, "Tensor"]) -> str:
    """Return the CRC-32 of contiguous host tensors, with their names, dtypes and shapes."""
    import torch

    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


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
