"""One chunk on a CPU at the real widths, beside LeRobot's `predict_action_chunk`, and the host's share of the work.

    python -m benchmarks.chunk_speed [--cut 3] [--models pi0 pi05 smolvla]

Both sides have the same random weights, LIBERO's two cameras, and 50 actions from 10 denoising steps. Ours runs with
its defaults, from frames to actions. LeRobot gets a prepared batch, and float32, which is its fastest on most CPUs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu_models import Baseline, policy_arguments, write_checkpoint
from benchmarks.pi0_stand_ins import write_cut_checkpoint
from vla_rl.config.settings import load_settings
from vla_rl.contracts import Observation
from vla_rl.policy import Memory, Policy
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling.deployment import deploy
from vla_rl.training.settings import TrainSettings

_SIM = "sim=libero", "sim.renderer=fast"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def host_ms(policy: Policy, observation: Observation) -> float:
    """For each observation: all that `encode` does before the backbone, with copies in place of the uploads.

    The meta device stands in for a GPU: launching the kernels that turn the frames counts, and running them does not.
    """

    def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.clone().to(device)

    with (
        mock.patch.object(type(policy), "device", torch.device("meta")),
        mock.patch("vla_rl.policy.batch.upload", upload),
    ):
        return (
            1000 * statistics.median(seconds(lambda: policy._inputs(observation)) for _ in range(30)) / len(observation)
        )


def compare(kind: str, folder: Path, cut: int, repeats: int, precision: str) -> str:
    spec = load_settings(TrainSettings, _SIM).sim.spec()
    if kind == "smolvla":
        write_checkpoint(folder, kind, "full", spec)
        arguments = policy_arguments(folder, kind)
    else:
        write_cut_checkpoint(folder, kind, cut)
        arguments = [f"policy.path={folder}"]
    settings = load_settings(
        TrainSettings, [*_SIM, *arguments, "policy.denoising_steps=10", f"policy.precision={precision}"]
    )
    policy = settings.policy.load(spec, torch.device("cpu"))
    agent, baseline, observation = (
        deploy(policy, settings.sampler),
        Baseline(folder, policy),
        probe_observation(spec, 1),
    )
    memories, batch = [Memory(np.random.default_rng(0))], baseline.prepare(observation)
    sides = lambda: agent.act(observation, memories), lambda: baseline.predict(batch)
    rounds = [[seconds(side) for side in sides] for _ in range(1 + repeats)][1:]
    ours, theirs = np.median(rounds, axis=0)
    prepared = (f"{host_ms(policy, probe_observation(spec, rows)):.2f}" for rows in (1, 32))
    return f"| {kind} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}× | {' | '.join(prepared)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cut", type=int, default=3, help="divides the depth of every tower of π0 and π0.5")
    parser.add_argument("--models", nargs="+", default=["pi0", "pi05", "smolvla"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="ours; auto stores a large backbone in bfloat16")
    options = parser.parse_args()
    print("| Model | LeRobot, s | Ours, s | Speed-up | Host ms an observation, alone | In a batch of 32 |")
    print("|---|---|---|---|---|---|")
    for kind in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(kind, Path(folder), options.cut, options.repeats, options.precision), flush=True)


if __name__ == "__main__":
    main()
