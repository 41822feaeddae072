"""Peak memory of an iteration at one and at ten times the batch, with contexts that overflow their budget.

python benchmarks/context_memory.py runs/memory

The policy is mini, with its context padded to 1 MiB in place of a large model's keys and values.
"""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from measure import run

from vla_rl.contracts import EnvSpec
from vla_rl.policy import Batch, Policy
from vla_rl_policies.mini import MiniConfig

_BUDGET_GIB = 0.25
_ONE_ITERATION = ("algo.iterations=1", "algo.critic_warmup=0", "algo.target_kl=null", "algo.micro_batch=16")
_SMALL = ("sim.workers=0", "sim.slots=16", "eval.episodes=1", "eval.videos=0", "val.episodes=0")


@dataclass(frozen=True)
class Padded(Batch):
    context: Batch
    padding: torch.Tensor


@dataclass
class PaddedConfig(MiniConfig):
    def load(self, spec: EnvSpec, device: torch.device) -> Policy:
        policy = super().load(spec, device)
        encode = policy.encode
        policy.encode = lambda observation: Padded(encode(observation), torch.ones(len(observation), 2**18))
        policy.condition = lambda encoded: encoded.context
        return policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    common = ("policy._target_=context_memory.PaddedConfig", *_ONE_ITERATION, *_SMALL)
    print("| Episodes | Budget, GiB | Contexts kept | Peak memory, GiB |\n|---|---|---|---|")
    for episodes, budget in ((24, _BUDGET_GIB), (240, _BUDGET_GIB), (240, 5)):
        settings = f"algo.episodes={episodes}", f"algo.host_cache_gib={budget}"
        result = run("train", folder / f"{episodes}-{budget}", *common, *settings)
        kept = result.metrics[0]["kept_contexts"]
        print(f"| {episodes} | {budget} | {kept:.0%} | {result.peak_gib:.2f} |", flush=True)


if __name__ == "__main__":
    main()
