"""Overwriting some worlds' rows in many arrays, with one copy to the device and one launch."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import warp as wp

from vla_rl_sims.tabletop_warp.device import record

wp.set_module_options({"enable_backward": False})


class RowWriter:
    """`arrays` have a row of 32-bit numbers for each world. They are written in place: graphs hold their addresses.

    `then` launches whatever must follow. Call everything with the device current.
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
        """`values` gives each world's rows, in the arrays' order. They are copied before the next are asked for."""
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
