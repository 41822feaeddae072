"""A strict reader of `model.safetensors` that holds one tensor in memory at a time."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vla_rl.contracts import InputError
from vla_rl.policy import require_room
from vla_rl.storage import check_shapes, damaged, read_tensors
from vla_rl_policies.config import pad_or_crop
from vla_rl_policies.lerobot.checkpoint import BUFFERS
from vla_rl_policies.lerobot.config import LeRobotPlan
from vla_rl_policies.lora import PeftAdapter

_PLAIN = ("F64", "F32", "F16", "BF16", "I64")  # batch norm counts in I64
_COMPILED = "._orig_mod."  # in the keys after training with torch.compile
_CAMERA_ENCODER = re.compile(r"(?<=rgb_encoder\.)\d+")  # where a Diffusion Policy has one for each camera


def model_name(key: str) -> str | None:
    """Map a stored key to the model's name for it, or to None for the statistics that LeRobot stored before 0.4."""
    return None if key.startswith(BUFFERS) else key.replace(_COMPILED, ".")


class WeightsFile:
    """A file of weights. Opening it reads only the header, and refuses a file that is shorter than the header says.

    `rename` maps a stored key to the model's name for it, or to None for a tensor that is known to be unused. `tied`
    maps a name that the model lacks to the weight that it is tied to. A file may hold either or both.
    """

    def __init__(
        self, path: Path, rename: Callable[[str], str | None] = str, tied: Mapping[str, str] | None = None
    ) -> None:
        self.path = path
        self._keys: dict[str, str] = {}
        self._adapter: PeftAdapter | None = None
        self._resizable: str | None = None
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

    @classmethod
    def from_plan(
        cls, plan: LeRobotPlan, rename: Callable[[str], str | None] = model_name, tied: Mapping[str, str] | None = None
    ) -> "WeightsFile":
        """Open the plan's weights. Loading them merges any PEFT adapter, and resizes them for a new robot."""
        checkpoint = plan.checkpoint
        weights = cls(checkpoint.find_weights(), rename, tied)
        if checkpoint.is_peft:
            weights._adapter = PeftAdapter.read(checkpoint.folder, rename)
            weights._adapter.check(weights.shapes)
        if plan.new_robot:
            weights._resizable = checkpoint.family.resizable
        return weights

    def load_into(self, model: nn.Module, device: torch.device) -> None:
        """Fill a model on the meta device, if `device` has room. Each weight keeps the dtype that it has there."""
        require_room(model, device)
        targets = model.state_dict()
        wanted = {name: tuple(target.shape) for name, target in targets.items()}
        sources, found = {name: name for name in targets}, self.shapes
        if self._resizable is not None:
            # A further camera starts from the first one's encoder.
            sources = {name: name if name in found else _CAMERA_ENCODER.sub("0", name) for name in targets}
            others = {name: shape for name, shape in found.items() if not _CAMERA_ENCODER.search(name)}
            found = others | {name: found[source] for name, source in sources.items() if source in found}
            found |= {name: wanted[name] for name in found.keys() & wanted.keys() if re.search(self._resizable, name)}
        check_shapes(self.path, found, wanted)
        read_tensors(self.path)  # verifies the checksum, if it has one
        tensors = {name: self._read(sources[name], target, device) for name, target in targets.items()}
        model.load_state_dict(tensors, assign=True)

    def _read(self, name: str, target: Tensor, device: torch.device) -> Tensor:
        # Mapped pages count as resident until the file is closed, so it is opened for each tensor.
        with safe_open(self.path, "pt") as file:
            tensor = file.get_tensor(self._keys[name])
            if self._adapter is not None:
                tensor = self._adapter.apply(name, tensor)
            if tensor.shape != target.shape:
                tensor = pad_or_crop(tensor, target.shape)
            return tensor.to(device, target.dtype, copy=True)
