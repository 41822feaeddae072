"""How this package's functions are compiled."""

from typing import Any

from numba.extending import register_jitable

from vla_rl_sims.numba_cache import cached_jit

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "arcp", "nsz"}}  # NaN stays NaN

inlined: Any = register_jitable(forceinline=True, _nrt=False, **_OPTIONS)  # counts no references to arrays
kernel: Any = cached_jit(**_OPTIONS)
