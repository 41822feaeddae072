"""OFT's L1 head, and the files in which it and the proprioception projector lie beside the model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from vla_rl.contracts import InputError
from vla_rl.storage import check_shapes, damaged, read_tensors, replacing, write_tensors


class L1Head(nn.Module):
    """One action from the joined outputs of its coordinates' tokens. The names are those of OFT's file."""

    def __init__(self, width: int, action_size: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(action_size * width)
        self.fc1 = nn.Linear(action_size * width, width)
        self.mlp_resnet_blocks = nn.ModuleList(_Residual(width) for _ in range(2))
        self.layer_norm2 = nn.LayerNorm(width)
        self.fc2 = nn.Linear(width, action_size)

    def forward(self, outputs: Tensor) -> Tensor:
        hidden = self.fc1(self.layer_norm1(outputs)).relu()
        for block in self.mlp_resnet_blocks:
            hidden = block(hidden)
        return self.fc2(self.layer_norm2(hidden))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.ffn(hidden)


def l1_head(width: int, action_size: int) -> nn.Module:
    head = nn.Sequential()
    head.add_module("model", L1Head(width, action_size))
    return head


def load_part(part: nn.Module, path: Path, device: torch.device, or_start: bool = False) -> None:
    """Fill `part`, which is on the meta device, in float32. `or_start` starts it anew if the file has other sizes."""
    stored = read_tensors(path) if path.suffix == ".safetensors" else _read_torch(path)
    tensors = {name.removeprefix("module."): tensor for name, tensor in stored.items()}  # DDP's wrapper
    if any(name.startswith("noise_predictor.") for name in tensors):
        raise InputError(f"{path} is a diffusion head, which cannot be loaded. Use a checkpoint with the L1 head.")
    found, expected = ({name: tuple(t.shape) for name, t in each.items()} for each in (tensors, part.state_dict()))
    if or_start and found.keys() == expected.keys() and found != expected:
        start_part(part, device)
        return
    check_shapes(path, found, expected)
    part.load_state_dict({name: t.to(device, torch.float32, copy=True) for name, t in tensors.items()}, assign=True)


def start_part(part: nn.Module, device: torch.device) -> None:
    """Give `part`, which is on the meta device, the same random weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for module in part.to_empty(device="cpu").modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                module.reset_parameters()
    part.to(device)


def write_part(part: nn.Module, folder: Path, name: str, for_oft: bool) -> None:
    """OFT's loader reads only torch's format, from the one file with `name` and "checkpoint" in its name."""
    if not for_oft:
        write_tensors(folder / f"{name}.safetensors", part.state_dict())
        return
    with replacing(folder / f"{name}--0_checkpoint.pt") as aside, aside.open("wb") as file:
        torch.save({key: tensor.cpu() for key, tensor in part.state_dict().items()}, file)


def _read_torch(path: Path) -> Mapping[str, Tensor]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # whatever a broken archive or the restricted unpickler raises
        raise damaged(path, "it cannot be read as tensors alone") from error
    if not isinstance(stored, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()):
        raise damaged(path, "it does not hold tensors by name")
    return stored
