"""PPO and residual RL on Gymnasium's `Reacher-v5`, which has a dense reward and no success.

python benchmarks/dense_reward.py runs/dense [--seeds 0 1 2]

PPO starts from random weights. Residual RL corrects a policy whose PPO run was stopped half way.
"""

import argparse
import os
from pathlib import Path

from measure import run

_TASK = "sim=gymnasium", "sim.suite=Reacher-v5", "sim.instruction=reach", "sim.workers=0", "reward=env"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Run | Seed | Return before | Return after | Actions | CPU s |\n|---|---|---|---|---|---|")
    for seed in options.seeds:
        jobs = {
            "ppo": ("policy=mini_blind", "algo.iterations=30"),
            "half_ppo": ("policy=mini_blind", "algo.iterations=15"),
            "residual": ("algo=residual", f"policy.path={options.folder / f'half_ppo-{seed}' / 'policy'}"),
        }
        for name, job in jobs.items():
            done = run("train", options.folder / f"{name}-{seed}", *_TASK, *job, f"seed={seed}")
            returns = " | ".join(f"{done.summary[stage]['mean_return']:.1f}" for stage in ("before", "after"))
            print(f"| `{name}` | {seed} | {returns} | {done.summary['env_steps']:,} | {done.cpu_s:.0f} |", flush=True)


if __name__ == "__main__":
    main()
