"""Low-rank adapters through peft: adding, storing and merging them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from vla_rl.contracts import require
from vla_rl.storage import check_shapes, damaged, read_tensors, write_tensors

ADAPTERS = "vla_rl_adapters.safetensors"
"""Beside the unchanged base weights in a saved policy: a small update would not survive merging into bfloat16."""

_BASE, _ADAPTER = ".base_layer.", ".lora_"
_RANK = 32


def add_lora(model: nn.Module, targets: str, rank: int) -> None:
    """Give float32 adapters that start at zero to the linear layers whose whole name matches the regex `targets`.

    Call it once the weights are loaded. What was trainable stays so.
    """
    from peft import LoraConfig, inject_adapter_in_model

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), model)
    generator = torch.Generator().manual_seed(0)  # a resumed run must start from the same weights
    for name, weight in model.named_parameters():
        if _ADAPTER in name:
            start = torch.zeros(weight.shape)
            if ".lora_A." in name:
                start.normal_(std=weight.shape[1] ** -0.5, generator=generator)
            weight.data = start.to(weight.device)
            trained.append(weight)
    for weight in trained:
        weight.requires_grad_(True)
    model.eval()


def attach_lora(model: nn.Module, targets: str, folder: Path, train: bool, rank: int | None) -> None:
    """Give `model` the adapters that `folder` holds, else new ones if they are to `train`; else they are frozen."""
    stored = stored_rank(folder)
    if stored is None and not train:
        return
    require(stored is None or rank in (None, stored), "policy.lora_rank", rank, f"{stored}, as in {folder / ADAPTERS}")
    add_lora(model, targets, stored or rank or _RANK)
    if stored is not None:
        load_adapters(model, folder)
    for name, weight in model.named_parameters():
        if _ADAPTER in name:
            weight.requires_grad_(train)


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state without adapters, under the names that it had before `add_lora`."""
    return {name.replace(_BASE, "."): tensor for name, tensor in model.state_dict().items() if _ADAPTER not in name}


@torch.no_grad()
def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """`base_weights` one by one on the host, with each adapter added to its matrix, which becomes float32."""
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if hasattr(layer, "get_delta_weight")}
    for name, tensor in base_weights(model).items():
        yield name, (tensor.float() + layers[name].get_delta_weight("default") if name in layers else tensor).cpu()


def merges(model: nn.Module) -> bool:
    """Whether `merged_weights` differ from `base_weights`."""
    return bool(_adapters(model))


def adapters_off(model: nn.Module) -> AbstractContextManager[None] | None:
    """See `Policy.without_adapters`."""
    return _zeroed([each for name, each in _adapters(model).items() if ".lora_B." in name]) if merges(model) else None


def save_adapters(model: nn.Module, folder: Path) -> None:
    """Write `ADAPTERS`, if the model has any."""
    if adapters := _adapters(model):
        write_tensors(folder / ADAPTERS, adapters)


def stored_rank(folder: Path) -> int | None:
    """The rank of the adapters that `folder` holds, if it does."""
    if not (folder / ADAPTERS).exists():
        return None
    ranks = {len(tensor) for name, tensor in read_tensors(folder / ADAPTERS).items() if ".lora_A." in name}
    if len(ranks) != 1:
        raise damaged(folder / ADAPTERS, "it holds no adapters of one rank")
    return ranks.pop()


def load_adapters(model: nn.Module, folder: Path) -> None:
    """Fill the adapters that `add_lora` made."""
    stored = read_tensors(folder / ADAPTERS)
    shapes = ({name: tuple(tensor.shape) for name, tensor in part.items()} for part in (stored, _adapters(model)))
    check_shapes(folder / ADAPTERS, *shapes)
    model.load_state_dict(stored, strict=False)


@contextmanager
def _zeroed(tensors: list[Tensor]) -> Iterator[None]:
    kept = [tensor.clone() for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.zero_()
        yield
    finally:
        for tensor, values in zip(tensors, kept, strict=True):
            tensor.copy_(values)


def _adapters(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if _ADAPTER in name}
