"""CUDA graphs, after ATen/cuda/CUDAGraph.cpp: a capture records kernels and addresses, and a replay runs them there."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import kernels, streams
from .counts import count
from .memory import Block, Layout, is_pinned

Pool = tuple[int, int]


@dataclass(frozen=True)
class Operand:
    """A device tensor as a graph knows it: an address, which does not keep the memory alive."""

    block: int
    layout: Layout


@dataclass
class Node:
    kernel: kernels.Kernel
    args: Any
    kwargs: dict[str, Any]
    results: list[Any]
    last_to_use: list[int] = field(default_factory=list)  # blocks


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([map_nested(function, each) for each in value])
    return function(value)


class Recording(streams.Capture):
    """CUDA runs nothing during a capture. Here kernels run, to give their results' shapes, and `undo` hides that."""

    def __init__(self, stream: streams.Stream, error_mode: str) -> None:
        super().__init__(stream, error_mode)
        self.nodes: list[Node] = []
        self.blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self.own: set[int] = set()  # blocks allocated during the capture
        self.inputs: set[tuple[Operand, bool]] = set()  # the others, and whether they are written
        self._last_node: dict[int, int] = {}
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._random_state = kernels.generator.get_state()

    def operand(self, block: Block, layout: Layout, writes: bool) -> Operand:
        operand = Operand(block.number, layout)
        self.blocks[block.number], self._last_node[block.number] = block, len(self.nodes)
        if block.number not in self.own:
            self.inputs.add((operand, writes))
            if writes:
                alias = layout.on_host(block.host)
                self._overwritten.append((alias, alias.clone()))
        return operand

    def result(self, block: Block, layout: Layout) -> Operand:
        self.own.add(block.number)
        return self.operand(block, layout, True)

    def record(
        self, kernel: kernels.Kernel, args: Any, kwargs: dict[str, Any], result: Any, operands: dict[int, Operand]
    ) -> None:
        """`operands` are by the id of the host alias. A host scalar is fixed now; pinned memory is read at a replay."""

        def fix(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return operands.get(id(value)) or (value if is_pinned(value) else value.clone())

        results = [operands.get(id(each)) for each in _listed(result)]
        fixed = {key: map_nested(fix, value) for key, value in kwargs.items()}
        self.nodes.append(Node(kernel, map_nested(fix, args), fixed, results))

    def undo(self) -> None:
        while self._overwritten:
            alias, values = self._overwritten.pop()
            alias.copy_(values)
        kernels.generator.set_state(self._random_state)
        self.spoil_results()
        for block, node in self._last_node.items():
            if node < len(self.nodes):
                self.nodes[node].last_to_use.append(block)

    def spoil_results(self) -> None:
        for number, block in list(self.blocks.items()):
            if number in self.own:
                block.host.fill_(255)  # NaN in every floating type

    def run(self, stream: streams.Stream) -> None:
        held = dict(self.blocks)
        for operand, writes in self.inputs:
            if operand.block not in held:
                shape = tuple(operand.layout.size)
                raise streams.RaceError(f"The graph uses a tensor of shape {shape} that was freed after the capture.")
            held[operand.block].use(stream, operand.layout, writes)
        memory: dict[int, UntypedStorage] = {number: block.host for number, block in held.items()}

        def find(value: Any) -> Any:
            return value.layout.on_host(memory[value.block]) if isinstance(value, Operand) else value

        for node in self.nodes:
            kwargs = {key: map_nested(find, value) for key, value in node.kwargs.items()}
            result = node.kernel.run(map_nested(find, node.args), kwargs)
            for operand, value in zip(node.results, _listed(result), strict=True):
                if operand and operand.block in held:
                    find(operand).copy_(value)
                    held[operand.block].use(stream, operand.layout, True)
                elif operand:
                    memory[operand.block] = value.untyped_storage()
            for block in node.last_to_use:
                del memory[block]


_pool_numbers = itertools.count(1)
_pools: defaultdict[Pool, list[weakref.ref[Recording]]] = defaultdict(list)  # in the order of capture


def graph_pool_handle() -> Pool:
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return streams.current_stream().capture is not None


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._recording: Recording | None = None

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
        if self._recording:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if streams.current_stream() is streams.DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if streams.Capture.active:
            raise RuntimeError("Only one capture may be underway at a time in a process.")
        self._pool = pool or graph_pool_handle()
        if _pools[self._pool] and not any(each() for each in _pools[self._pool]):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: every graph of this memory pool was deleted")
        streams.Capture.active = Recording(streams.current_stream(), capture_error_mode)

    def capture_end(self) -> None:
        recording, stream = streams.Capture.active, streams.current_stream()
        if not isinstance(recording, Recording) or stream is not recording.streams[0]:
            raise RuntimeError("Capture must end on the same stream it began on.")
        streams.Capture.active = None
        with streams.lock, torch._C._DisableTorchDispatch(), torch.inference_mode():
            recording.undo()
        if recording.failed:
            recording.fail("operation failed due to a previous error during capture")
        if not all(stream.follows(other, other.tick) for other in recording.streams):
            recording.fail("capturing stream has unjoined work")
        self._recording = recording
        _pools[self._pool].append(weakref.ref(recording))

    def replay(self) -> None:
        if not self._recording:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if is_current_stream_capturing():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        count("graph_launches")
        stream = streams.current_stream()
        with streams.lock, torch._C._DisableTorchDispatch(), torch.inference_mode(), torch._C._DisableAutocast():
            stream.advance()
            self._recording.run(stream)
            # The results of a later graph of the pool may lie where this one keeps its temporaries.
            sharing = [recording for each in _pools[self._pool] if (recording := each())]
            for later in sharing[sharing.index(self._recording) + 1 :]:
                later.spoil_results()

    def pool(self) -> Pool:
        return self._pool

    def reset(self) -> None:
        self._recording = None


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
