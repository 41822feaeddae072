"""Lists in `sim.suite`, `sim.shift` and `sim.tasks`, and the `.txt` files that list tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vla_rl.config.text import read_small
from vla_rl.config.values import convert, unpack
from vla_rl.contracts import InputError, SimConfig, require, unknown
from vla_rl.storage import user_path

SWEPT = ("suite", "shift")
"""The keys of `sim` that may be lists for `eval`."""

_SUFFIX = ".txt"
_MAX_TASKS = 10_000
_MAX_SUITES = 200


def listed(value: Any, key: str) -> list[Any] | None:
    """Return the entries of `value` if it is a list, or else None."""
    return convert(value, Any, key) if isinstance(unpack(value, key), list) else None


def with_task_list(section: dict[str, Any], name: str) -> dict[str, Any]:
    """Return `section` with its `tasks` parsed. A `.txt` file is read here, so a run stores its entries."""
    given = convert(section.get("tasks"), Any, f"{name}.tasks")
    if isinstance(given, str) and given.lower().endswith(_SUFFIX):
        path = user_path(given)
        lines = (line.strip() for line in read_small(path).splitlines())
        if not (given := [line for line in lines if line and not line.startswith("#")]):
            raise InputError(f"{name}.tasks={path} lists no task. Write an index or a name on each line.")
    if isinstance(given, list):
        require(len(given) <= _MAX_TASKS, f"The length of {name}.tasks", len(given), f"at most {_MAX_TASKS:,}")
        return section | {"tasks": [int(entry) if _is_index(entry) else entry for entry in given]}
    return section | {"tasks": str(int(given))} if isinstance(given, str) and _is_index(given) else section


def distinct_entries(key: str, found: Sequence[Any]) -> list[Any]:
    """Return the entries of the list `sim.KEY`. Refuses an empty or very long list, and a repeated entry."""
    entries = list(found)
    require(len(entries) <= _MAX_SUITES, f"The length of sim.{key}", len(entries), f"at most {_MAX_SUITES}")
    require(len(entries) > 0, f"sim.{key}", entries, "one name, or a list of at least one")
    if twice := [entry for place, entry in enumerate(entries) if entry in entries[:place]]:
        raise InputError(f"sim.{key} lists {twice[0] or 'null'} twice, which would count its episodes twice.")
    return entries


def deal_tasks(sims: list[SimConfig]) -> list[SimConfig]:
    """Give each suite its share of `sim.tasks`. An index goes to every suite, and a name to those that have it."""
    if (given := sims[0].tasks) is None or given == []:
        return sims
    wanted = [str(entry) for entry in (given if isinstance(given, list | tuple) else [given])]
    one_each = {sim.suite: sim for sim in sims}
    names = {suite: [task.name for task in replace(sim, tasks=None).spec().tasks] for suite, sim in one_each.items()}
    dealt: dict[str, list[str]] = {suite: [] for suite in names}
    for entry in wanted:
        owners = [s for s in names if entry.isdecimal() or entry in names[s] or entry.startswith(f"{s}/")]
        if not owners and "/" in entry:
            raise unknown("suite in sim.tasks", entry.rpartition("/")[0], names)
        if not owners:
            raise unknown("task", entry, [name for each in names.values() for name in each])
        for suite in owners:
            dealt[suite].append(entry)
    if idle := [suite for suite, entries in dealt.items() if not entries]:
        raise InputError(f"sim.tasks names no task of {idle[0]}. Add one, or take that suite out of sim.suite.")
    return [replace(sim, tasks=dealt[sim.suite]) for sim in sims]


def _is_index(entry: Any) -> bool:
    return isinstance(entry, str) and entry.isdecimal() and len(entry) < 10
