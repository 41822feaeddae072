"""Stock LIBERO stepping against `sim=libero` in one process: CPU time per action, and exact equality.

Exits with status 1 if any frame or state differs, or if a speed-up is below `--required`.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import Episode, InputError, Observation
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.reference import run_stock
from vla_rl_sims.libero.suites import STEP_LIMITS


@dataclass(frozen=True)
class Result:
    stock_ms: float
    ours_ms: float
    equal: bool

    @property
    def speed_up(self) -> float:
        return self.stock_ms / self.ours_ms


def measure(config: LiberoConfig, task: int, chunks: np.ndarray) -> Result:
    """Run `chunks` `[N, C, 7]` from the task's first official start state. Resets are not timed."""
    episode = Episode(config.suite, task, "test", 0)
    stock = run_stock(config, episode, np.concatenate(chunks))
    with config.open() as env:
        seen: dict[int, Observation] = {0: env.reset([0], [episode])}
        steps, began = 0, time.process_time()
        for chunk in chunks:
            step = env.step([0], chunk[None])
            steps += int(step.steps[0])
            seen[steps] = step.observation
            if step.terminated[0] or step.truncated[0]:
                break
        cpu_s = time.process_time() - began
    stock_steps = len(stock.observations) - 1
    equal = steps == stock_steps and not any(
        stock.differences(
            at,
            {role: frames[0] for role, frames in observation.images.items()},
            {name: values[0] for name, values in observation.state.items()},
        )
        for at, observation in seen.items()
    )
    return Result(1000 * stock.cpu_s / stock_steps, 1000 * cpu_s / steps, equal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(STEP_LIMITS), default=list(STEP_LIMITS))
    parser.add_argument("--task", type=int, default=0, help="index in each suite")
    parser.add_argument("--chunk", type=int, default=10, help="actions per observation")
    parser.add_argument("--chunks", type=int, default=6, help="chunks to time in each suite")
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--assets", help="as sim.assets")
    parser.add_argument("--required", type=float, default=5.0, help="the least speed-up that passes")
    args = parser.parse_args()
    if min(args.chunk, args.chunks) < 1:
        parser.error("--chunk and --chunks must be at least 1")

    os.environ.setdefault("LP_NUM_THREADS", "1")  # software OpenGL on one thread, as in a worker
    chunks = np.random.default_rng(0).uniform(-0.5, 0.5, (args.chunks, args.chunk, 7)).astype(np.float32)
    configs = [
        LiberoConfig(
            suite=suite,
            tasks=args.task,
            max_steps=args.chunks * args.chunk,
            workers=0,
            image_size=args.image_size,
            assets=args.assets,
        )
        for suite in args.suites
    ]
    print(f"Renderer: {configs[0].spec().protocol['renderer']}")
    print(f"Two {args.image_size} px cameras, {args.chunks} chunks of {args.chunk}; CPU ms per action\n")
    print("| Suite | Stock | sim=libero | Speed-up | Frames and states |\n|---|---|---|---|---|")
    passed = True
    for config in configs:
        result = measure(config, args.task, chunks)
        passed &= result.equal and result.speed_up >= args.required
        print(
            f"| {config.suite} | {result.stock_ms:.1f} | {result.ours_ms:.1f} | {result.speed_up:.1f}× "
            f"| {'identical' if result.equal else 'DIFFERENT'} |",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
