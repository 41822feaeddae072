"""Calculate what each of 1, 8 and 64 learners holds and sends, with the estimate that `train` makes before it starts.

python benchmarks/sizing.py [--gpu-gib 79] [--host-gib 1000] [--per-node 8] [key=value ...]
"""

import argparse
import math

from benchmarks.pi0_stand_ins import meta_policy
from vla_rl.algorithms.memory import Machine, measure_footprint, plan_memory
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl.distributed.group import LearnerGroup
from vla_rl.policy.checks import probe_observation
from vla_rl.policy.memory import GIB
from vla_rl.rollout.collector import chunks_per_episode
from vla_rl.training.settings import TrainSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-gib", type=float, default=79)
    parser.add_argument("--host-gib", type=float, default=1000)
    parser.add_argument("--per-node", type=int, default=8)
    parser.add_argument("settings", nargs="*", default=["recipe=pi05_libero", "algo.micro_batch=32", "sim.slots=8"])
    options = parser.parse_args()
    settings = load_settings(TrainSettings, options.settings)
    algo, spec = settings.algo, settings.sim.spec()
    machine = Machine(int(options.host_gib * GIB), int(options.gpu_gib * GIB))
    print("| `policy.train` | GPUs | Episodes each | GPU, GiB | With contexts | Host, GiB | Sent per iteration, GiB |")
    print("|---|---|---|---|---|---|---|")
    for train in ("expert", "full"):
        policy = meta_policy(settings.policy.family.kind, train, spec, chunk_size=50)
        policy.chunk, policy.denoising_steps = settings.policy.chunk, settings.policy.denoising_steps
        size = measure_footprint(settings.sampler.build(policy), probe_observation(spec, 1))
        for count, sharded in ((1, False), (8, False), (8, True), (64, False), (64, True)):
            team = LearnerGroup(0, count, min(count, options.per_node), sharded)
            row = f"| `{train}` | {count}{', FSDP' * sharded} | {math.ceil(algo.episodes / count)} |"
            try:
                plan = plan_memory(
                    size, algo, chunks_per_episode(spec, policy), settings.sim.fitted().slots, machine, team
                )
            except InputError as error:
                print(f"{row} Refused: {error} | | | |")
                continue
            # In units of the trained weights. An all-reduce is 2, and a gather or a scatter 1.
            passes = math.ceil(plan.chunks / algo.minibatches / plan.micro_batch) * algo.minibatches
            volumes = passes * (1 + 3 * algo.epochs) + 2 if sharded else 2 * algo.epochs * algo.minibatches
            sent = volumes * size.trained * (count - 1) / count
            figures = plan.gpu - plan.capacity.device * size.context, plan.gpu, plan.host, sent
            print(f"{row} {' | '.join(f'{each / GIB:.0f}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()
