"""The default job for several seeds, against its own start and against shuffled instructions.

python benchmarks/learning.py runs/learning [--seeds 0 1 2] [--set key=value ...] [--train key=value ...]
"""

import argparse
from pathlib import Path

from measure import percent, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], help="settings that both train and eval take")
    parser.add_argument("--train", nargs="+", default=[], help="settings that only train takes")
    options = parser.parse_args()
    print("| Seed | Before, % | After, % | Instructions shuffled, % | Actions | Time, s | Peak memory, GiB |")
    print("|---|---|---|---|---|---|---|")
    for seed in options.seeds:
        folder, common = options.folder / f"seed{seed}", [f"seed={seed}", *options.set]
        trained = run("train", folder, *common, *options.train)
        control = f"policy.path={folder / 'policy'}", "eval.shuffle_instructions=true"
        shuffled = run("eval", options.folder / f"seed{seed}-shuffled", *control, *common)
        scores = trained.summary["before"], trained.summary["after"], shuffled.summary["eval"]
        costs = f"{trained.summary['env_steps']:,} | {trained.seconds:.0f} | {trained.peak_gib:.1f}"
        print(f"| {seed} | {' | '.join(map(percent, scores))} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
