"""Tensors that are divided among learners by their first axis, and the files that hold each one's part."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.storage import damaged, read_tensors, write_tensors


def own_rows(length: int, part: int, parts: int) -> range:
    """Return one part's rows of so many, as FSDP divides them: the last parts may be short or empty."""
    size = -(-length // parts)
    return range(length)[part * size : (part + 1) * size]


def write_rows(folder: Path, tensors: Mapping[str, Tensor], part: int, parts: int) -> None:
    write_tensors(_file(folder, part, parts), tensors)


def read_rows(folder: Path, part: int, parts: int) -> dict[str, Tensor]:
    """Return one part's rows, however many parts were written. The files are mapped, so no other rows are read."""
    count = max((int(path.stem.rsplit("-", 1)[1]) for path in folder.glob("shard-*-of-*[0-9].safetensors")), default=1)
    stored = [read_tensors(_file(folder, number, count), verify=False) for number in range(count)]
    for number, tensors in enumerate(stored):
        if tensors.keys() != stored[0].keys():
            raise damaged(_file(folder, number, count), "its tensors are not those of the first shard")
    return {name: _take([tensors[name] for tensors in stored], part, parts) for name in stored[0]}


def _take(pieces: list[Tensor], part: int, parts: int) -> Tensor:
    if not pieces[0].ndim:  # every learner has the same
        return pieces[0].clone()
    *starts, length = accumulate(map(len, pieces), initial=0)
    rows = own_rows(length, part, parts)
    cuts = [slice(max(rows.start - start, 0), max(rows.stop - start, 0)) for start in starts]
    return torch.cat([piece[cut] for piece, cut in zip(pieces, cuts, strict=True)])


def _file(folder: Path, part: int, parts: int) -> Path:
    return folder / f"shard-{part}-of-{parts}.safetensors"
