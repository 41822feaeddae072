"""The `layout` shift: free objects trade places and move by a few centimetres."""

import itertools
from typing import NamedTuple

import mujoco
import numpy as np

from vla_rl_sims.libero.groups import object_groups, owner, table_targets
from vla_rl_sims.libero.library import LiberoSimulation
from vla_rl_sims.libero.outline import Outline

_ANGLES = np.arange(16) * np.pi / 8
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])


class _Search(NamedTuple):
    nudge: tuple[float, float]  # metres
    room: float  # metres between things, for a finger
    tries: int


_USUAL, _CROWDED = _Search((0.03, 0.06), 0.03, 40), _Search((0.03, 0.15), 0.015, 400)


def shift_layout(
    simulation: LiberoSimulation, instruction: str, state: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """`state` (time, qpos and qvel) with its objects moved. A group that finds no room stays where it is."""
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


def stances(simulation: LiberoSimulation) -> np.ndarray:
    """The height and quaternion of each free object, in units of the least change that matters."""
    model = simulation.model
    firsts = model.jnt_qposadr[model.body_jntadr[list(simulation.objects.values())]]
    return simulation.data.qpos[firsts[:, None] + np.arange(2, 7)] / [0.005, 0.05, 0.05, 0.05, 0.05]


class _Table:
    """The scene from above. A footprint is how far a thing reaches in each of `_DIRECTIONS`."""

    def __init__(self, simulation: LiberoSimulation, qpos: np.ndarray, groups: list[list[str]]) -> None:
        model, data = simulation.model, mujoco.MjData(simulation.model)
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        bodies = [[simulation.objects[name] for name in names] for names in groups]
        self._footprints = [np.array([_footprint(Outline(model, b).points(data)) for b in each]) for each in bodies]
        self.centres = [data.xpos[each, :2].mean(axis=0) for each in bodies]
        self.offsets = np.zeros((len(groups), 2))
        self._obstacles = _obstacles(simulation, data)

    def move(self, steps: dict[int, np.ndarray], rng: np.random.Generator, search: _Search = _USUAL) -> bool:
        """Move groups by their `steps` and a nudge each, if some nudges leave room around them."""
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
    """Regions that the goal wants filled, and fixtures, with the reach of the drawers and doors that it needs."""
    model, problem = simulation.model, simulation.problem
    footprints = [np.empty((0, len(_ANGLES)))]
    for region in table_targets(problem, simulation.fixtures):
        corners = np.array(list(itertools.product((-1, 1), repeat=3))) * model.site(region).size
        footprints.append(_footprint(data.site(region).xpos + corners))
    needed = {owner(problem, name) for fact in problem["goal_state"] for name in fact[1:]}
    for name, body in simulation.fixtures.items():
        outline = Outline(model, body)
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
    """The least, over pairs of footprints, of the widest gap that any direction shows between them."""
    gaps = -np.roll(others, len(_ANGLES) // 2, axis=1) - ones[:, None]
    return float(gaps.max(axis=2).min(initial=np.inf))
