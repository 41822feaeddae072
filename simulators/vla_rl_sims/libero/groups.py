"""Which objects of a task may move, and which only together, if its instruction is to stay true."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

_PLACE = re.compile(r"\b(left|right|front|back|middle|center|between|next to)\b(?! (drawer|compartment|layer))")
_NEIGHBOURS = re.compile(r"(?:next to|between|(?:left|right|front) of) the (.+?)(?: and (?:place|put)|$)")


@dataclass(frozen=True)
class Group:
    """Objects that keep their places relative to one another."""

    names: frozenset[str]
    moves: bool = True
    swaps: bool = True


def object_groups(problem: Mapping[str, Any], instruction: str, fixtures: Collection[str]) -> list[Group]:
    """Every free object of a parsed BDDL file, in one group. Those that the goal names come first."""
    objects = [name for names in problem["objects"].values() for name in names]
    together = {name: frozenset([name]) for name in objects}
    fixed = set()

    def join(names: Collection[str]) -> None:
        union = frozenset().union(*(together[name] for name in names))
        together.update(dict.fromkeys(union, union))

    for _, name, place in (fact for fact in problem["initial_state"] if len(fact) == 3 and fact[1] in objects):
        if (support := owner(problem, place)) in objects:
            join([name, support])
        elif support in fixtures:
            fixed.add(name)
    named = _named_by_place(objects, instruction)
    join(named)
    if "center" in instruction or table_targets(problem, fixtures):  # such a place would stay behind
        fixed |= named
    wanted = {owner(problem, name) for fact in problem["goal_state"] for name in fact[1:]}
    groups = [
        Group(names, not names & fixed, not names & (fixed | named)) for names in dict.fromkeys(together.values())
    ]
    return sorted(groups, key=lambda group: not group.names & wanted)


def owner(problem: Mapping[str, Any], place: str) -> str:
    """What a region is part of. An object is its own owner."""
    return problem["regions"][place]["target"] if place in problem["regions"] else place


def table_targets(problem: Mapping[str, Any], fixtures: Collection[str]) -> list[str]:
    """The regions of the bare table on which the goal wants something."""
    things = {*fixtures, *(name for names in problem["objects"].values() for name in names)}
    return [fact[2] for fact in problem["goal_state"] if len(fact) == 3 and owner(problem, fact[2]) not in things]


def _named_by_place(objects: list[str], instruction: str) -> set[str]:
    """With words such as "left" or "next to": all objects that have a like, and the neighbours that are named."""
    if not _PLACE.search(instruction):
        return set()
    kinds = {name: name.split("_")[-2].removesuffix("s") for name in objects}  # cookies_1 is "the cookie box"
    counts, neighbours = Counter(kinds.values()), " ".join(_NEIGHBOURS.findall(instruction)).split()
    return {name for name, kind in kinds.items() if counts[kind] > 1 or kind in neighbours}
