"""Training iterations on `libero_90`, with `lean` physics and the `fast` renderer, beside those of another checkout.

python benchmarks/libero_iteration.py BASELINE [--iterations 1] [--warm] [key=value ...]

Each side plays and learns from the same episodes in a process of its own, with its own default sizes. The first
iteration begins with none of its scenes loaded. With --warm its tasks have been built once before, and are kept or
not, as later in a run. Exits with status 1 if the iterations are not twice as fast as the baseline's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from vla_rl.training.loop import run_iteration

_JOB = ("sim=libero", "sim.suite=libero_90", "sim.physics=lean", "sim.renderer=fast", "policy=pi0_tiny", "device=cpu")
_AS_FOR_PI0 = ("algo.episodes=32",)  # `sim=libero`'s, which the tiny policy's settings lower
_PACKAGES = ("", "policies", "simulators", "real_robot")
_TARGET = 2.0

# Workers import this as `sitecustomize`. It adds a line to a file for each task that one of them builds.
_COUNTING = """
import os, sys

def count(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".bddl"):
        with open(os.environ["LOADS"], "a") as file:
            print(os.getpid(), arguments[0], file=file)

sys.addaudithook(count)
"""


def usage() -> tuple[float, float]:
    """CPU seconds and resident GiB of this process and its workers."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(each.cpu_times()[:2]) for each in family), sum(each.memory_info().rss for each in family) / 2**30


def iterate(iterations: int, warm: bool, arguments: list[str]) -> None:
    """Prints a line of JSON for each iteration, of whichever checkout is on the path."""
    import torch

    from vla_rl.algorithms.base import Setup
    from vla_rl.config.settings import load_settings
    from vla_rl.contracts import Episode
    from vla_rl.evaluation.plans import training_plan
    from vla_rl.training.settings import TrainSettings

    settings, loads = load_settings(TrainSettings, [*_JOB, *_AS_FOR_PI0, *arguments]), Path(os.environ["LOADS"])
    with settings.sim.open() as env:
        setup = Setup(env.spec, settings.policy, settings.sampler, None, 0, torch.device("cpu"), loads.parent)
        algorithm = settings.algo.start(setup)
        algorithm.prepare(env)
        # Imports and Numba's kernels are paid for once in a run. The first iteration does not play this scene.
        slots = list(range(env.slots))
        env.reset(slots, [Episode(env.spec.suite, env.spec.tasks[-1].index, "val", slot) for slot in slots])
        plan = training_plan(env.spec, 1, range(settings.algo.episodes))
        runs = [[each for n, each in enumerate(plan) if n * env.slots // len(plan) == slot] for slot in slots]
        while warm and (busy := [slot for slot in slots if runs[slot]]):
            env.reset(busy, [runs[slot].pop(0) for slot in busy])
        for number in range(iterations):
            loads.write_text("")
            began, cpu_s = time.monotonic(), usage()[0]
            outcomes = run_iteration(algorithm, env, number).outcomes
            wall_s, (cpu_now, gib) = time.monotonic() - began, usage()
            row = {"wall_s": wall_s, "cpu_s": cpu_now - cpu_s, "gib": gib, "actions": sum(o.steps for o in outcomes)}
            row["loads"] = len(set(loads.read_text().splitlines()))
            print(json.dumps({**row, "episodes": [str(each.episode) for each in outcomes]}), flush=True)


def measure(name: str, checkout: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_COUNTING)
        path = os.pathsep.join([folder, *(str(checkout / package) for package in _PACKAGES)])
        variables = {"PYTHONPATH": path, "LOADS": str(Path(folder, "loads")), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, str(Path(__file__).resolve()), "--inside", *sys.argv[1:]]
        done = subprocess.run(command, env=os.environ | variables, cwd=checkout, stdout=subprocess.PIPE, check=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]
    for number, row in enumerate(rows, start=1):
        cells = f"{row['actions']} | {row['loads']} | {row['wall_s']:.1f} | {row['cpu_s']:.1f} | {row['gib']:.1f}"
        print(f"| {name} | {number} | {cells} |", flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", help="the folder of another checkout")
    parser.add_argument("--iterations", type=int, default=1)
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options, arguments = parser.parse_known_args()
    if options.inside:
        iterate(options.iterations, options.warm, arguments)
        return 0
    if not Path(options.baseline, "vla_rl").is_dir():
        parser.error(f"{options.baseline} is no checkout of vla-rl")
    print("| Checkout | Iteration | Actions | Tasks loaded | Wall s | CPU s | GiB |\n|---|---|---|---|---|---|---|")
    theirs = measure("Baseline", Path(options.baseline).resolve())
    ours = measure("This one", Path(__file__).resolve().parents[1])
    if [row["episodes"] for row in theirs] != [row["episodes"] for row in ours]:
        print("The two checkouts played different episodes.", file=sys.stderr)
        return 2
    wall, cpu = (sum(row[key] for row in theirs) / sum(row[key] for row in ours) for key in ("wall_s", "cpu_s"))
    print(f"\n{wall:.2f}x as fast by the clock, and {cpu:.2f}x in CPU time.")
    return 0 if wall >= _TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
