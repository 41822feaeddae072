"""Keeping a second run out of a folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vla_rl.contracts import InputError

LOCK = ".lock"


@contextmanager
def locked(folder: Path, key: str = "run.dir") -> Iterator[None]:
    """By a file, since NFS cannot lock a folder. The system drops the lock if this process dies."""
    path = folder / LOCK
    while True:
        try:
            file = path.open("a")
        except OSError as error:
            raise InputError(f"Cannot write in {key}={folder}: {error.strerror}.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{key}={folder} holds a run that is still going. Stop it first.") from None
            except OSError:
                pass  # some file systems have no locks
            if _still_there(path, file.fileno()):  # else its last holder has just deleted it
                try:
                    yield
                finally:
                    with suppress(OSError):  # the folder may be gone, or read-only
                        path.unlink()
                return


def _still_there(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
