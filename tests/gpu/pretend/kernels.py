"""Running a CUDA operator on host tensors, with CUDA's arithmetic and random numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .counts import count

aten = torch.ops.aten
generator = torch.Generator()  # the device's, apart from the host's

FUSED_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
FUSED_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
# The places of a product's two factors among its arguments.
_FACTORS = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.convolution, FUSED_ATTENTION), (0, 1)),
    **dict.fromkeys((aten.addmm, aten.addmm_, aten._addmm_activation, aten.baddbmm, aten.baddbmm_), (1, 2)),
    **dict.fromkeys((aten.convolution_backward, FUSED_ATTENTION_BACKWARD), (1, 2)),
}
# Most CPUs multiply bfloat16 slowly. Float32 sums, rounded once, are what tensor cores give.
_WIDENED = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.convolution.default}


@dataclass(frozen=True)
class Kernel:
    """An operator with the precision that was set at its launch, which a graph keeps."""

    op: OpOverload
    tf32: bool

    @classmethod
    def launched(cls, op: OpOverload) -> "Kernel":
        if op.overloadpacket not in _FACTORS:
            return cls(op, False)
        backend = torch.backends.cudnn.conv if op.overloadpacket in _CONVOLUTIONS else torch.backends.cuda.matmul
        return cls(op, backend.fp32_precision == "tf32")

    def run(self, args: Any, kwargs: dict[str, Any], counted: bool = True) -> Any:
        name = self.op.overloadpacket
        if name in _FACTORS:
            return self._multiply(list(args), kwargs, counted)
        if torch.Tag.nondeterministic_seeded in self.op.tags:
            return _with_device_generator(lambda: self.op(*args, **kwargs))
        return _CUDA_ONLY.get(name, self.op)(*args, **kwargs)

    def _multiply(self, args: list[Any], kwargs: dict[str, Any], counted: bool) -> Any:
        name = self.op.overloadpacket
        left, right = (args[place] for place in _FACTORS[name])
        tf32 = self.tf32 and left.dtype == right.dtype == torch.float32
        if tf32 and name not in (FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD):  # which keep float32's accuracy
            for place in _FACTORS[name]:
                args[place] = _round_to_tf32(args[place])
        if "dtype" in self.op._overloadname:  # `out_dtype=`, which only CUDA has
            *factors, dtype = args
            result = name(*(each.to(dtype) for each in factors), **kwargs)
        elif left.dtype == right.dtype == torch.bfloat16 and self.op in _WIDENED:
            result = self.op(*(each.float() if isinstance(each, Tensor) else each for each in args), **kwargs)
            result = result.bfloat16()
        else:
            result = self.op(*args, **kwargs)
        if counted:
            flops, fast = _flops(name, left, right, args, result), tf32 or left.itemsize == 2
            shares = {"tensor_core_products": 1, "tensor_core_flops": flops} if fast else {}
            count("products", flops=flops, **shares)
        return result


def _flops(name: Any, left: Tensor, right: Tensor, args: list[Any], result: Any) -> int:
    """Two for each multiply-add, as in `torch.utils.flop_counter`."""
    if name in (FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD):
        return (2 if name is FUSED_ATTENTION else 5) * 2 * left.numel() * right.shape[-2]
    if name is aten.convolution:
        return 2 * (left if args[6] else result).numel() * math.prod(right.shape[1:])
    if name is aten.convolution_backward:
        return sum(args[10][:2]) * 2 * (left if args[7] else args[0]).numel() * math.prod(right.shape[1:])
    return 2 * left.numel() * right.shape[-1]


def _round_to_tf32(tensor: Tensor) -> Tensor:
    """Keep 10 of the mantissa's 23 bits, by Veltkamp's splitting. NaN stays NaN."""
    scaled = tensor * (2**13 + 1)
    return scaled.sub_(scaled - tensor)


def _with_device_generator(draw: Callable[[], Any]) -> Any:
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return draw()
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor, hidden_bias: Tensor) -> Any:
    input_reset, input_update, input_new = (inputs + input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = (hidden + hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (state - new), state.new_empty(0)


def _widening(op: Any) -> Callable[[Tensor, int, bool], Tensor]:
    return lambda tensor, dim, half_to_float: op(tensor.float() if half_to_float else tensor, dim, False)


def _rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    mean_square = tensor.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return (tensor * scale * (1 if weight is None else weight)).to(tensor.dtype).contiguous(), scale


def _rms_norm_backward(
    grad: Tensor, tensor: Tensor, shape: list[int], scale: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    normed, weighted = tensor * scale, grad.float() * (1 if weight is None else weight)
    along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    for_input = ((weighted - normed * along) * scale).to(tensor.dtype) if wanted[0] else None
    return for_input, (grad * normed).reshape(-1, *shape).sum(0).to(tensor.dtype) if wanted[1] else None


_CUDA_ONLY = {
    aten._thnn_fused_gru_cell: _gru_cell,
    aten._softmax: _widening(aten._softmax),
    aten._log_softmax: _widening(aten._log_softmax),
    aten._fused_rms_norm: _rms_norm,
    aten._fused_rms_norm_backward: _rms_norm_backward,
}
