"""RL on LIBERO with no GPU, beside a baseline with no cameras, and both under the layout shift.

python benchmarks/libero_mini.py runs/libero-mini [--seed 0]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from measure import percent, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder, common = options.folder, ("recipe=libero_mini", f"seed={options.seed}")
    blind_base = folder / "bases" / "libero_blind"
    if not blind_base.exists():
        rebuild = [sys.executable, "-m", "vla_rl_policies.mini.rebuild", str(blind_base.parent), "--sim=libero_blind"]
        subprocess.run(rebuild, check=True)

    print("| Policy | Before, % | After, % | After, `exact` and OpenGL, % | Shifted, before | Shifted, after ", end="")
    print("| Actions | Time, s | CPU s | Peak memory, GiB |\n" + "|---" * 10 + "|")
    for name, start, sim in (("mini", (), ()), ("blind", (f"policy.path={blind_base}",), ("sim.renderer=none",))):
        trained = run("train", folder / name, *common, *start, *sim)
        result, stock = f"policy.path={folder / name / 'policy'}", ("sim.physics=exact", "sim.renderer=opengl")
        controls = {
            "stock": (result, *stock),
            "shifted-before": (*start, "sim.shift=layout"),
            "shifted-after": (result, "sim.shift=layout"),
        }
        scores = [trained.summary["before"], trained.summary["after"]] + [
            run("eval", folder / f"{name}-{control}", *common, *arguments, *sim, "eval.videos=2").summary["eval"]
            for control, arguments in controls.items()
        ]
        costs = f"{trained.summary['env_steps']:,} | {trained.seconds:.0f} | {trained.cpu_s:.0f}"
        print(f"| {name} | {' | '.join(map(percent, scores))} | {costs} | {trained.peak_gib:.1f} |", flush=True)


if __name__ == "__main__":
    main()
