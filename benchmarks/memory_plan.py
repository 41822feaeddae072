"""Calculate what `train` would choose for a full-size π model on LIBERO, on the meta device, for any machine.

python benchmarks/memory_plan.py [--gpu-gib 22.3] [--host-gib 32] [--cores 16] [key=value ...]

OpenGL is taken to draw on the GPU.
"""

import argparse
from unittest import mock

from benchmarks.pi0_stand_ins import meta_policy
from vla_rl.algorithms.memory import Machine, MemoryPlan, PolicyFootprint, measure_footprint, plan_memory
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl.contracts.machine import Resources
from vla_rl.policy.checks import probe_observation
from vla_rl.policy.memory import GIB
from vla_rl.rollout.collector import chunks_per_episode
from vla_rl.training.settings import TrainSettings
from vla_rl_sims.osc.config import OscConfig

MIB = 2**20


def measure(settings: TrainSettings, train: str) -> tuple[PolicyFootprint, int]:
    """With the most chunks of an episode. A horizon of 50, LeRobot's default, is the costly case."""
    spec = settings.sim.spec()
    policy = meta_policy(settings.policy.family.kind, train, spec, chunk_size=50)
    policy.chunk, policy.denoising_steps = settings.policy.chunk or 5, settings.policy.denoising_steps or 4
    size = measure_footprint(settings.sampler.build(policy), probe_observation(spec, 1))
    return size, chunks_per_episode(spec, policy)


def plan(
    settings: TrainSettings, size: PolicyFootprint, chunks: int, resources: Resources
) -> tuple[OscConfig, Machine, MemoryPlan]:
    with mock.patch.object(OscConfig, "_draws_on_gpu", lambda *_: True):
        sim = settings.sim.fitted(resources)
        needs = sim.footprint(sim.spec(), sim.slots, sim.workers)
    machine = Machine(resources.host_bytes, resources.gpu_bytes, needs.host_bytes, needs.gpu_bytes)
    return sim, machine, plan_memory(size, settings.algo, chunks, -(-sim.slots // sim.groups), machine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu-gib", type=float, default=22.3, help="the default is 24·10⁹ bytes")
    parser.add_argument("--host-gib", type=float, default=32)
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("settings", nargs="*", default=["sim=libero", "policy=pi0"])
    options = parser.parse_args()
    settings = load_settings(TrainSettings, options.settings)
    resources = Resources(options.cores, int(options.host_gib * GIB), int(options.gpu_gib * GIB))
    for train in ("expert", "lora", "full"):
        size, chunks = measure(settings, train)
        print(f"policy.train={train}: {size.weights / GIB:.1f} GiB of weights, {size.trained / GIB:.1f} trained.")
        print(f"  A chunk: {size.context / MIB:.1f} MiB kept, {size.activations / MIB:.0f} MiB for the backward pass.")
        try:
            sim, machine, found = plan(settings, size, chunks, resources)
        except InputError as error:
            print(f"  Refused: {error}")
            continue
        gpu, host = machine.simulator_gpu / GIB, machine.simulator_host / GIB
        print(f"  {sim.slots} slots, {sim.workers} workers: {gpu:.1f} GiB on the GPU and {host:.1f} on the host.")
        print(f"  {found}\n  {found.sizes()}", flush=True)


if __name__ == "__main__":
    main()
