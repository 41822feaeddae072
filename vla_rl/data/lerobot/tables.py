"""The Parquet files under `data/`: an episode's numbers at once, and its embedded images one by one."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.data.demonstration import corrupt
from vla_rl.data.files import Files
from vla_rl.data.lerobot.contents import Listed

_ROWS_AT_ONCE = 16
_READ_BYTES = 2**20


@dataclass(frozen=True)
class Footer:
    """A file's index. It grows with the number of episodes, so it is parsed once and not for each."""

    metadata: pq.FileMetaData
    edges: np.ndarray  # the first row of each row group, then the number of rows


@dataclass(frozen=True)
class Rows:
    """Where an episode lies in a file."""

    path: Path
    footer: Footer
    start: int
    stop: int


class Tables:
    """Reads the `numbers` columns, and requires the `images` ones."""

    def __init__(self, files: Files, numbers: Sequence[str], images: Sequence[str]) -> None:
        self._files, self._numbers, self._images = files, [*numbers, "episode_index", "frame_index"], images
        self._table = lru_cache(maxsize=2)(self._read)
        self._homes: dict[int, str] = {}
        self._footers: dict[str, Footer] = {}

    def episode(self, listed: Listed, name: str) -> tuple[Rows, dict[str, np.ndarray]]:
        """Each column as `[T, n]`. Rows are found by their own `episode_index`: converters have miscounted offsets."""
        file = listed.table
        try:
            if listed.index not in self._table(file)[1]:
                file = self._home(listed.index) or file
            table, owners = self._table(file)
            found = np.flatnonzero(owners == listed.index)
            if len(found) != listed.length or not len(found):
                raise corrupt(name, f"{file} has {len(found)} of its rows, and meta/ says {listed.length}")
            part = table.slice(found[0], len(found))
            if empty := [key for key in self._images if part[key].null_count]:
                raise corrupt(name, f"a frame of {empty[0]} is missing")
            columns = {key: matrix(part[key], key) for key in self._numbers}
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            raise corrupt(name, f"{file} cannot be read ({error})") from error
        if found[-1] - found[0] >= len(found) or (np.diff(columns["frame_index"][:, 0]) != 1).any():
            raise corrupt(name, f"its rows in {file} are not consecutive frames")
        return Rows(self._files.fetch(file), self._footers[file], int(found[0]), int(found[-1]) + 1), columns

    def _read(self, file: str) -> tuple[pa.Table, np.ndarray]:
        with pq.ParquetFile(self._files.fetch(file)) as opened:
            if missing := [key for key in (*self._numbers, *self._images) if key not in opened.schema_arrow.names]:
                raise ValueError(f"it lacks {', '.join(missing)}")
            # An image's path is small, and enough to show that its cell is empty.
            table = opened.read([*self._numbers, *(f"{key}.path" for key in self._images)])
            sizes = (opened.metadata.row_group(n).num_rows for n in range(opened.num_row_groups))
            self._footers.setdefault(file, Footer(opened.metadata, np.cumsum([0, *sizes])))
        return table, matrix(table["episode_index"], "episode_index")[:, 0]

    def _home(self, index: int) -> str | None:
        """LeRobot reads all the files as one table, so it never notices when `meta/` names the wrong one."""
        searched = set(self._homes.values())
        for file in self._files.matching("data/*/*.parquet"):
            if index not in self._homes and file not in searched:
                self._homes |= dict.fromkeys(np.unique(self._table(file)[1]).tolist(), file)
        return self._homes.get(index)


def read_images(rows: Rows, key: str, root: Path, name: str, steps: range) -> Iterator[np.ndarray]:
    rows = replace(rows, start=rows.start + steps.start, stop=rows.start + steps.stop)
    try:
        metadata, edges = rows.footer.metadata, rows.footer.edges
        with pq.ParquetFile(rows.path, metadata=metadata, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            groups = np.flatnonzero((edges[:-1] < rows.stop) & (edges[1:] > rows.start)).tolist()
            position = int(edges[groups[0]])
            for batch in file.iter_batches(_ROWS_AT_ONCE, groups, [key], use_threads=False):
                for cell in batch[key][max(rows.start - position, 0) : max(rows.stop - position, 0)].to_pylist():
                    if not cell or not (cell["bytes"] or cell["path"]):
                        raise corrupt(name, f"a frame of {key} is missing")
                    with Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else root / cell["path"]) as image:
                        yield np.array(image.convert("RGB"))
                if (position := position + len(batch)) >= rows.stop:
                    break
    except (OSError, SyntaxError, pa.ArrowException) as error:  # Pillow calls a broken PNG a SyntaxError
        raise corrupt(name, f"a frame of {key} in {rows.path.name} cannot be decoded ({error})") from error


def matrix(column: pa.ChunkedArray, key: str) -> np.ndarray:
    """A null among numbers becomes NaN."""
    values = column.combine_chunks()
    if values.null_count:
        raise ValueError(f"{key} has empty rows")
    if not pa.types.is_nested(values.type):
        return values.to_numpy(zero_copy_only=False)[:, None].copy()
    if len(values.value_lengths().unique()) > 1:
        raise ValueError(f"the rows of {key} differ in length")
    return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1).copy()
