"""Rollout throughput with more workers, with overlap, and through Ray. It wants two free cores.

python benchmarks/scaling.py runs/scaling [--only overlap libero] [--repeats 5]
"""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from measure import run

from vla_rl.contracts import Observation
from vla_rl.evaluation.plans import training_plan
from vla_rl.rollout.play import EpisodeState, Player, play
from vla_rl_sims.tabletop import TabletopConfig

# The policy does not learn, so every run plays the same episodes. The first iteration builds the tasks.
_ROLLOUTS = ("algo.iterations=6", "algo.critic_warmup=6", "algo.patience=null", "algo.episodes=8", "sim.slots=8")
_BRIEF = ("sim.tasks=0", "eval.episodes=1", "eval.videos=0", "val.episodes=0")
_LIBERO = {
    "Exact physics, 256 pixels": ("sim=libero", "policy=mini_blind", "sim.renderer=fast", "sim.max_steps=40"),
    "`recipe=libero_mini`": ("recipe=libero_mini", "algo.episodes=16", "sim.slots=16", "sim.max_steps=80"),
}
_RUNS = {
    "One worker": ("sim.workers=1",),
    "Two": ("sim.workers=2",),
    "Two on Ray": ("sim.workers=2", "runtime=ray"),
    "Two as separate actors": ("sim.workers=2", "runtime=ray", "runtime.placement=separate"),
}


class Busy(Player):
    """Keeps a core busy for a set time per row, and leaves the arm where it is."""

    overlaps = True

    def __init__(self, row_s: float) -> None:
        self._row_s = row_s

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        end = time.thread_time() + self._row_s * len(playing)
        while time.thread_time() < end:
            pass
        return np.zeros((len(playing), 4, 7), np.float32)


def overlap() -> None:
    """One worker simulates the tabletop, and the policy is made to cost what that does."""

    def timed(groups: int, row_s: float) -> tuple[float, int]:
        with TabletopConfig(workers=1, slots=32, groups=groups).open() as env:
            plan = training_plan(env.spec, 0, range(256))
            play(env, plan[:32], Busy(0), 0)
            began = time.perf_counter()
            outcomes = play(env, plan, Busy(row_s), 0)
            return time.perf_counter() - began, sum(-(-each.steps // 4) for each in outcomes)

    simulate_s, rows = timed(1, 0)
    turns_s, overlapped_s = (timed(groups, simulate_s / rows)[0] for groups in (1, 2))
    print(f"Simulation and inference take {simulate_s:.1f} s each: {turns_s:.1f} s in turns, and ", end="")
    print(f"{overlapped_s:.1f} s in two groups, which is {turns_s / overlapped_s:.2f}× as fast.", flush=True)


def rate(folder: Path, *arguments: str) -> float:
    first, *rest = run("train", folder, *_ROLLOUTS, *_BRIEF, *arguments).metrics
    return (rest[-1]["env_steps"] - first["env_steps"]) / sum(each["simulate_s"] + each["infer_s"] for each in rest)


def libero(folder: Path, repeats: int) -> None:
    """The kinds of run take turns, so that a machine whose speed drifts treats them alike."""
    print(f"| Actions a second | {' | '.join(_RUNS)} |\n|{'---|' * (len(_RUNS) + 1)}")
    for row, (name, sim) in enumerate(_LIBERO.items()):
        rates = [
            [rate(folder / f"{row}-{column}-{turn}", *sim, *each) for column, each in enumerate(_RUNS.values())]
            for turn in range(repeats)
        ]
        cells = [f"{np.median(each):.1f} ({min(each):.1f}–{max(each):.1f})" for each in np.transpose(rates)]
        one, two, *on_ray = np.median(rates, axis=0)
        ratios = ["", f", {two / one:.2f}×", *(f", {each / two - 1:+.0%}" for each in on_ray)]
        print(f"| {name} | {' | '.join(map(str.__add__, cells, ratios))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["overlap", "libero"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if "overlap" in options.only:
        overlap()
    if "libero" in options.only:
        libero(options.folder, options.repeats)


if __name__ == "__main__":
    main()
