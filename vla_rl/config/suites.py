"""`sim.suite=[a,b] sim.shift=[null,vision]`: one simulator's settings for each suite under each shift."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, TypeVar

from vla_rl.config.settings import SWEPT, build_settings, gather_values, listed, to_values
from vla_rl.config.task_lists import deal_tasks, distinct_entries, with_task_list
from vla_rl.config.unused import refuse_unused
from vla_rl.contracts import SimConfig

T = TypeVar("T")


def load_suites(
    cls: type[T], arguments: Sequence[str], stored: Mapping[str, Any] | None = None
) -> tuple[T, list[SimConfig], dict[str, Any]]:
    """The settings of the first suite, the `sim` of every one, and plain values that give all three again."""
    values = gather_values(cls, arguments, stored)
    if not isinstance(values.get("sim"), dict):
        build_settings(cls, values)  # explains what is wrong
    sim = with_task_list(values["sim"], "sim")
    lists = {
        key: distinct_entries(key, found) for key in SWEPT if (found := listed(sim.get(key), f"sim.{key}")) is not None
    }
    each: list[Any] = [
        build_settings(cls, values | {"sim": sim | dict(zip(lists, choice, strict=True))})
        for choice in product(*lists.values())
    ]
    if stored is None:
        refuse_unused(each[0], arguments)
    sims, plain = [settings.sim for settings in each], to_values(each[0])
    plain["sim"] |= {key: entries for key, entries in lists.items() if len(entries) > 1}
    return each[0], deal_tasks(sims) if len(lists.get("suite", ())) > 1 else sims, plain
