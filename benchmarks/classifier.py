"""Held-out precision and recall of the success classifier, from the shipped policies' episodes on tabletop.

python benchmarks/classifier.py runs/classifiers [--suites insert pick_place] [--seeds 0 1 2] [--state all none]

Each run has one thread and no worker. Runs that the folder already holds are not repeated.
"""

import argparse
import os
from itertools import product
from pathlib import Path
from typing import Any

from measure import run

_POLICIES = {"insert": "mini_insert"}
_STATE = {"all": "null", "none": "[]"}
_COLUMNS = {
    "precision": "Precision, %",
    "recall": "Recall, %",
    "false_positive_frames": "Failure frames accepted",
    "false_positive_episodes": "Episodes with one",
    "rewarded_failures": "Failed episodes with one",
    "other_task_accepted": "Accepted for another task",
}


def _cell(name: str, rate: dict[str, Any] | None) -> str:
    if rate is None:
        return ""
    if name not in ("precision", "recall"):
        return f"{rate['count']} of {rate['of']:,}"
    return f"{100 * rate['value']:.1f} ({100 * rate['ci95'][0]:.1f}–{100 * rate['ci95'][1]:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--suites", nargs="+", default=["insert", "pick_place"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--state", nargs="+", choices=_STATE, default=["all"])
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"| Suite | State | Seed | {' | '.join(_COLUMNS.values())} | CPU s | Peak GiB |")
    print("|---" * (len(_COLUMNS) + 5) + "|")
    for suite, state, seed in product(options.suites, options.state, options.seeds):
        arguments: tuple[str, ...] = (
            f"sim.suite={suite}",
            f"classifier.state={_STATE[state]}",
            f"seed={seed}",
            "sim.workers=0",
        )
        arguments += (f"policy={_POLICIES.get(suite, 'mini')}",)
        measured = run("classifier", options.folder / f"{suite}-{state}-{seed}", *arguments)
        cells = " | ".join(_cell(name, measured.summary[name]) for name in _COLUMNS)
        print(
            f"| `{suite}` | {state} | {seed} | {cells} | {measured.cpu_s:.0f} | {measured.peak_gib:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
