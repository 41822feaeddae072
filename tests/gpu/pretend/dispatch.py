"""The dispatch mode that takes each CUDA operator, refuses what CUDA refuses, and runs the rest on the host."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from . import streams, transfers
from .counts import count, count_kernel
from .graphs import Operand, map_nested
from .kernels import Kernel
from .memory import CPU, Layout, allocate, block_of, is_pinned, pin

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.resize_}
_UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.is_same_size, aten.set_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_HOST_TENSORS = {aten._pack_padded_sequence, aten._pack_padded_sequence_backward}
_TAKE_NO_HOST_SCALARS = {aten._fused_adamw_, aten._fused_adam_, aten.cat, aten.stack}
# The host needs a value or a size that only the device knows.
_WAITS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount}
_WAITS |= {aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_check_errors}


class PretendCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each not in (Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented  # a subclass unwraps itself first
        if _is_view(op) and not _is_composite(op):
            return op(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        target, from_device = kwargs.get("device"), any(each.is_cuda for each in tensors)
        to_device = from_device if target is None else target.type == "cuda"
        if _is_composite(op) and (from_device or to_device or op.overloadpacket is aten.pin_memory):
            with self:  # under inference_mode nothing has taken it apart yet
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if not (from_device or to_device):
            return _on_host(op, args, kwargs)
        with streams.lock:
            return _on_device(op, args, kwargs, tensors, to_device)


def _on_host(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket is aten.is_pinned:
        return is_pinned(args[0])
    if op.overloadpacket is aten._pin_memory:
        return pin(torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype).copy_(args[0]))
    if kwargs.get("pin_memory"):
        return pin(op(*args, **kwargs | {"pin_memory": False}))
    return op(*args, **kwargs)


def _on_device(op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], to_device: bool) -> Any:
    name = op.overloadpacket
    if name is aten.is_pinned:
        return False
    if name is aten._pin_memory or (to_device and kwargs.get("pin_memory")):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if name is aten._to_copy and args[0].is_cuda != to_device and not _involves_meta(args[0], kwargs):
        non_blocking = kwargs.get("non_blocking", False)
        options = {key: value for key, value in kwargs.items() if key not in ("non_blocking", "pin_memory")}
        target = _launch(aten.empty_like.default, args, options, to_device)
        return _transfer(pin(target) if non_blocking and not to_device else target, args[0], non_blocking)
    if name is aten.copy_ and any(each.is_cpu for each in tensors):
        return _transfer(*args, **kwargs)
    if name is aten._foreach_copy_ and any(each.is_cpu for each in tensors):
        for target, source in zip(args[0], args[1], strict=True):
            _on_device(aten.copy_.default, (target, source, *args[2:]), kwargs, [target, source], True)
        return None

    if name in _INDEXING and args[0].is_cuda:
        args = (args[0], [_index_on_device(index, op, args) for index in args[1]], *args[2:])
    if "generator" in kwargs or any(each.is_cpu for each in tensors):
        _require_one_device(op, args, kwargs)
    if name in _WAITS or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        count("downloads")
        streams.current_stream().synchronize()
    if to_device and name not in _ALLOCATIONS and name is not aten._local_scalar_dense:
        count_kernel(name.__name__)
    return _launch(op, args, kwargs, to_device)


def _transfer(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    upload = target.is_cuda
    host = source if upload else target
    if not host.numel():
        return target
    dense = host.is_contiguous() or host.permute(host.dim_order()).is_contiguous()
    if not dense and is_pinned(host):  # CUDA goes through a pageable temporary
        if upload:
            return _transfer(target, source.contiguous(), non_blocking)
        return target.copy_(_transfer(torch.empty_like(target), source))
    transfers.begin(host, upload)
    _launch(aten.copy_.default, (target, source), {}, upload)
    transfers.end(host, upload, non_blocking)
    return target


def _index_on_device(index: Tensor | None, op: OpOverload, args: Any) -> Tensor | None:
    """CUDA uploads an index that is on the host, and waits to learn how many entries of a mask are true."""
    if index is None:
        return None
    if index.is_cpu:
        return _on_device(aten._to_copy.default, (index,), {"device": args[0].device}, [index], True)
    fills = op.overloadpacket is not aten.index and args[2].is_cpu and len(args[1]) == 1  # becomes masked_fill_
    if index.dtype == torch.bool and not fills:
        streams.current_stream().synchronize()
    return index


def _require_one_device(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """A host tensor may join in only as a scalar that is read."""
    name, generator = op.overloadpacket, kwargs.get("generator")
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _TAKE_HOST_TENSORS or kwargs.get("device") is not None:
        return
    on_host = [each for each in _tensors((*args, *kwargs.values())) if each.is_cpu]
    if not on_host:
        return
    if (
        any(each.ndim for each in on_host)
        or any(each.is_cpu for each in _written(op, args, kwargs))
        or name in _TAKE_NO_HOST_SCALARS
        or (name in _INDEXING and args[0].is_cpu)
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {op}")


def _launch(op: OpOverload, args: Any, kwargs: dict[str, Any], to_device: bool) -> Any:
    """Run `op` on host aliases of its CUDA tensors, and give its results as CUDA tensors."""
    stream, kernel = streams.current_stream(), Kernel.launched(op)
    capture, written = stream.capture, set(map(id, _written(op, args, kwargs)))
    touches_memory = op.overloadpacket not in _ALLOCATIONS
    originals: dict[int, Tensor] = {}  # by the id of what the kernel is given
    operands: dict[int, Operand] = {}
    stream.advance()

    def lower(value: Any) -> Any:
        if isinstance(value, torch.device):
            return CPU if value.type == "cuda" else value
        if not isinstance(value, Tensor):
            return value
        alias = value
        if value.is_cuda:
            block, layout = block_of(value), Layout.of(value)
            writes = id(value) in written
            alias = layout.on_host(block.host) if writes else block.alias(layout)  # a kernel may resize what it writes
            if capture:
                operands[id(alias)] = capture.operand(block, layout, writes)
            elif touches_memory:
                block.use(stream, layout, writes)
        originals[id(alias)] = value
        return alias

    def lift(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = Layout.of(value)
        if (original := originals.get(id(value))) is not None:
            if original.is_cuda and original.shape != value.shape:  # resized, as an `out=` may be
                original.set_(allocate(value.untyped_storage()), layout.offset, layout.size, layout.stride)
            return original
        if not to_device:
            return value
        storage = allocate(value.untyped_storage())
        storage.block.aliases[layout] = value
        if capture:
            operands[id(value)] = capture.result(storage.block, layout)
        elif touches_memory:
            storage.block.use(stream, layout, True)
        return layout.on_device(storage)

    host_args = map_nested(lower, args)
    host_kwargs = {key: map_nested(lower, value) for key, value in kwargs.items()}
    result = kernel.run(host_args, host_kwargs, counted=not capture)
    if op.overloadpacket is aten._pack_padded_sequence:
        return lift(result[0]), result[1]  # its batch sizes stay on the host
    lifted = map_nested(lift, result)
    if capture:
        capture.record(kernel, host_args, host_kwargs, result, operands)
    return lifted


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _written(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    places = _written_arguments(op)
    return _tensors([args[place] if place < len(args) else kwargs.get(name) for place, name in places])


@cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


@cache
def _is_view(op: OpOverload) -> bool:
    in_place = torch.Tag.inplace_view in op.tags and op.overloadpacket is not aten.resize_
    return op.is_view or in_place or op.overloadpacket in _UNMARKED_VIEWS


@cache
def _is_composite(op: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CUDA")


def _involves_meta(source: Tensor, kwargs: dict[str, Any]) -> bool:
    return source.is_meta or kwargs["device"].type == "meta"
