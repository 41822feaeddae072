"""A LoRA adapter as peft saves it, merged into its base model's weights as those are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.contracts import InputError
from vla_rl.storage import damaged, read_json, read_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.", ".lora_B."
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias", "alora_invocation_tokens")


def base_model(folder: Path) -> tuple[str, str]:
    """The folder or Hub name that the adapter in `folder` was trained on, and the advice if that is not found."""
    path = folder / ADAPTER_CONFIG
    config = read_json(path, "base_model_name_or_path")
    name, revision = config["base_model_name_or_path"], config.get("revision")
    advice = f"Set base_model_name_or_path in {path} to the model that the adapter was trained on."
    if not isinstance(name, str) or not name:
        raise InputError(f"The adapter in {folder} names no base model. {advice}")
    return f"{name}@{revision}" if revision and not Path(name).is_dir() else name, advice


@dataclass(frozen=True)
class PeftAdapter:
    """Both mappings go by the model's name for a weight."""

    path: Path
    factors: Mapping[str, tuple[Tensor, Tensor]]  # B and A
    replacements: Mapping[str, Tensor]  # trained in full beside the adapter
    scale: float

    @classmethod
    def read(cls, folder: Path, rename: Callable[[str], str | None]) -> "PeftAdapter":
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
        weight = self.replacements.get(name, weight)
        if name not in self.factors:
            return weight
        up, down = (factor.float().flatten(1) for factor in self.factors[name])
        return torch.addmm(weight.float().flatten(1), up, down, alpha=self.scale).view(weight.shape)
