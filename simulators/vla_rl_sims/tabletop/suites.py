"""The four suites: their props, instructions, layouts and success tests. Lengths are in metres."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import cycle, permutations, product

import mujoco
import numpy as np

from vla_rl_sims.numba_cache import cached_jit
from vla_rl_sims.tabletop.panda import tool_pose

CUBES = {"red": "0.85 0.12 0.1 1", "green": "0.12 0.65 0.2 1", "blue": "0.12 0.3 0.9 1"}
PLACES = {"yellow": "0.98 0.85 0.12 1", "purple": "0.6 0.22 0.75 1"}
CUBE_HALF = 0.02
ROBOT_JOINTS = 9
REST_HEIGHT, REST_SPEED, REST_SPIN = 0.003, 0.02, 0.5  # what a cube at rest may be off by, in m, m/s and rad/s

# Where props start: the lowest and the highest (x, y) of each box.
_AREA = np.array([[0.36, -0.19], [0.62, 0.19]])
_OUTSKIRTS = np.array(  # a centimetre and more outside the area, yet in reach and in the scene camera's view
    [
        [[0.31, -0.17], [0.35, 0.17]],
        [[0.63, -0.15], [0.66, 0.15]],
        [[0.36, -0.22], [0.54, -0.20]],
        [[0.36, 0.20], [0.54, 0.22]],
    ]
)
_SPACING = 0.105  # between centres: the open hand fits beside any prop
_TRIES = 64


def _sentences(templates: Sequence[str], names: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return a sentence for each task's `names`, using the `templates` in turn."""
    return tuple(template.format(*each) for template, each in zip(cycle(templates), names))


class Suite(ABC):
    """A task names one object and one goal. The other props are its distractors."""

    max_steps: int
    instructions: tuple[str, ...]
    paraphrases: tuple[str, ...]  # held out for sim.shift=language
    roles: tuple[tuple[int, int], ...]  # per task: the number of its object, and of its goal's cube or place
    timestep = 0.01
    grip: float | None = None  # each finger's position, if the episode starts with the object in hand
    releases = True  # whether the object must be let go at its goal
    grasps = True

    @abstractmethod
    def props(self) -> str:
        """Return the props as MJCF bodies, the free ones first. A geom's name, up to any dot, names its colour."""

    @abstractmethod
    def landmarks(self, data: mujoco.MjData, task: int) -> np.ndarray:
        """Return (x, y, z, yaw) `[2, 4]` of the object and of its goal. A yaw is NaN if any will do."""

    @abstractmethod
    def success(self, data: mujoco.MjData, task: int) -> bool: ...

    def lay_out(self, data: mujoco.MjData, rng: np.random.Generator, outskirts: bool) -> None:
        """Scatter the props. The layout never depends on the task, so only the instruction tells what to do."""
        spots = scatter(rng, len(CUBES) + len(data.mocap_pos), outskirts)
        for cube, spot in enumerate(spots[: len(CUBES)]):
            _pose(data, cube)[:] = *spot, CUBE_HALF, *_upright(rng.uniform(-np.pi / 4, np.pi / 4))
        data.mocap_pos[:, :2] = spots[len(CUBES) :]


class Reach(Suite):
    max_steps = 10
    instructions = tuple(f"move above the {cube} cube" for cube in CUBES)
    paraphrases = _sentences(
        ["hover over the {} block", "bring the gripper just over the {} block", "hold your hand over the {} one"],
        zip(CUBES),
    )
    roles = tuple((cube, cube) for cube in range(len(CUBES)))
    grasps = False
    HOVER, TOLERANCE = 0.07, 0.012

    def props(self) -> str:
        return _cubes()

    def landmarks(self, data: mujoco.MjData, task: int) -> np.ndarray:
        cube = _landmark(_pose(data, task))
        return np.array([cube, [cube[0], cube[1], cube[2] + self.HOVER, np.nan]])

    def success(self, data: mujoco.MjData, task: int) -> bool:
        x, y, z = _pose(data, task)[:3]
        return math.dist(tool_pose(data.qpos[:7])[0], (x, y, z + self.HOVER)) < self.TOLERANCE


class PickPlace(Suite):
    max_steps = 40
    instructions = tuple(f"put the {cube} cube on the {mat} mat" for cube, mat in product(CUBES, PLACES))
    paraphrases = _sentences(
        [
            "place the {} block onto the {} pad",
            "pick up the {} cube and set it down on the {} disc",
            "the {} block belongs on the {} mat",
        ],
        product(CUBES, PLACES),
    )
    roles = tuple(product(range(len(CUBES)), range(len(PLACES))))
    _MAT_RADIUS, TOLERANCE = 0.05, 0.03

    def props(self) -> str:
        mat = f'<geom name="{{}}" type="cylinder" size="{self._MAT_RADIUS} 0.001" rgba="{{}}"/>'
        return _cubes() + "".join(f'<body mocap="true">{mat.format(*place)}</body>' for place in PLACES.items())

    def landmarks(self, data: mujoco.MjData, task: int) -> np.ndarray:
        cube, mat = self.roles[task]
        return np.array([_landmark(_pose(data, cube)), [*data.mocap_pos[mat, :2], CUBE_HALF, np.nan]])

    def success(self, data: mujoco.MjData, task: int) -> bool:
        cube, mat = self.roles[task]
        return _rests_at(data, cube, data.mocap_pos[mat, :2], CUBE_HALF, self.TOLERANCE)


class Stack(Suite):
    max_steps = 50
    instructions = tuple(f"stack the {top} cube on the {base} cube" for top, base in permutations(CUBES, 2))
    paraphrases = _sentences(
        [
            "set the {} block on top of the {} block",
            "pick up the {} cube and rest it on the {} one",
            "build a tower with {} over {}",
        ],
        permutations(CUBES, 2),
    )
    roles = tuple(permutations(range(len(CUBES)), 2))
    HEIGHT, TOLERANCE = 3 * CUBE_HALF, 0.9 * CUBE_HALF

    def props(self) -> str:
        return _cubes()

    def landmarks(self, data: mujoco.MjData, task: int) -> np.ndarray:
        top, base = (_landmark(_pose(data, cube)) for cube in self.roles[task])
        return np.array([top, [base[0], base[1], base[2] + 2 * CUBE_HALF, np.nan]])

    def success(self, data: mujoco.MjData, task: int) -> bool:
        top, base = self.roles[task]
        return _rests_at(data, top, _pose(data, base)[:2], self.HEIGHT, self.TOLERANCE)


class Insert(Suite):
    """The peg starts in the hand, held by friction alone. The hole leaves 3 mm on each side of it."""

    max_steps = 50
    instructions = tuple(f"insert the peg into the {socket} socket" for socket in PLACES)
    paraphrases = _sentences(["push the rod down the {} hole", "fit what you hold in the {} slot"], zip(PLACES))
    roles = tuple((0, socket) for socket in range(len(PLACES)))
    timestep = 0.005
    releases = False
    _PEG, LENGTH, HOLE, _WALL, _DEPTH = 0.012, 0.04, 0.015, 0.01, 0.03  # half sizes, but for the depth
    SEATED = 0.006  # the tip's height at success
    grip = _PEG

    def props(self) -> str:
        middle, outer, half = self.HOLE + self._WALL, self.HOLE + 2 * self._WALL, self._DEPTH / 2
        walls = [(side * middle, 0.0, self._WALL, outer) for side in (-1, 1)]
        walls += [(0.0, side * middle, self.HOLE, self._WALL) for side in (-1, 1)]
        bodies = [_free_box("peg", f"{self._PEG} {self._PEG} {self.LENGTH}", "0.95 0.45 0.1 1")]
        for name, rgba in PLACES.items():
            geoms = "".join(
                f'<geom name="{name}.{wall}" class="prop" pos="{x} {y} {half}" size="{dx} {dy} {half}" '
                f'friction="0.3" priority="1" rgba="{rgba}"/>'
                for wall, (x, y, dx, dy) in enumerate(walls)
            )
            floor = f'<geom type="box" size="{self.HOLE} {self.HOLE} 0.001" rgba="0.1 0.1 0.1 1"/>'
            bodies.append(f'<body mocap="true">{geoms}{floor}</body>')
        return "".join(bodies)

    def lay_out(self, data: mujoco.MjData, rng: np.random.Generator, outskirts: bool) -> None:
        position, rotation, _ = tool_pose(data.qpos[:7])
        offset = rotation @ [rng.uniform(-0.003, 0.003), 0.0, self.LENGTH - 0.015]
        _pose(data, 0)[:] = *(position + offset), *_upright(math.atan2(rotation[1, 0], rotation[0, 0]))
        data.mocap_pos[:, :2] = scatter(rng, len(PLACES), outskirts)
        data.mocap_quat[:] = [_upright(yaw) for yaw in rng.uniform(-0.3, 0.3, len(PLACES))]

    def landmarks(self, data: mujoco.MjData, task: int) -> np.ndarray:
        socket = np.array([*data.mocap_pos[task, :2], self.LENGTH, *data.mocap_quat[task]])
        return np.array([_landmark(_pose(data, 0)), _landmark(socket)])

    def success(self, data: mujoco.MjData, task: int) -> bool:
        pose = _pose(data, 0)
        tip = pose[:3] - self.LENGTH * _axes(pose)[:, 2]
        return bool(tip[2] < self.SEATED) and math.dist(tip[:2], data.mocap_pos[task, :2]) < self.HOLE


SUITES: dict[str, Suite] = {"reach": Reach(), "pick_place": PickPlace(), "stack": Stack(), "insert": Insert()}


def _free_box(name: str, size: str, rgba: str) -> str:
    return f'<body><freejoint/><geom name="{name}" class="prop" size="{size}" mass="0.05" rgba="{rgba}"/></body>'


def _cubes() -> str:
    return "".join(_free_box(name, f"{CUBE_HALF} {CUBE_HALF} {CUBE_HALF}", rgba) for name, rgba in CUBES.items())


def _pose(data: mujoco.MjData, prop: int) -> np.ndarray:
    """Return a view of a free prop's position and wxyz quaternion."""
    return data.qpos[ROBOT_JOINTS + 7 * prop : ROBOT_JOINTS + 7 * prop + 7]


def _upright(yaw: float) -> tuple[float, float, float, float]:
    return math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)


def _axes(pose: np.ndarray) -> np.ndarray:
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, pose[3:])
    return matrix.reshape(3, 3)


def _landmark(pose: np.ndarray) -> list[float]:
    """Return (x, y, z, yaw). The yaw is that of the most level axis, since a cube may lie on any face."""
    axes = _axes(pose)
    level = axes[:, np.argmin(np.abs(axes[2]))]
    return [*pose[:3], math.atan2(level[1], level[0])]


def _rests_at(data: mujoco.MjData, cube: int, spot: np.ndarray, height: float, tolerance: float) -> bool:
    """Return whether a cube is at `spot` and `height`, at rest, and not touched by the hand."""
    position = _pose(data, cube)[:3]
    if abs(position[2] - height) > REST_HEIGHT or math.dist(position[:2], spot) > tolerance:
        return False
    velocity = data.qvel[ROBOT_JOINTS + 6 * cube :][:6]
    if np.abs(velocity[:3]).max() > REST_SPEED or np.abs(velocity[3:]).max() > REST_SPIN:
        return False
    model, pairs = data.model, data.contact.geom
    on_cube = model.geom_bodyid[pairs] == model.jnt_bodyid[ROBOT_JOINTS + cube]
    on_robot = model.body_rootid[model.geom_bodyid[pairs]] == model.jnt_bodyid[0]
    return not (on_cube.any(axis=1) & on_robot.any(axis=1)).any()


def scatter(rng: np.random.Generator, count: int, outskirts: bool) -> np.ndarray:
    """Return `count` well-spaced positions `[count, 2]`, in the usual area or, with `outskirts`, around it."""
    while True:
        boxes = _OUTSKIRTS[rng.integers(len(_OUTSKIRTS), size=(_TRIES, count))] if outskirts else _AREA
        low, high = boxes[..., 0, :], boxes[..., 1, :]
        layouts = low + (high - low) * rng.random((_TRIES, count, 2))  # `uniform` is slow with arrays for bounds
        if (found := _first_spaced(layouts)) >= 0:
            return layouts[found]


@cached_jit()
def _first_spaced(layouts: np.ndarray) -> int:
    """Return the index of the first of `layouts` `[N, count, 2]` that keeps the spacing, or -1."""
    for number, spots in enumerate(layouts):
        spaced = True
        for a in range(len(spots)):
            for b in range(a):
                spaced &= (spots[a, 0] - spots[b, 0]) ** 2 + (spots[a, 1] - spots[b, 1]) ** 2 > _SPACING**2
        if spaced:
            return number
    return -1
