"""LoRA adapters: those that vla-rl adds, trains and merges, and those that a checkpoint saved by peft holds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from vla_rl.contracts import InputError, require
from vla_rl.storage import check_shapes, damaged, read_json, read_tensors, write_tensors

ADAPTERS = "vla_rl_adapters.safetensors"
"""A saved policy keeps its adapters in this file, since merging them into bfloat16 would lose a small update."""

_BASE, _ADAPTER = ".base_layer.", ".lora_"
_DEFAULT_RANK = 32

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.", ".lora_B."
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias", "alora_invocation_tokens")


def attach_lora(model: nn.Module, targets: str, folder: Path, train: bool, rank: int | None) -> None:
    """Load the adapters in `folder` into `model`, or add new ones if there are none and `train` is set.

    The adapters are trainable only if `train` is set. `targets` is as in `add_lora`.
    """
    stored = stored_rank(folder)
    if stored is None and not train:
        return
    require(stored is None or rank in (None, stored), "policy.lora_rank", rank, f"{stored}, as in {folder / ADAPTERS}")
    add_lora(model, targets, stored or rank or _DEFAULT_RANK)
    if stored is not None:
        load_adapters(model, folder)
    for name, weight in model.named_parameters():
        if _ADAPTER in name:
            weight.requires_grad_(train)


def add_lora(model: nn.Module, targets: str, rank: int) -> None:
    """Add float32 adapters, with no effect yet, to the linear layers whose whole name matches the regex `targets`.

    Call it after the weights are loaded. Weights that were trainable stay so.
    """
    from peft import LoraConfig, inject_adapter_in_model

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), model)
    generator = torch.Generator().manual_seed(0)  # a resumed run must start from the same weights
    for name, weight in model.named_parameters():
        if _ADAPTER in name:
            start = torch.zeros(weight.shape)
            if _DOWN in name:
                start.normal_(std=weight.shape[1] ** -0.5, generator=generator)
            weight.data = start.to(weight.device)
            trained.append(weight)
    for weight in trained:
        weight.requires_grad_(True)
    model.eval()


def has_adapters(model: nn.Module) -> bool:
    return bool(_adapters(model))


def disable_adapters(model: nn.Module) -> AbstractContextManager[None] | None:
    """A context in which the adapters have no effect, or None if the model has no adapters."""
    if not has_adapters(model):
        return None
    return _zeroed([tensor for name, tensor in _adapters(model).items() if _UP in name])


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without adapters, under the names that it had before `add_lora`."""
    return {name.replace(_BASE, "."): tensor for name, tensor in model.state_dict().items() if _ADAPTER not in name}


@torch.no_grad()
def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield `base_weights` one by one on the CPU. A matrix that has an adapter is merged with it, in float32."""
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if hasattr(layer, "get_delta_weight")}
    for name, tensor in base_weights(model).items():
        yield name, (tensor.float() + layers[name].get_delta_weight("default") if name in layers else tensor).cpu()


def save_adapters(model: nn.Module, folder: Path) -> None:
    """Write `ADAPTERS`, if the model has any."""
    if adapters := _adapters(model):
        write_tensors(folder / ADAPTERS, adapters)


def load_adapters(model: nn.Module, folder: Path) -> None:
    """Load the file in `folder` into the adapters that `add_lora` made."""
    stored = read_tensors(folder / ADAPTERS)
    shapes = ({name: tuple(tensor.shape) for name, tensor in part.items()} for part in (stored, _adapters(model)))
    check_shapes(folder / ADAPTERS, *shapes)
    model.load_state_dict(stored, strict=False)


def stored_rank(folder: Path) -> int | None:
    """The rank of the adapters in `folder`, or None if it has none."""
    if not (folder / ADAPTERS).exists():
        return None
    ranks = {len(tensor) for name, tensor in read_tensors(folder / ADAPTERS).items() if _DOWN in name}
    if len(ranks) != 1:
        raise damaged(folder / ADAPTERS, "it holds no adapters of one rank")
    return ranks.pop()


@dataclass(frozen=True)
class PeftAdapter:
    """A LoRA adapter saved by peft. It is merged into its base model's weights as those are read."""

    path: Path
    factors: Mapping[str, tuple[Tensor, Tensor]]  # the matrices B and A, by the name of the weight that they change
    replacements: Mapping[str, Tensor]  # weights that were trained in full, by name
    scale: float

    @classmethod
    def read(cls, folder: Path, rename: Callable[[str], str | None]) -> "PeftAdapter":
        """`rename` maps a stored key to the model's name for that weight, or to None if the model has no use for it."""
        config, path = read_json(folder / ADAPTER_CONFIG, "peft_type"), folder / ADAPTER_WEIGHTS
        if config["peft_type"] != "LORA" or any(config.get(key) for key in _VARIANTS):
            raise InputError(
                f"{folder} holds a PEFT adapter that is not plain LoRA. Load its base model as `base`, run "
                "`peft.PeftModel.from_pretrained(base, FOLDER).merge_and_unload().save_pretrained(OUT)`, and copy "
                "the weights in OUT into the checkpoint."
            )
        rank, alpha = config.get("r"), config.get("lora_alpha")
        if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
            raise damaged(folder / ADAPTER_CONFIG, "r and lora_alpha must be positive numbers")
        stored = {key.removeprefix(_PREFIX).replace(".base_layer.", "."): t for key, t in read_tensors(path).items()}
        factors, replacements = {}, {}
        for key, tensor in stored.items():
            if _UP in key or (name := rename(key.replace(_DOWN, "."))) is None:
                continue
            if _DOWN not in key:
                replacements[name] = tensor
            elif (up := stored.get(key.replace(_DOWN, _UP))) is not None:
                factors[name] = (up, tensor)
            else:
                raise damaged(path, f"{key} has no lora_B")
        return cls(path, factors, replacements, alpha / (rank**0.5 if config.get("use_rslora") else rank))

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a base model, of these `shapes`, that lacks a weight which the adapter changes."""
        changed = {name: (len(up), *down.shape[1:]) for name, (up, down) in self.factors.items()}
        changed |= {name: tuple(tensor.shape) for name, tensor in self.replacements.items()}
        for name, shape in changed.items():
            if shapes.get(name) != shape:
                raise InputError(
                    f"{self.path} changes {name} of shape {list(shape)}, which its base model does not have. "
                    f"Correct base_model_name_or_path in {ADAPTER_CONFIG}."
                )

    def apply(self, name: str, weight: Tensor) -> Tensor:
        """Return the base model's `weight` with this adapter's change to `name`, if any, merged into it."""
        weight = self.replacements.get(name, weight)
        if name not in self.factors:
            return weight
        up, down = (factor.float().flatten(1) for factor in self.factors[name])
        return torch.addmm(weight.float().flatten(1), up, down, alpha=self.scale).view(weight.shape)


def peft_base_model(folder: Path) -> tuple[str, str]:
    """The folder or Hub name of the base model of the adapter in `folder`, and advice in case it is not found."""
    path = folder / ADAPTER_CONFIG
    config = read_json(path, "base_model_name_or_path")
    name, revision = config["base_model_name_or_path"], config.get("revision")
    advice = f"Set base_model_name_or_path in {path} to the model that the adapter was trained on."
    if not isinstance(name, str) or not name:
        raise InputError(f"The adapter in {folder} names no base model. {advice}")
    return f"{name}@{revision}" if revision and not Path(name).is_dir() else name, advice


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
