"""Several learners, and Ray. Nothing here imports Ray unless `runtime=ray` is chosen."""

from vla_rl.distributed.config import LocalRuntime, RayRuntime

# Stored configs name these classes through this package, so the names stay wherever the code moves.
__all__ = ["LocalRuntime", "RayRuntime"]
