"""Episodes on disk: reading demonstrations in any supported format, and writing LeRobot datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vla_rl.data.config import DataConfig
    from vla_rl.data.demonstration import Demonstration
    from vla_rl.data.reading import Demonstrations, read_demonstrations

__all__ = ["DataConfig", "Demonstration", "Demonstrations", "read_demonstrations"]

_MODULES = {"DataConfig": "config", "Demonstration": "demonstration"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading the settings does not load h5py and PyArrow."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'reading')}"), name)
