"""Small versions of the large architectures on `reach`: demonstrations, `sft` from random weights, then RL.

python benchmarks/small_models.py runs/small [--recipes reach_pi0] [--seed 0]
"""

import argparse
import os
from pathlib import Path

from measure import percent, run

import vla_rl

_RECIPES = ("reach_pi0", "reach_diffusion", "reach_openvla")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=_RECIPES, default=_RECIPES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    rows = []
    for name in options.recipes:
        folder, common = options.folder / name, (f"recipe={name}", f"seed={options.seed}")
        if not (folder / "data").exists():
            vla_rl.collect(*common, f"data.path={folder / 'data'}", "sim.workers=0")
        tuned = run("sft", folder / "sft", *common, f"data.path={folder / 'data'}", "policy.train=full")
        trained = run("train", folder / "train", *common, f"policy.path={folder / 'sft' / 'policy'}", "sim.workers=0")
        scores = " | ".join(percent(trained.summary[stage]) for stage in ("before", "after"))
        costs = f"{trained.summary['env_steps']:,} | {trained.cpu_s:.0f}"
        episodes = trained.summary["after"]["episodes"]
        rows.append(f"| `{name}` | {tuned.summary['demonstrations']:,} | {episodes} | {scores} | {costs} |")
    print("| Recipe | Demonstrations | `test` episodes | Before, % | After, % | Actions | `train`, CPU s |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
