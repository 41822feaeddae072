"""Count what PPO and OGPO ask of a GPU for each action of a full-size π0 on LIBERO, on the meta device.

python -m benchmarks.ogpo_cost [--chunk 5] [--denoising-steps 4]

Each kind of pass is counted once, as floating-point operations of its matrix products. The settings of `policy=pi0`
then say how many of each an action takes.
"""

import argparse
from collections.abc import Callable
from statistics import fmean

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.pi0_stand_ins import meta_policy
from vla_rl.algorithms import OGPOConfig, PPOConfig
from vla_rl.algorithms.memory import measure_footprint
from vla_rl.config.settings import load_settings
from vla_rl.policy import probe_observation
from vla_rl.policy.memory import GIB
from vla_rl.rollout.collector import chunks_per_episode
from vla_rl.training.settings import TrainSettings

MIB, GIGA = 2**20, 1e9


def count(work: Callable[[], object]) -> float:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() / GIGA


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chunk", type=int, default=5)
    parser.add_argument("--denoising-steps", type=int, default=4)
    options = parser.parse_args()
    settings, other = (load_settings(TrainSettings, ["sim=libero", "policy=pi0", f"algo={a}"]) for a in ("ppo", "ogpo"))
    ppo, ogpo, spec = settings.algo, other.algo, settings.sim.spec()
    assert isinstance(ppo, PPOConfig) and isinstance(ogpo, OGPOConfig)
    policy, observation = meta_policy("pi0", "expert", spec, chunk_size=50), probe_observation(spec, 1)
    chunk, steps = policy.chunk, policy.denoising_steps = options.chunk, options.denoising_steps
    size = measure_footprint(settings.sampler.build(policy), observation)

    context = policy.condition(policy.encode(observation))
    x, time = torch.zeros(1, policy.horizon, policy.width, device="meta"), torch.ones(1, device="meta")
    prefix, head = count(lambda: policy.encode(observation)), count(lambda: policy(context, x, time))
    learning = count(lambda: policy(context, x, time).sum().backward())
    print(f"GFLOP: the prefix {prefix:,.0f}, a pass of the head {head:,.1f}, and with its gradient {learning:,.1f}.")
    print(f"A context takes {size.context / MIB:.1f} MiB.\n")

    branching = range(steps)[-ogpo.branching_steps :]
    group = fmean(step + 1 + ogpo.group_size * (steps - 1 - step) for step in branching) + 1  # and the old likelihood
    groups, rollout = ogpo.groups_per_step, ppo.episodes * chunks_per_episode(spec, policy) * size.context
    rows = {  # for each chunk: passes without gradients and with, contexts read, and the bytes of all that are kept
        "PPO": (steps + 1, ppo.epochs, 1 + ppo.epochs, rollout),
        "OGPO": (steps + groups * group, groups, 3 * groups, ogpo.window_bytes()),
    }
    print("| For each action | Head passes | With gradients | Head, GFLOP | With the prefix | Read, MiB | Kept, GiB |")
    print("|---" * 7 + "|")
    for name, (plain, trained, reads, kept) in rows.items():
        work = plain * head + trained * learning
        cells = (
            plain / chunk,
            trained / chunk,
            work / chunk,
            (work + prefix) / chunk,
            reads * size.context / MIB / chunk,
        )
        print(f"| {name} | {' | '.join(f'{each:,.1f}' for each in (*cells, kept / GIB))} |")
    print(f"\nBoth hold {size.weights / GIB:.1f} GiB of weights, and {3 * size.trained / GIB:.1f} to train them.")


if __name__ == "__main__":
    main()
