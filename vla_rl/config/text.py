"""Read what users type, in YAML files and after `=`, and keep every scalar as text.

YAML 1.1 reads `1:30` as 90, `010` as 8 and `no` as false, and lets a repeated key replace the first. So a scalar stays
text until `values.py` knows the type of its field.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from vla_rl.contracts import InputError
from vla_rl.storage import read_text

MAX_BYTES = 2**20
MAX_VALUES = 20_000  # with every alias written out
MAX_DEPTH = 20

_PLAIN = "!plain"
_MERGE = "<<"
_NO_BREAK = "\N{NO-BREAK SPACE}"


@dataclass(frozen=True)
class RawValue:
    """Text that a user typed, with any quotes around it. After `=`, it may spell a list or a table."""

    text: str

    @property
    def is_quoted(self) -> bool:
        return len(self.text) > 1 and self.text[0] == self.text[-1] and self.text[0] in "'\""

    @property
    def content(self) -> str:
        return self.text[1:-1] if self.is_quoted else self.text


class YamlScalar(RawValue):
    """A raw value that YAML has already found to be one scalar: in a file, or within a list or a table."""


def read_small(path: Path) -> str:
    """Return the text of a hand-written file. Refuses one that is too large to be that."""
    if path.exists() and not path.is_dir() and (not path.is_file() or path.stat().st_size > MAX_BYTES):
        raise InputError(f"{path} is not a file of at most {MAX_BYTES // 2**20} MiB, as settings are. Check the path.")
    return read_text(path)


def read_yaml(path: Path, stored: bool = False) -> dict[Any, Any]:
    """Return a file's keys and values, each scalar as a `YamlScalar`. A `stored` file is ours, and keeps its types."""
    text = read_small(path)
    if path.suffix.lower() == ".json":  # which is YAML, but for tabs between its values
        text = text.replace("\t", " ")
    try:
        values = parse_yaml(text, str(path), stored)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {_cause(error)}") from error
    if not isinstance(values, dict) or not values:
        raise InputError(f"{path} must hold keys and values, as `name: value`, and it holds none.")
    return values


def parse_yaml(text: str, source: str, stored: bool = False) -> Any:
    """Like `read_yaml`, for text that errors call `source`. Raises a `YAMLError` for bad syntax."""
    loader = _Loader(text, source, stored)
    node = loader.get_single_node()
    return None if node is None else loader.values(node, 0, count())


class _Loader(yaml.SafeLoader):
    """Leaves plain scalars untyped, and refuses repeated keys and documents that are too large or too deep."""

    def __init__(self, text: str, source: str, stored: bool) -> None:
        super().__init__(text)
        self._source, self._stored = source, stored
        self._depth, self._composed = 0, count()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and not self._stored:
            return _PLAIN
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._check_size(self._depth, self._composed)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def values(self, node: yaml.Node, depth: int, counter: Iterator[int]) -> Any:
        self._check_size(depth, counter)  # again, since aliases repeat what was composed once
        if isinstance(node, yaml.SequenceNode):
            return [self.values(item, depth + 1, counter) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._table(node, depth, counter)
        if node.tag == _PLAIN:
            return None if node.value in ("null", "Null", "NULL", "~") else YamlScalar(node.value)
        if node.tag == self.DEFAULT_SCALAR_TAG and not self._stored:
            return YamlScalar(f"'{node.value}'")
        try:
            return self.construct_object(node)
        except (ValueError, KeyError, AttributeError) as error:
            raise yaml.MarkedYAMLError(
                problem=f"'{node.value}' is no {node.tag}", problem_mark=node.start_mark
            ) from error

    def _table(self, node: yaml.MappingNode, depth: int, counter: Iterator[int]) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            key, line = self._key(key_node), key_node.start_mark.line + 1
            if key in table:
                raise InputError(
                    f"{self._source} has the key '{key}' twice, on lines {lines[key]} and {line}. Join the two."
                )
            table[key], lines[key] = self.values(value_node, depth + 1, counter), line
        for key in table:
            if "." in str(key) and _holds(table, str(key).split(".")):
                raise InputError(f"{self._source} sets '{key}' twice, once on line {lines[key]}. Keep one.")
        inherited = table.pop(_MERGE, [])
        for other in inherited if isinstance(inherited, list) else [inherited]:
            if not isinstance(other, dict):
                raise yaml.MarkedYAMLError(problem=f"{_MERGE} must name a table", problem_mark=node.start_mark)
            table = other | table
        return table

    def _key(self, node: yaml.Node) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=node.start_mark)
        if node.tag == _PLAIN and _NO_BREAK in node.value:
            raise yaml.MarkedYAMLError(problem="a key cannot be read", problem_mark=node.start_mark)
        if self._stored and node.value != _MERGE:
            return self.construct_object(node)
        is_index = node.tag == _PLAIN and node.value.isascii() and node.value.isdecimal() and len(node.value) < 19
        return int(node.value) if is_index and str(int(node.value)) == node.value else node.value

    def _check_size(self, depth: int, counter: Iterator[int]) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"{self._source} nests more than {MAX_DEPTH} levels deep, or an alias holds itself.")
        if next(counter) > MAX_VALUES:
            raise InputError(f"{self._source} holds more than {MAX_VALUES:,} values, with its aliases written out.")


def _holds(table: Any, path: list[str]) -> bool:
    return not path or (isinstance(table, dict) and path[0] in table and _holds(table[path[0]], path[1:]))


def _cause(error: yaml.YAMLError) -> str:
    mark = getattr(error, "problem_mark", None)
    if not isinstance(error, yaml.MarkedYAMLError) or mark is None:
        return " ".join(str(error).split())
    lines = mark.buffer.splitlines()[max(mark.line - 1, 0) : mark.line + 1]
    hint = ""
    if any(_NO_BREAK in line for line in lines):
        hint = " There is a no-break space, as text from a web page may have. Type a plain one."
    elif any("\t" in line for line in lines):
        hint = " There is a tab. Indent with spaces."
    return f"{error.problem} on line {mark.line + 1}, column {mark.column + 1}.{hint}"
