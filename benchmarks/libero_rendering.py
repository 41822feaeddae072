"""`sim.renderer=fast` against MuJoCo's OpenGL on the same states: likeness, masks and CPU time.

Exits with status 1 if a frame or a mask is below what is required.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vla_rl.contracts import Episode, InputError
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.osc.config import CAMERAS
from vla_rl_sims.osc.opengl import working_opengl
from vla_rl_sims.robosuite import RobosuiteConfig

TASKS = ("libero_spatial:0", "libero_object:0", "libero_goal:0", "libero_10:0", "libero_90:0")
REQUIRED_PSNR, REQUIRED_OVERLAP = 25.0, 0.9
SLIVER = 50  # pixels; a smaller mask is all edge
# The start, then down among the objects, then sideways with the hand tilted and closed.
_MOVES = (None, (0.3, -0.2, -0.55, 0.0, 0.1, 0.2, -1.0), (0.2, 0.6, -0.1, 0.2, -0.1, 0.0, 1.0))
_ACTIONS_PER_MOVE = 20


@dataclass(frozen=True)
class Pair:
    """One camera's picture from both renderers, and the geom at each pixel."""

    opengl: np.ndarray
    fast: np.ndarray
    opengl_geoms: np.ndarray
    fast_geoms: np.ndarray

    @property
    def psnr(self) -> float:
        return 10 * math.log10(255**2 / max(np.square(self.opengl - self.fast.astype(float)).mean(), 1e-9))

    def overlaps(self, model: Any) -> dict[str, float]:
        """Intersection over union for the robot, the room, and each fixture and object that shows."""
        roots = np.append(model.body_rootid[model.geom_bodyid], -1)
        a, b = roots[self.opengl_geoms], roots[self.fast_geoms]
        unions = {root: ((a == root) | (b == root)).sum() for root in np.union1d(a, b) if root >= 0}
        return {model.body(r).name: ((a == r) & (b == r)).sum() / n for r, n in unions.items() if n >= SLIVER}


class Comparison:
    """Both renderers on one task. MuJoCo must be imported after a world is made, which chooses its OpenGL."""

    def __init__(self, simulation: Any, size: int) -> None:
        from vla_rl_sims.osc.cameras import OpenGLCameras
        from vla_rl_sims.osc.simulation import compile_model
        from vla_rl_sims.rendering.textured import TexturedRenderer

        self.model, self._size, model = simulation.model, size, compile_model(simulation.xml)
        self._cameras = [model.camera(name).id for name in CAMERAS.values()]
        self.opengl = OpenGLCameras(model, CAMERAS, size, working_opengl().backend)
        began = time.process_time()
        self.fast = TexturedRenderer(model, groups=(1, 2))
        self.build_s = time.process_time() - began
        self.fast.follow(self.model)

    def draw_opengl(self, data: Any) -> list[np.ndarray]:
        return list(self.opengl.draw(self.model, data).values())

    def draw_fast(self, data: Any) -> list[np.ndarray]:
        snapshot = self.fast.capture(data)
        return [self.fast.draw(snapshot, camera, self._size, self._size) for camera in self._cameras]

    def segment_fast(self, data: Any) -> list[np.ndarray]:
        snapshot = self.fast.capture(data)
        return [self.fast.segment(snapshot, camera, self._size, self._size) for camera in self._cameras]

    def pairs(self, data: Any) -> list[Pair]:
        drawn = self.draw_opengl(data), self.draw_fast(data)
        return list(map(Pair, *drawn, self._segment_opengl(data), self.segment_fast(data)))

    def _segment_opengl(self, data: Any) -> list[np.ndarray]:
        import mujoco

        scene, sites = self.opengl._scene, self.opengl._options.sitegroup
        flags, shown = [int(mujoco.mjtRndFlag.mjRND_SEGMENT), int(mujoco.mjtRndFlag.mjRND_IDCOLOR)], sites.copy()
        scene.flags[flags], sites[:] = 1, 0
        frames = self.draw_opengl(data)
        scene.flags[flags], sites[:] = 0, shown
        geoms = np.array([-1, *(geom.objid for geom in scene.geoms[: scene.ngeom])])
        return [geoms[frame @ [1, 256, 65536]] for frame in frames]


def moments(world: Any) -> Iterator[Any]:
    """Moves the arm of a world that has been reset, and yields its poses along the way."""
    for move in _MOVES:
        for _ in range(_ACTIONS_PER_MOVE if move else 0):
            world.act(np.array(move))
        yield world.posed()


def cpu_ms(draw: Callable[[Any], object], data: Any, repeats: int) -> float:
    began = time.process_time()
    for _ in range(repeats):
        draw(data)
    return 1000 * (time.process_time() - began) / repeats


def save_picture(columns: Sequence[Pair], path: Path) -> None:
    rows = {"OpenGL": [pair.opengl for pair in columns], "fast": [pair.fast for pair in columns]}
    picture = Image.fromarray(np.vstack([np.hstack(row) for row in rows.values()]))
    for index, label in enumerate(rows):
        corner = 6, 4 + index * picture.height // 2
        ImageDraw.Draw(picture).text(corner, label, "white", font_size=16, stroke_width=2, stroke_fill="black")
    picture.quantize(256, kmeans=2).save(path, optimize=True)


def measure(task: str, size: int) -> tuple[list[Pair], bool]:
    """Prints one row. Returns the frames, and whether they are good enough."""
    suite, _, index = task.partition(":")
    if not index.isdigit():
        raise InputError(f"{task!r} is not a task. Write SUITE:NUMBER, such as libero_goal:3.")
    config = (RobosuiteConfig if suite == "robosuite" else LiberoConfig)(suite=suite, tasks=[int(index)])
    config.describe()
    world = config.make_world()
    world.reset(Episode(suite, int(index), "test", 0))
    both = Comparison(world.simulation, size)
    pairs, times = [], []
    for data in moments(world):
        pairs += both.pairs(data)
        times.append((cpu_ms(both.draw_opengl, data, 1), cpu_ms(both.draw_fast, data, 20)))
    both.opengl.close()
    world.close()
    psnr, (opengl_ms, fast_ms) = [pair.psnr for pair in pairs], np.mean(times, axis=0)
    overlap = min(min(pair.overlaps(both.model).values()) for pair in pairs)
    likeness = f"{min(psnr):.1f} | {np.mean(psnr):.1f} | {overlap:.3f}"
    print(f"| `{task}` | {likeness} | {opengl_ms:.0f} | {fast_ms:.1f} | {both.build_s:.1f} |", flush=True)
    return pairs, min(psnr) >= REQUIRED_PSNR and overlap >= REQUIRED_OVERLAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", default=TASKS, metavar="SUITE:NUMBER", help="of LIBERO, or robosuite:0 to 2"
    )
    parser.add_argument("--size", type=int, default=256, help="pixels per side")
    parser.add_argument("--picture", type=Path, help="a PNG to write, with one frame of each task")
    arguments = parser.parse_args()
    print("| Task | Least PSNR | Mean PSNR | Least IoU | OpenGL, ms | Fast, ms | Set-up, s |\n" + "|---" * 7 + "|")
    try:
        results = [measure(task, arguments.size) for task in arguments.tasks]
    except InputError as error:
        sys.exit(str(error))
    if arguments.picture:  # the scene camera in mid-episode and the wrist camera at the start, in turn
        save_picture([pairs[(2, 1)[i % 2]] for i, (pairs, _) in enumerate(results)], arguments.picture)
    if not all(good for _, good in results):
        sys.exit(f"Required: a PSNR of {REQUIRED_PSNR} dB and an IoU of {REQUIRED_OVERLAP}.")


if __name__ == "__main__":
    main()
