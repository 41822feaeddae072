"""Stock LIBERO stepping against `sim=libero` in one process: CPU time per action, and fidelity.

Exits with status 1 if a mode misses its speed-up or its fidelity in any suite. The fast renderer's pictures are
measured by libero_rendering.py.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tests.sims.libero.reference import run_stock
from tests.sims.reference import TOLERANCE, Errors, StockEpisode
from vla_rl.contracts import Episode, InputError
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.suites import STEP_LIMITS


@dataclass(frozen=True)
class Mode:
    physics: str
    renderer: str
    required: float  # speed-up over stock, whose cameras are off if ours are

    def faithful(self, errors: Errors) -> bool:
        if self.physics == "lean":
            return errors.qpos <= 1e-4
        return max(errors.qpos, errors.qvel, errors.observed) <= TOLERANCE and errors.verdicts == errors.frames == 0


MODES = Mode("exact", "none", 2.5), Mode("lean", "none", 4), Mode("exact", "opengl", 7), Mode("lean", "fast", 15)


def script(config: LiberoConfig, episode: Episode, count: int) -> np.ndarray:
    """The expert's pick and place where there is one. Elsewhere the hand wanders down among the objects."""
    if config.suite != "libero_object":
        moves = np.random.default_rng(0).uniform(-1, 1, (count, 7)) * [0.6, 0.6, 0.4, 0.2, 0.2, 0.2, 1]
        return (np.repeat(moves, 5, axis=0)[:count] + np.array([0.3, 0, -0.4, 0, 0, 0, 0])).astype(np.float32)
    world, actions = replace(config, renderer="none").make_world(), []
    world.reset(episode)
    while len(actions) < count and not (actions and world.act(actions[-1])):
        actions.append(world.expert_action(0.5))
    world.close()
    return np.array(actions)


def measure(config: LiberoConfig, episode: Episode, stock: StockEpisode, chunk: int) -> tuple[float, Errors]:
    """CPU seconds per action over stock's actions, and the errors of each action from stock's state."""
    world: Any = config.make_world()
    world.reset(episode)
    errors = stock.errors(world, frames_every=chunk if config.renderer == "opengl" else None)
    with config.open() as env:
        env.reset([0], [episode])  # loading, compiling and resets are not timed
        steps, began = 0, time.process_time()
        for first in range(0, len(stock.actions), chunk):
            step = env.step([0], stock.actions[None, first : first + chunk])
            steps += int(step.steps[0])
            if step.terminated[0] or step.truncated[0]:
                break
        cpu_s = time.process_time() - began
    world.close()
    return cpu_s / steps, errors


def report(config: LiberoConfig, task: int, actions: int, chunk: int) -> bool:
    """Print one suite's rows. True if all pass."""
    episode, passed = Episode(config.suite, task, "test", 0), True
    moves = script(config, episode, actions)
    for mode in MODES:
        if mode.physics == "exact":  # the next mode shares this run
            stock = run_stock(replace(config, renderer=mode.renderer), episode, moves)
        stock_s = stock.cpu_s / len(stock.actions)
        ours_s, errors = measure(replace(config, physics=mode.physics, renderer=mode.renderer), episode, stock, chunk)
        good = mode.faithful(errors) and stock_s / ours_s >= mode.required
        frames = f"{errors.frames} differ" if errors.frames else "identical" if mode.renderer == "opengl" else ""
        print(
            f"| {config.suite} | {mode.physics}, {mode.renderer} | {1000 * stock_s:.1f} | {1000 * ours_s:.2f} "
            f"| {stock_s / ours_s:.1f}× | {errors.qpos:.1g} | {errors.qvel:.1g} | {errors.verdicts} | {frames} "
            f"| {'met' if good else 'MISSED'} |",
            flush=True,
        )
        passed &= good
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(STEP_LIMITS), default=list(STEP_LIMITS))
    parser.add_argument("--task", type=int, default=0, help="index in each suite")
    parser.add_argument("--chunk", type=int, default=10, help="actions per observation")
    parser.add_argument("--chunks", type=int, default=8, help="chunks to time in each suite")
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--assets", help="as sim.assets")
    args = parser.parse_args()
    if min(args.chunk, args.chunks) < 1:
        parser.error("--chunk and --chunks must be at least 1")

    os.environ.setdefault("LP_NUM_THREADS", "1")  # software OpenGL on one thread, as in a worker
    actions = args.chunks * args.chunk
    shared = {"tasks": args.task, "max_steps": actions, "image_size": args.image_size, "assets": args.assets}
    configs = [LiberoConfig(suite=suite, workers=0, **shared) for suite in args.suites]
    specs = [config.spec() for config in configs]
    print(f"OpenGL: {specs[0].protocol['renderer']}")
    print(f"Two {args.image_size} px cameras, {args.chunks} chunks of {args.chunk}; CPU ms per action\n")
    print("| Suite | Mode | Stock | Ours | Speed-up | qpos error | qvel error | Other verdicts | Frames | Target |")
    print("|---" * 10 + "|")
    passed = [report(config, args.task, actions, args.chunk) for config in configs]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
