"""A Numba cache that also notices changes to the files beside a function's own."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from numba import njit

F = TypeVar("F", bound=Callable[..., Any])


def cached_jit(**options: Any) -> Callable[[F], F]:
    """Return `njit(cache=True)` for code that uses functions and constants of other modules in its folder.

    Numba copies those into the machine code but watches one file, so after an upgrade it would run a mixture of
    old and new. It names cache files after the function, so the name gets a digest of the whole folder.
    """

    def compile_lazily(function: F) -> F:
        function.__qualname__ += f"_{_digest(Path(inspect.getfile(function)).parent)}"
        return njit(cache=True, **options)(function)

    return compile_lazily


@cache
def _digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.blake2b(sources, digest_size=6).hexdigest()
