"""Calling a denoising head at fixed shapes: as a CUDA graph, and compiled if that is asked for.

One call of a large head launches hundreds of small kernels, and Python takes longer over each than the GPU does. A
graph launches them all at once. It is recorded for one call, so every sampler's steps can replay it. A compiled
head always runs at the largest size, so that it is not compiled again as episodes end.
"""

import copy
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vla_rl.policy import Batch, Policy

Head = Callable[[Tensor, Tensor], Tensor]
"""A policy's `forward` on one context: from `x` `[B, H, W]` and the time or level `[B]`."""

# As a share of the largest output. On a GPU, a padded batch may use another kernel, which rounds TF32 differently.
_TOLERANCE = {"cuda": 2e-2, "cpu": 1e-3}

_log = logging.getLogger("vla_rl")


@dataclass(frozen=True)
class _Inputs(Batch):
    context: Batch
    x: Tensor
    time: Tensor


class FastHead:
    """Calls a policy's head through a CUDA graph, `torch.compile` or both, as `path` (`sampler.fast_path`) says.

    Each batch size is compared with the plain call at its first use. If one differs or fails, all later calls are
    plain.
    """

    _inputs: _Inputs | None
    _addresses: list[int]  # of the weights that the graphs read
    _runs: dict[int, Callable[[], Tensor]]  # by padded size

    def __init__(self, policy: Policy, path: str) -> None:
        self._policy, self._path = policy, path
        self._captures = policy.capturable and policy.device.type == "cuda"
        self.enabled = path == "compile" or (path == "auto" and self._captures)
        self._tables = [table for each in policy.modules() for table in (each._parameters, each._buffers) if table]
        self._lock = threading.Lock()
        self._forward: Callable[..., Tensor] = policy
        if path == "compile":
            self._forward = torch.compile(policy.forward, fullgraph=True, dynamic=False)
        self._clear()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FastHead":
        return FastHead(copy.deepcopy(self._policy, memo), self._path)

    @contextmanager
    def on(self, context: Batch) -> Iterator[Head]:
        """Yield the head on `context`, for all the steps of one denoising loop. Call it without gradients.

        It also takes G consecutive samples for each row of the context, on the plain path.
        """
        if not self.enabled:
            yield partial(self._plain, context)
            return
        with self._lock:
            self._loaded = False
            yield partial(self._call, context)

    @contextmanager
    def plain(self) -> Iterator[None]:
        """Disable the fast path within the block, for a caller that must see each operation."""
        enabled, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = enabled

    @torch.no_grad()
    def _call(self, context: Batch, x: Tensor, time: Tensor) -> Tensor:
        if not self.enabled or len(x) > len(context):
            return self._plain(context, x, time)
        inputs = self._load(_Inputs(context, x, time))
        size = len(inputs) if self._path == "compile" else min(padded_size(len(x)), len(inputs))
        if size in self._runs:
            return self._runs[size]()[: len(x)].clone()

        expected = self._policy(context, x, time)
        if not expected.isfinite().all():  # there is nothing to compare with
            return expected
        try:
            run = self._prepare(inputs[:size])
            self._load(_Inputs(context, x, time))
            output = run()[: len(x)].clone()
        except Exception as error:  # the compiler's errors have no common class
            self._fall_back(f"could not be prepared ({' '.join(str(error).split())[:200]})")
            return expected
        difference = float((output - expected).abs().max())
        if not difference <= _TOLERANCE[x.device.type] * float(expected.abs().max()):
            self._fall_back(f"gave outputs up to {difference:.2g} away from the plain path's")
            return expected
        self._runs[size] = run
        return output

    def _plain(self, context: Batch, x: Tensor, time: Tensor) -> Tensor:
        if (group := len(x) // len(context)) > 1 and not self._policy.shares_contexts:
            context = context.map(lambda tensor: tensor.repeat_interleave(group, dim=0))
        return self._policy(context, x, time)

    def _load(self, given: _Inputs) -> _Inputs:
        """Copy the inputs to where the graphs read them. Padding rows keep old values, which affect no other row."""
        if not self._loaded and not self._can_hold(given):
            self._clear()
            self._inputs = given.map(partial(_with_rows, padded_size(len(given))))
            self._addresses = self._weight_addresses()
        assert self._inputs is not None
        rows = self._inputs[: len(given)]
        if not self._loaded:
            rows.context[:] = given.context
            self._loaded = True
        rows.x.copy_(given.x)
        rows.time.copy_(given.time)
        return self._inputs

    def _can_hold(self, given: _Inputs) -> bool:
        """Return whether the graphs are still valid. A prompt may have grown, or the weights may have moved."""
        if self._inputs is None or len(given) > len(self._inputs):
            return False
        pairs = zip(given.tensors(), self._inputs.tensors(), strict=True)
        alike = all(new.shape[1:] == old.shape[1:] and new.dtype == old.dtype for new, old in pairs)
        return alike and self._addresses == self._weight_addresses()

    def _weight_addresses(self) -> list[int]:
        """Read them from the modules' own tables, since walking the modules again would take milliseconds."""
        tensors = (tensor for table in self._tables for tensor in table.values())
        return [tensor.data_ptr() for tensor in tensors if tensor is not None]

    def _prepare(self, inputs: _Inputs) -> Callable[[], Tensor]:
        run = partial(self._forward, inputs.context, inputs.x, inputs.time)
        if not self._captures:
            return run
        inputs.x.zero_()  # so that the check notices a graph which ignores its inputs
        if not self._runs:  # one pool for all sizes, since each output is copied before the next replay
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(inputs.x.device)
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(inputs.x.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            run()  # cuBLAS and the compiler set themselves up at the first call, which a graph cannot record
            synchronises = _synchronises(run)
            main.wait_stream(self._stream)
            if synchronises:  # a capture that fails leaves PyTorch's generator and allocator unusable
                raise RuntimeError("it waits for the GPU")
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def _fall_back(self, reason: str) -> None:
        note = f"The fast path of the policy's head {reason}, so the slower plain path is used."
        _log.warning(note)
        self._policy.caveats += (note,)
        self.enabled = False
        self._clear()

    def _clear(self) -> None:
        self._inputs, self._addresses, self._runs = None, [], {}
        self._loaded = False  # whether `_inputs` hold the present loop's context


def padded_size(rows: int) -> int:
    """Round up to 1, 2, 4, 8, 16, 24, 32, 48, 64, ...: few sizes, of which the larger waste less than a third."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if power > 16 and rows <= power * 3 // 4 else power


def _synchronises(run: Callable[[], Tensor]) -> bool:
    """Return whether `run` makes the host wait for the GPU. The debug mode covers all threads, so it only warns."""
    thread, mode = threading.current_thread(), torch.cuda.get_sync_debug_mode()
    caught = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: caught.append((threading.current_thread(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any(where is thread and "called a synchronizing" in message for where, message in caught)


def _with_rows(rows: int, like: Tensor) -> Tensor:
    """Return `rows` copies of the first row of `like`, with its axes in the same order in memory."""
    order = sorted(range(like.ndim), key=lambda axis: -like.stride()[axis])
    room = torch.empty_permuted((rows, *like.shape[1:]), order, dtype=like.dtype, device=like.device)
    return room.copy_(like[:1])
