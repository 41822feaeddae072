"""Reading the Parquet files under `data/`: an episode's numbers at once, and its images one by one."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.data.demonstration import corrupt
from vla_rl.data.files import DatasetFiles
from vla_rl.data.lerobot.metadata import EpisodeEntry

_ROWS_AT_ONCE = 16
_READ_BYTES = 2**20
_OPTIONAL = ("episode_index", "frame_index", "timestamp", "task_index")
_UNREADABLE = (OSError, KeyError, ValueError, pa.ArrowException)


@dataclass(frozen=True)
class Footer:
    """A Parquet file's own index. It grows with the number of episodes, so it is parsed only once."""

    metadata: pq.FileMetaData
    edges: np.ndarray  # the first row of each row group, then the number of rows
    embedded: frozenset[str]  # the cameras whose images are all in the file


@dataclass(frozen=True)
class EpisodeRows:
    """Where an episode lies in a file."""

    path: Path
    footer: Footer
    start: int
    stop: int
    images: Mapping[str, Mapping[str, Path]]  # by camera and by a cell's path, the images that are not embedded


class ParquetTables:
    """Finds and reads episodes' rows. The `numbers` and `images` columns must exist, and `optional` ones need not."""

    def __init__(
        self, files: DatasetFiles, numbers: Sequence[str], images: Sequence[str], optional: Sequence[str]
    ) -> None:
        self._optional = [*optional, *_OPTIONAL]
        self._files, self._numbers, self._images = files, numbers, images
        self._table = lru_cache(maxsize=2)(self._read)
        self._file_by_episode: dict[int, str] = {}
        self._searched: set[str] = set()
        self._footers: dict[str, Footer] = {}

    def episode(self, entry: EpisodeEntry, name: str) -> tuple[EpisodeRows, dict[str, np.ndarray]]:
        """Return where the episode's rows are, and each numeric column as `[T, n]`."""
        file = entry.table or self._file_holding(entry.index)
        try:
            if file is None:
                raise corrupt(name, "no file under data/ has its rows")
            if not len(found := self._find(file, entry)) and (other_file := self._file_holding(entry.index)):
                file, found = other_file, self._find(other_file, entry)
            if not len(found) or entry.length not in (None, len(found)):
                raise corrupt(name, f"{file} has {len(found)} of its rows, and meta/ says {entry.length}")
            part = self._table(file)[0].slice(found[0], len(found))
            footer = self._footers[file]
            images = {
                key: self._image_files(part[key], key in footer.embedded, key, entry, name) for key in self._images
            }
            columns = {key: matrix(part[key], key) for key in part.column_names if key not in self._images}
        except _UNREADABLE as error:
            raise corrupt(name, f"{file} cannot be read ({error})") from error
        steps = np.diff(columns.get("frame_index", found[:, None])[:, 0].astype(np.float64))
        if found[-1] - found[0] >= len(found) or not (steps > 0).all():
            raise corrupt(name, f"its rows in {file} are not consecutive frames")
        return EpisodeRows(self._files.fetch(file), footer, int(found[0]), int(found[-1]) + 1, images), columns

    def _find(self, file: str, entry: EpisodeEntry) -> np.ndarray:
        """Return the episode's row numbers in `file`, going by `episode_index`: converters have miscounted offsets.

        A file that is named after the episode, and has its length, is taken whole: a tool that renumbers files seldom
        rewrites their rows.
        """
        table, episode_of_row = self._table(file)
        fits = entry.length in (None, len(table))
        if fits and (episode_of_row is None or (entry.alone and len(np.unique(episode_of_row)) == 1)):
            return np.arange(len(table))
        return np.flatnonzero(episode_of_row == entry.index) if episode_of_row is not None else np.arange(0)

    def _read(self, file: str) -> tuple[pa.Table, np.ndarray | None]:
        """Return the file's numeric columns, and each row's episode if it has that column."""
        with pq.ParquetFile(self._files.fetch(file)) as opened:
            names = opened.schema_arrow.names
            if missing := [key for key in (*self._numbers, *self._images) if key not in names]:
                raise ValueError(f"it lacks {', '.join(missing)}")
            numbers = dict.fromkeys([*self._numbers, *(key for key in self._optional if key in names)])
            embedded = frozenset(key for key in self._images if _embedded(opened, key))
            # An embedded image's path is small, and enough to show that its cell is empty.
            table = opened.read([*numbers, *(f"{key}.path" if key in embedded else key for key in self._images)])
            sizes = (opened.metadata.row_group(n).num_rows for n in range(opened.num_row_groups))
            self._footers.setdefault(file, Footer(opened.metadata, np.cumsum([0, *sizes]), embedded))
        return table, matrix(table["episode_index"], "episode_index")[:, 0] if "episode_index" in names else None

    def _file_holding(self, index: int) -> str | None:
        """Search all files for an episode. LeRobot reads them as one table, so `meta/` may name the wrong one."""
        for file in self._files.matching("data/*/*.parquet"):
            if index not in self._file_by_episode and file not in self._searched:
                self._searched.add(file)
                with suppress(*_UNREADABLE):  # reported when one of its episodes is read
                    if (episode_of_row := self._table(file)[1]) is not None:
                        self._file_by_episode |= dict.fromkeys(np.unique(episode_of_row).tolist(), file)
        return self._file_by_episode.get(index)

    def _image_files(self, cells: Any, embedded: bool, key: str, entry: EpisodeEntry, name: str) -> dict[str, Path]:
        if cells.null_count:
            raise corrupt(name, f"a frame of {key} is missing")
        if embedded:
            return {}
        found = {}
        for data, stated in map(_cell, cells.to_pylist()):
            if not data:
                candidates = map(self._files.fetch, _candidate_paths(stated, key, entry.index)) if stated else ()
                if (path := next((each for each in candidates if each.is_file()), None)) is None:
                    raise corrupt(name, f"a frame of {key} is missing ({stated or 'it has no path'})")
                found[stated] = path
        return found


def _embedded(file: pq.ParquetFile, key: str) -> bool:
    """Return whether every cell of this column is known to hold an image's bytes beside its path."""
    kind = file.schema_arrow.field(key).type
    if not pa.types.is_struct(kind) or {field.name for field in kind} != {"bytes", "path"}:
        return False
    place = [file.schema.column(n).path for n in range(len(file.schema))].index(f"{key}.bytes")
    counts = (file.metadata.row_group(n).column(place).statistics for n in range(file.num_row_groups))
    return not pa.types.is_null(kind["bytes"].type) and not any(each and each.null_count for each in counts)


def _cell(cell: Any) -> tuple[bytes | None, str]:
    """Return an image cell's bytes and path, either of which may be empty."""
    if isinstance(cell, dict):
        return cell.get("bytes"), cell.get("path") or ""
    return (cell, "") if isinstance(cell, bytes) else (None, cell if isinstance(cell, str) else "")


def _candidate_paths(stated: str, key: str, episode: int) -> list[str]:
    """List where an image may be. Its path may be the recording machine's, or a bare name in LeRobot's usual folder."""
    path = PurePosixPath(stated.replace("\\", "/"))
    tails = ["/".join(path.parts[n:]) for n, part in enumerate(path.parts) if part == "images"]
    usual = [f"images/{key}/episode{mark}{episode:06d}/{path.name}" for mark in "_-"] if len(path.parts) == 1 else []
    return [*tails, str(path)] if path.is_absolute() else [str(path), *tails, *usual]


def read_images(rows: EpisodeRows, key: str, name: str, steps: range) -> Iterator[np.ndarray]:
    """Decode uint8 `[H, W, 3]` for each of `steps` of the episode `name`."""
    start, stop = rows.start + steps.start, rows.start + steps.stop
    try:
        metadata, edges = rows.footer.metadata, rows.footer.edges
        with pq.ParquetFile(rows.path, metadata=metadata, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            groups = np.flatnonzero((edges[:-1] < stop) & (edges[1:] > start)).tolist()
            position = int(edges[groups[0]])
            for batch in file.iter_batches(_ROWS_AT_ONCE, groups, [key], use_threads=False):
                cells = batch[key][max(start - position, 0) : max(stop - position, 0)].to_pylist()
                for data, stated in map(_cell, cells):
                    if not data and stated not in rows.images[key]:
                        raise corrupt(name, f"a frame of {key} is missing")
                    with Image.open(io.BytesIO(data) if data else rows.images[key][stated]) as image:
                        yield np.array(image.convert("RGB"))
                if (position := position + len(batch)) >= stop:
                    break
    except (OSError, SyntaxError, pa.ArrowException) as error:  # Pillow calls a broken PNG a SyntaxError
        raise corrupt(name, f"a frame of {key} in {rows.path.name} cannot be decoded ({error})") from error


def matrix(column: pa.ChunkedArray, key: str) -> np.ndarray:
    """Return `[T, n]`, whether a row is a number, a list or a list of lists. A null becomes NaN."""
    values = column.combine_chunks()
    present = values.is_valid().to_numpy(zero_copy_only=False)
    values = values.drop_null()
    while isinstance(values, pa.ExtensionArray) or pa.types.is_nested(values.type):
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        elif pa.types.is_struct(values.type) or values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError(f"the rows of {key} differ in length")
        else:
            values = values.flatten()
    if (numbers := values.to_numpy(zero_copy_only=False)).dtype.kind not in "biuf":
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)  # such as "2"
    numbers = numbers.reshape(present.sum(), -1 if len(numbers) else 1)
    if present.all():
        return numbers.copy()
    filled = np.full((len(present), numbers.shape[1]), np.nan, np.result_type(numbers, np.float32))
    filled[present] = numbers
    return filled
