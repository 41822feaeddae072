"""Every sampler and algorithm on `pick_place`, each from its own few-shot start.

python benchmarks/recipes.py runs/recipes [--rows mini_grpo default_40] [--seeds 0 1 2]

Each run has one thread and no worker, so several of these commands can share a machine and a folder. Runs that
the folder already holds are not repeated.
"""

import argparse
import os
from pathlib import Path
from statistics import fmean

from measure import run

_ROWS = {
    **{name: (f"recipe={name}",) for name in ("mini_flow_noise", "mini_dppo", "mini_token_ppo", "mini_grpo")},
    "default_40": ("algo.iterations=40",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Run | Before, % | After, % | Least gain | Actions, mean | Longest run, CPU s |\n|---|---|---|---|---|---|")
    for name in options.rows:
        runs = [
            run("train", options.folder / f"{name}-{seed}", *_ROWS[name], f"seed={seed}", "sim.workers=0")
            for seed in options.seeds
        ]
        before, after = ([100 * each.summary[stage]["success"] for each in runs] for stage in ("before", "after"))
        scores = " | ".join(", ".join(f"{value:.1f}" for value in values) for values in (before, after))
        gain = min(end - start for start, end in zip(before, after, strict=True))
        actions, seconds = fmean(each.summary["env_steps"] for each in runs), max(each.cpu_s for each in runs)
        print(f"| `{name}` | {scores} | {gain:+.1f} | {actions:,.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
