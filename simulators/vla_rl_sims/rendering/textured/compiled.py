"""How this package's functions are compiled."""

import hashlib
from pathlib import Path
from typing import Any

from numba import njit
from numba.extending import register_jitable

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "arcp", "nsz"}}  # NaN stays NaN
_SOURCE = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

inlined: Any = register_jitable(forceinline=True, _nrt=False, **_OPTIONS)  # counts no references to arrays


def kernel(function: Any) -> Any:
    """Compiled at its first call, and cached on disk under a name that changes with any file of the package.

    Numba itself watches only the function's own file, and would keep stale copies of what it inlines from the others.
    """
    function.__qualname__ += f"_{_SOURCE.hexdigest()[:8]}"
    return njit(cache=True, **_OPTIONS)(function)
