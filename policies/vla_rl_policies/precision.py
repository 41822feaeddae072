"""The precision of frozen weights, and linear layers that make them fast on a CPU."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

Precision = Literal["auto", "float32", "bfloat16"]
PRECISIONS = get_args(Precision)

_BLOCK = 2**22  # the number of weights upcast at once; a larger buffer is slow, as it is paged in anew each time
_WIDE = 2**19  # a matrix of at least this many weights repays oneDNN's set-up time
_LARGE = 500_000_000  # a backbone of more weights (2 GB in float32) defaults to bfloat16 on a CPU too


def choose_dtype(precision: str, backbone: nn.Module, device: torch.device) -> torch.dtype:
    """The dtype of the frozen `backbone`. For "auto" it is bfloat16 on CUDA or for a large model, else float32."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    large = sum(weight.numel() for weight in backbone.parameters()) > _LARGE
    return torch.bfloat16 if large or device.type == "cuda" else torch.float32


def config_in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """Copy a transformers config with every dtype in it, at any depth, set to float32."""
    nested = {key: config_in_float32(value) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")


def freeze(backbone: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Freeze a backbone that is still on the meta device, and give its matrices `dtype`.

    Norms and the vision tower's input layers stay float32, as in LeRobot: they are small and sensitive.
    """
    for name, module in list(backbone.named_modules()):
        if isinstance(module, nn.Linear) and dtype != torch.float32 and device.type != "cuda":
            shape = (module.in_features, module.out_features)
            backbone.set_submodule(name, UpcastLinear(*shape, module.bias is not None, "meta", dtype))
        elif isinstance(module, nn.Linear) or name.endswith("embed_tokens"):
            module.to(dtype)
    backbone.requires_grad_(False)


def use_onednn_linear(expert: nn.Module, device: torch.device) -> None:
    """On a CPU, replace the large linear layers of `expert`, still on the meta device, with `FewRowsLinear`."""
    if device.type != "cpu" or not _has_onednn_linear():
        return
    for name, module in list(expert.named_modules()):
        if isinstance(module, nn.Linear) and module.weight.numel() >= _WIDE:
            shape = (module.in_features, module.out_features)
            expert.set_submodule(name, FewRowsLinear(*shape, module.bias is not None, "meta"))


def _has_onednn_linear() -> bool:
    """The operator is private to PyTorch, and only this module uses it. Without it, layers stay `nn.Linear`."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class FewRowsLinear(nn.Linear):
    """Uses oneDNN for inference: on an EPYC, a chunk's few rows take a third less time than in MKL."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not input.is_cpu:
            return super().forward(input)
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


class UpcastLinear(nn.Linear):
    """Stores its weights in 16 bits and computes in 32, since most CPUs multiply bfloat16 several times slower."""

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.numel() <= _BLOCK or (input.requires_grad and torch.is_grad_enabled()):
            return functional.linear(
                input.float(), self.weight.float(), None if self.bias is None else self.bias.float()
            )
        rows, step = input.float().flatten(0, -2), max(_BLOCK // self.in_features, 1)
        output = rows.new_empty(len(rows), self.out_features)
        for block, columns in zip(self.weight.split(step), output.split(step, dim=1), strict=True):
            torch.mm(rows, block.float().T, out=columns)
        return (output if self.bias is None else output.add_(self.bias)).view(*input.shape[:-1], -1)
