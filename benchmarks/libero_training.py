"""Time and memory of training pi0 on LIBERO. The weights are random, so this measures cost, not learning.

python benchmarks/libero_training.py runs/tiny                    # pi0_tiny, with its defaults
python benchmarks/libero_training.py runs/full --checkpoint DIR   # one small iteration at full size

`benchmarks/pi0_random_checkpoint.py DIR` writes a full-size checkpoint.
"""

import argparse
from pathlib import Path

from measure import run

# One episode of two chunks: on a CPU, each observation takes the full-size backbone most of a minute.
_ONE_SMALL_ITERATION = (
    *("sim.tasks=0", "sim.max_steps=20", "sim.slots=1", "eval.episodes=1", "val.episodes=0"),
    *("algo.iterations=1", "algo.episodes=1", "algo.critic_warmup=0", "algo.epochs=2", "algo.minibatches=1"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args()
    full = ["policy=pi0", f"policy.path={options.checkpoint}", *_ONE_SMALL_ITERATION]
    result = run("train", options.folder, "sim=libero", *(full if options.checkpoint else ["policy=pi0_tiny"]))
    print(f"{result.summary['policy']['label']}: {result.seconds:.0f} s, {result.peak_gib:.1f} GiB at the peak")
    print(f"{result.summary['env_steps']} actions for learning, {result.summary['after']['episodes']} test episodes")
    for row in result.metrics:
        phases = ", ".join(f"{phase} {row[f'{phase}_s']:.0f} s" for phase in ("simulate", "infer", "update"))
        steps, gap = row.get("policy_steps", 0), row["likelihood_gap"]
        print(f"iteration {row['iteration']}: {phases}; {steps} policy steps; likelihood gap {gap:.1e}")


if __name__ == "__main__":
    main()
