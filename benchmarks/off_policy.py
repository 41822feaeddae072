"""The off-policy recipes, and all four kinds of RL on `insert` from one start, with their learning curves.

python benchmarks/off_policy.py runs/off-policy [--rows residual_insert] [--seeds 0 1 2] [--picture FILE.png]

Each run has one thread and no worker, so several of these commands can share a machine and a folder. Runs that
the folder already holds are not repeated.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter
from measure import Measured, run

import vla_rl

_INSERT = "sim.suite=insert policy=mini_insert val.episodes=50"
_ROWS = {
    "residual_insert": "recipe=residual_insert",
    "dsrl_pick_place": "recipe=dsrl_pick_place",
    "rlpd_reach": "recipe=rlpd_reach",
    "fast_insert": "recipe=fast_insert",
    "ogpo_pick_place": "algo=ogpo",
    "ogpo_stack": "algo=ogpo sim.suite=stack",
    "dsrl_insert": f"recipe=dsrl_pick_place {_INSERT} algo.max_actions=60000 val.every=5",
    "rlpd_insert": f"algo=rlpd {_INSERT} algo.encoder=frozen val.every=10",
    "ppo_insert": f"algo=ppo {_INSERT} algo.iterations=42 val.every=3",
}
_DEMONSTRATIONS = {"rlpd_reach": "recipe=rlpd_reach", "rlpd_insert": "sim.suite=insert data.episodes_per_task=10"}
_CURVES = {
    "residual_insert": ("Residual RL", "#1565c0"),
    "dsrl_insert": ("DSRL", "#2e9e6b"),
    "rlpd_insert": ("RLPD, on the base's features, with 20 demonstrations", "#d9822b"),
    "ppo_insert": ("PPO", "#616e7c"),
}


def train(folder: Path, name: str, seed: int) -> Measured:
    arguments = [*_ROWS[name].split(), f"seed={seed}", "sim.workers=0"]
    if name in _DEMONSTRATIONS:
        arguments.append(f"data.path={(data := folder / f'{name}-data')}")
        if not data.exists():
            vla_rl.collect(*_DEMONSTRATIONS[name].split(), *arguments[-2:])
    return run("train", folder / f"{name}-{seed}", *arguments)


def draw(results: dict[str, list[Measured]], file: Path) -> None:
    """Lines are the seeds' mean, between validations by interpolation. Bands span the seeds."""
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour) in _CURVES.items():
        curves = [
            [(0, each.summary["start_val"])]
            + [(row["env_steps"], row["val_success"]) for row in each.metrics if "val_success" in row]
            for each in results.get(name, ())
        ]
        if curves:
            actions = np.linspace(0, min(curve[-1][0] for curve in curves), 200)
            success = np.array([np.interp(actions, *zip(*curve, strict=True)) for curve in curves])
            axes.plot(actions, success.mean(axis=0), color=colour, label=label)
            axes.fill_between(actions, success.min(axis=0), success.max(axis=0), color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="Actions spent on learning", ylabel="Success on val", ylim=(0, 1.01))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--picture", type=Path, help="where to draw the curves of the `insert` rows")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    results = {}
    print(
        "| Run | `test` episodes | Before, % | After, % | Most actions | Longest run, s | Its CPU s |\n"
        + "|---" * 7
        + "|"
    )
    for name in options.rows:
        runs = results[name] = [train(options.folder, name, seed) for seed in options.seeds]
        before, after = (
            ", ".join(f"{100 * r.summary[stage]['success']:.1f}" for r in runs) for stage in ("before", "after")
        )
        actions, longest = max(each.summary["env_steps"] for each in runs), max(runs, key=lambda each: each.seconds)
        costs = f"{actions:,} | {longest.seconds:.0f} | {longest.cpu_s:.0f}"
        print(f"| `{name}` | {longest.summary['after']['episodes']} | {before} | {after} | {costs} |", flush=True)
    if options.picture:
        draw(results, options.picture)


if __name__ == "__main__":
    main()
