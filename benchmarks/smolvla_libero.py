"""One small RL iteration of SmolVLA on real SmolVLM2 weights and real LIBERO, and which weights it changed.

python benchmarks/smolvla_libero.py runs/smolvla [--vlm NAME]

It downloads the VLM. The expert is fresh, so this measures cost, not learning.
"""

import argparse
import resource
import sys
from pathlib import Path

import torch
from measure import run
from safetensors import safe_open

from vla_rl_policies.smolvla import SmolVLAConfig
from vla_rl_sims.libero import LiberoConfig

# Two episodes of two chunks, at SmolVLA's own 512 pixels, 50 actions and 10 denoising steps.
_ONE_SMALL_ITERATION = (
    *("sim.tasks=0", "sim.max_steps=20", "sim.slots=1", "eval.episodes=1", "eval.videos=0", "val.episodes=0"),
    *("algo.iterations=1", "algo.episodes=2", "algo.critic_warmup=0", "algo.minibatches=1"),
)


def changed_tensors(vlm: str, weights: Path) -> dict[str, tuple[int, int]]:
    """For the VLM and the expert: how many tensors differ from the start, which is seeded, and of how many."""
    start = SmolVLAConfig(vlm=vlm).load(LiberoConfig().spec(), torch.device("cpu")).network.state_dict()
    with safe_open(weights, "pt") as file:
        trained = ((name, file.get_tensor(name)) for name in start)
        differs = {name: not torch.equal(tensor, start[name].to(tensor.dtype)) for name, tensor in trained}
    parts = {
        "VLM": [name for name in start if ".vlm." in name],
        "expert": [name for name in start if ".vlm." not in name],
    }
    return {part: (sum(differs[name] for name in names), len(names)) for part, names in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vlm", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    options = parser.parse_args()
    result = run(
        "train", options.folder, "sim=libero", "policy=smolvla", f"policy.vlm={options.vlm}", *_ONE_SMALL_ITERATION
    )
    usage, (row,) = resource.getrusage(resource.RUSAGE_CHILDREN), result.metrics
    print(result.summary["policy"]["label"])
    print(f"{result.seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {result.peak_gib:.1f} GiB at the peak")
    phases = ", ".join(f"{phase} {row[f'{phase}_s']:.0f} s" for phase in ("simulate", "infer", "update"))
    print(f"{result.summary['env_steps']} actions for learning: {phases}")
    print(f"{row['policy_steps']} policy steps; likelihood gap {row['likelihood_gap']:.1e}")
    changes = changed_tensors(options.vlm, options.folder / "policy" / "model.safetensors")
    for part, (changed, count) in changes.items():
        print(f"{part}: {changed} of {count} tensors changed")
    if changes["VLM"][0] or not changes["expert"][0]:
        sys.exit("The iteration should have changed the expert, and only the expert.")


if __name__ == "__main__":
    main()
