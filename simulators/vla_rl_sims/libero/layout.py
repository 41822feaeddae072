"""The `layout` shift: free objects trade places and move a few centimetres, as far as the instruction stays true."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.libero.simulation import CollisionBoxes, LiberoSimulation

_ANGLES = np.arange(16) * np.pi / 8
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])

_PLACE = re.compile(r"\b(left|right|front|back|middle|center|between|next to)\b(?! (drawer|compartment|layer))")
_NEIGHBOURS = re.compile(r"(?:next to|between|(?:left|right|front) of) the (.+?)(?: and (?:place|put)|$)")


def shift_layout(
    simulation: LiberoSimulation, instruction: str, state: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `state` (time, qpos and qvel) with its objects moved. A group that finds no room stays where it is."""
    model = simulation.model
    groups = object_groups(simulation.problem, instruction, simulation.fixtures)
    table = _Table(simulation, state[1 : 1 + model.nq], [sorted(group.names) for group in groups])
    waiting = [index for index, group in enumerate(groups) if group.moves]
    while waiting:
        one = waiting.pop(0)
        partners = [int(other) for other in rng.permutation(waiting) if groups[one].swaps and groups[other].swaps]
        for other in partners:
            trade = table.centres[other] - table.centres[one]
            if table.move({one: trade, other: -trade}, rng):
                waiting.remove(other)
                break
        else:
            table.move({one: np.zeros(2)}, rng)
    for index, group in enumerate(groups):
        if group.moves and not table.offsets[index].any():
            table.move({index: np.zeros(2)}, rng, _CROWDED)
    shifted = state.copy()
    for group, offset in zip(groups, table.offsets, strict=True):
        for name in group.names:
            first = 1 + model.jnt_qposadr[model.body_jntadr[simulation.objects[name]]]
            shifted[first : first + 2] += offset
    return shifted


def object_poses(simulation: LiberoSimulation) -> np.ndarray:
    """Return each free object's height and quaternion `[N, 5]`, scaled so that a change of 1 matters."""
    model = simulation.model
    firsts = model.jnt_qposadr[model.body_jntadr[list(simulation.objects.values())]]
    return simulation.data.qpos[firsts[:, None] + np.arange(2, 7)] / [0.005, 0.05, 0.05, 0.05, 0.05]


@dataclass(frozen=True)
class ObjectGroup:
    """Objects that keep their places relative to one another."""

    names: frozenset[str]
    moves: bool = True
    swaps: bool = True


def object_groups(problem: Mapping[str, Any], instruction: str, fixtures: Collection[str]) -> list[ObjectGroup]:
    """Divide the free objects of a parsed BDDL file into groups. Those that the goal names come first."""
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
        ObjectGroup(names, not names & fixed, not names & (fixed | named)) for names in dict.fromkeys(together.values())
    ]
    return sorted(groups, key=lambda group: not group.names & wanted)


def owner(problem: Mapping[str, Any], place: str) -> str:
    """Return the object or fixture that the region `place` belongs to. An object is its own owner."""
    return problem["regions"][place]["target"] if place in problem["regions"] else place


def table_targets(problem: Mapping[str, Any], fixtures: Collection[str]) -> list[str]:
    """Return the regions of the bare table in which the goal wants an object."""
    things = {*fixtures, *(name for names in problem["objects"].values() for name in names)}
    return [fact[2] for fact in problem["goal_state"] if len(fact) == 3 and owner(problem, fact[2]) not in things]


def _named_by_place(objects: list[str], instruction: str) -> set[str]:
    """Return the objects that words such as "left" or "next to" tell apart: look-alikes and named neighbours."""
    if not _PLACE.search(instruction):
        return set()
    kinds = {name: name.split("_")[-2].removesuffix("s") for name in objects}  # cookies_1 is "the cookie box"
    counts, neighbours = Counter(kinds.values()), " ".join(_NEIGHBOURS.findall(instruction)).split()
    return {name for name, kind in kinds.items() if counts[kind] > 1 or kind in neighbours}


class _Search(NamedTuple):
    nudge: tuple[float, float]  # metres
    room: float  # metres between things, for a finger
    tries: int


_USUAL, _CROWDED = _Search((0.03, 0.06), 0.03, 40), _Search((0.03, 0.15), 0.015, 400)


class _Table:
    """The scene from above. An object's footprint is how far it reaches in each of `_DIRECTIONS`."""

    def __init__(self, simulation: LiberoSimulation, qpos: np.ndarray, groups: list[list[str]]) -> None:
        model, data = simulation.model, mujoco.MjData(simulation.model)
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        bodies = [[simulation.objects[name] for name in names] for names in groups]
        self._footprints = [
            np.array([_footprint(CollisionBoxes(model, b).points(data)) for b in each]) for each in bodies
        ]
        self.centres = [data.xpos[each, :2].mean(axis=0) for each in bodies]
        self.offsets = np.zeros((len(groups), 2))
        self._obstacles = _obstacles(simulation, data)

    def move(self, steps: dict[int, np.ndarray], rng: np.random.Generator, search: _Search = _USUAL) -> bool:
        """Move each group by its entry of `steps` and a random nudge. Returns False if no try leaves enough room."""
        for _ in range(search.tries):
            offsets = self.offsets.copy()
            for group, step in steps.items():
                angle = rng.uniform(0, 2 * np.pi)
                offsets[group] = step + rng.uniform(*search.nudge) * np.array([np.cos(angle), np.sin(angle)])
            placed = [each + offset @ _DIRECTIONS for each, offset in zip(self._footprints, offsets, strict=True)]
            others = {at: np.vstack([*placed[:at], *placed[at + 1 :], *self._obstacles]) for at in steps}
            if all(_gap(placed[at], others[at]) >= search.room for at in steps):
                self.offsets = offsets
                return True
        return False


def _obstacles(simulation: LiberoSimulation, data: mujoco.MjData) -> list[np.ndarray]:
    """Return the footprints of goal regions and fixtures, with the sweep of drawers and doors that the goal needs."""
    model, problem = simulation.model, simulation.problem
    footprints = [np.empty((0, len(_ANGLES)))]
    for region in table_targets(problem, simulation.fixtures):
        corners = np.array(list(itertools.product((-1, 1), repeat=3))) * model.site(region).size
        footprints.append(_footprint(data.site(region).xpos + corners))
    needed = {owner(problem, name) for fact in problem["goal_state"] for name in fact[1:]}
    for name, body in simulation.fixtures.items():
        outline = CollisionBoxes(model, body)
        points = [outline.points(data)]
        joints = np.flatnonzero(model.body_rootid[model.jnt_bodyid] == body)
        low, high = model.jnt_range[joints].T
        for values in np.linspace(low, high, 5) if name in needed else ():
            data.qpos[model.jnt_qposadr[joints]] = values
            mujoco.mj_kinematics(model, data)
            points.append(outline.points(data))
        footprints.append(_footprint(np.vstack(points)))
    return footprints


def _footprint(points: np.ndarray) -> np.ndarray:
    return (points[:, :2] @ _DIRECTIONS).max(axis=0)


def _gap(ones: np.ndarray, others: np.ndarray) -> float:
    """Return the least clearance between any footprint of `ones` and any of `others`."""
    gaps = -np.roll(others, len(_ANGLES) // 2, axis=1) - ones[:, None]
    return float(gaps.max(axis=2).min(initial=np.inf))
