"""Chooses Warp's device, records graphs on it, and moves data to and from it."""

import sys
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import warp as wp

from vla_rl.contracts import Array, InputError
from vla_rl_sims.devices import choose_device


def find_device(name: str) -> wp.Device:
    """Return the device for the setting `sim.device`. Refuses a GPU that cannot record graphs."""
    if wp.config.log_level == wp.LOG_INFO:  # its default, at which it prints a line for each of many kernels
        wp.config.log_level = wp.LOG_WARNING
    device = wp.get_device(choose_device(name, wp.get_cuda_device_count(), "Warp", cuda="13"))
    if device.is_cuda and not device.is_mempool_enabled:
        raise InputError(
            f"{device.name} has no CUDA memory pools, without which MuJoCo Warp cannot be recorded as a graph. "
            "Use another GPU, or sim=tabletop."
        )
    return device


def record(work: Callable[[], None]) -> wp.Graph:
    """Record `work` on the current device as a graph, which replays without Python. It first runs once, to compile."""
    work()
    with wp.ScopedCapture() as capture:
        work()
    return capture.graph


def new_frames(shape: tuple[int, ...], device: wp.Device, draw: Callable[[wp.array], None]) -> Array:
    """Return a new uint8 array that `draw` has filled: a tensor on `device` beside the trainer, NumPy in a worker."""
    torch = sys.modules.get("torch")
    if torch is None or (device.is_cuda and not torch.cuda.is_available()):
        frames = wp.empty(shape, dtype=wp.uint8, device=device)
        draw(frames)
        return frames.numpy()
    tensor = torch.empty(shape, dtype=torch.uint8, device=wp.device_to_torch(device))
    wp.synchronize_device(device)  # torch recycles memory in the order of its own stream, which is not Warp's
    draw(wp.from_torch(tensor, dtype=wp.uint8))
    wp.synchronize_device(device)
    return tensor


wp.set_module_options({"enable_backward": False})


class RowWriter:
    """Overwrites some worlds' rows in many arrays, with one copy to the device and one launch.

    `arrays` have a row of 32-bit numbers for each world, and are written in place, since graphs hold their addresses.
    `then` launches whatever must follow. Call it with its device current.
    """

    def __init__(self, arrays: Sequence[wp.array], then: Callable[[], None]) -> None:
        size = len(arrays[0])
        rows = [array.numpy()[0] for array in arrays]
        self._record = np.dtype([("world", np.int32), *((f"f{n}", row.dtype, row.shape) for n, row in enumerate(rows))])
        self._width = self._record.itemsize // 4
        self._staged = wp.zeros(1 + size * self._width, dtype=wp.int32)  # their count, and then the records

        def launch() -> None:
            offset = 1
            for array, row in zip(arrays, rows, strict=True):
                assert len(array) == size and row.itemsize == 4
                if row.size:
                    assert array.is_contiguous
                    words = wp.array(ptr=array.ptr, dtype=wp.int32, shape=(size, row.size))
                    wp.launch(_scatter, size, [self._staged, self._width, offset], [words])
                offset += row.size
            then()

        self._graph = record(launch)

    def write(self, worlds: Sequence[int], values: Iterable[Sequence[np.ndarray]]) -> None:
        """Write each world's rows, which `values` yields in the arrays' order. Each is copied as it comes."""
        words = np.empty(1 + len(worlds) * self._width, np.int32)
        words[0], records = len(worlds), words[1:].view(self._record)
        for place, (world, rows) in enumerate(zip(worlds, values, strict=True)):
            records[place] = (world, *rows)
        wp.copy(self._staged, wp.array(words, device="cpu", copy=False), count=len(words))
        wp.capture_launch(self._graph)


@wp.kernel
def _scatter(staged: wp.array[int], width: int, offset: int, target: wp.array2d[int]) -> None:
    place = wp.tid()
    if place < staged[0]:
        first = 1 + place * width
        for column in range(target.shape[1]):
            target[staged[first], column] = staged[first + offset + column]
