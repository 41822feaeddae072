"""A strict reader of `model.safetensors` that holds one tensor at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vla_rl.contracts import InputError
from vla_rl.policy.room import require_room
from vla_rl.storage import check_shapes, damaged

_PLAIN = ("F64", "F32", "F16", "BF16", "I64")  # batch norm counts in I64
_COMPILED = "._orig_mod."  # in the keys after training with torch.compile
_STATISTICS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")


def model_name(key: str) -> str | None:
    """Of a key that LeRobot stored. Before 0.4 it kept the statistics among the weights; the processors have them."""
    return None if key.startswith(_STATISTICS) else key.replace(_COMPILED, ".")


class WeightsFile:
    """Opening reads the header only, and refuses a file that is shorter than the header says.

    `rename` gives the model's name for a stored key, or None for a tensor that is known to be unused.
    `tied` maps a name that the model lacks to the one that it equals: a file may keep either or both.
    """

    def __init__(
        self, path: Path, rename: Callable[[str], str | None] = str, tied: Mapping[str, str] | None = None
    ) -> None:
        self.path = path
        self._keys: dict[str, str] = {}
        try:
            with safe_open(path, "pt") as file:
                stored = file.keys()
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in stored}
                quantised = [key for key in stored if file.get_slice(key).get_dtype() not in _PLAIN]
        except (OSError, SafetensorError) as error:
            raise damaged(path, error) from error
        if quantised:
            raise InputError(f"{path} holds {quantised[0]} in a quantised type. Use the unquantised weights.")
        for key in stored:
            if (name := rename(key)) in self._keys:
                raise damaged(path, f"{self._keys[name]} and {key} are the same weight")
            if name is not None:
                self._keys[name] = key
        for twin, name in (tied or {}).items():
            if twin in self._keys:
                self._keys.setdefault(name, self._keys.pop(twin))
        self.shapes = {name: shapes[key] for name, key in self._keys.items()}

    def load_into(self, model: nn.Module, device: torch.device) -> None:
        """Fill a model on the meta device, if `device` has room. Each weight keeps the dtype that it has there."""
        require_room(model, device)
        slots = model.state_dict()
        check_shapes(self.path, self.shapes, {name: tuple(slot.shape) for name, slot in slots.items()})
        tensors = {name: self._read(name, slot.dtype, device) for name, slot in slots.items()}
        model.load_state_dict(tensors, assign=True)

    def _read(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        # Mapped pages count as resident until the file is closed, so it is opened for each tensor.
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self._keys[name]).to(device, dtype, copy=True)
