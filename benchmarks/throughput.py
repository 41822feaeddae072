"""Actions per second of the batched simulators on CUDA, against the CPU version of the same task in the same run.

python benchmarks/throughput.py tabletop|maniskill [--slots 1024] [--add 'sim=isaac_stack sim.slots=64'] [--cpu-only]
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch

from vla_rl.commands.conform import ConformSettings
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError, Observation
from vla_rl.evaluation.plans import training_plan
from vla_rl.rollout.play import EpisodeState, Player, play

CHUNK = 5
PAIRS = {
    "tabletop": ("sim=tabletop", "sim=tabletop_warp"),
    "maniskill": ("sim=maniskill sim.device=cpu sim.slots=8", "sim=maniskill"),
}


class Wanderer(Player):
    def __init__(self, size: int) -> None:
        self._size = size

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        return np.stack([each.rng.uniform(-0.3, 0.3, (CHUNK, self._size)) for each in playing])


def measure(arguments: list[str]) -> float:
    """One episode per slot, resets and frames included, after as many that compile kernels and shaders."""
    with load_settings(ConformSettings, arguments).sim.open() as env:
        for seed in range(2):
            plan, began = training_plan(env.spec, seed, range(env.slots)), time.perf_counter()
            outcomes = play(env, plan, Wanderer(env.spec.action.size), seed)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        return sum(outcome.steps for outcome in outcomes) / (time.perf_counter() - began)


def row(settings: str, baseline: float | None = None) -> float:
    """In a process of its own: PhysX cannot move to the GPU once it has run on the CPU."""
    done = subprocess.run([sys.executable, __file__, f"--one={settings}"], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    rate = float(done.stdout.rpartition("actions/s")[2].split()[0])
    print(f"| `{settings}` | {rate:,.0f} | {'' if baseline is None else f'{rate / baseline:.2f}×'} |", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="?", choices=PAIRS, default="tabletop")
    parser.add_argument("--slots", type=int, default=1024, help="of each batch")
    parser.add_argument("--add", action="append", default=[], help="the settings of a further row")
    parser.add_argument("--cpu-only", action="store_true", help="run the batched simulators on the CPU too")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        try:
            print("actions/s", measure(shlex.split(options.one)))
        except InputError as error:
            sys.exit(f"Error: {error}")
        return
    if not (options.cpu_only or torch.cuda.is_available()):
        parser.error("there is no CUDA device. Add --cpu-only to measure without one.")
    device = "cpu" if options.cpu_only else "cuda"
    print("No GPU" if options.cpu_only else torch.cuda.get_device_name())
    print("\n| Settings | Actions/s | Against the row above |\n|---|---|---|")
    on_cpu, batched = PAIRS[options.tasks]
    row(f"{batched} sim.device={device} sim.slots={options.slots}", row(on_cpu))
    for settings in options.add:
        row(settings)


if __name__ == "__main__":
    main()
