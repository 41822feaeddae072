"""What π0, π0.5 and SmolVLA ask of a GPU, counted on the tests' pretend one, at their real depth and a narrow width.

    python -m benchmarks.gpu_counts [--baseline CHECKOUT] [--models pi0 pi05 smolvla]

step        Kernels of one denoising step, before any capture, beside LeRobot's `denoise_step` and another checkout's.
call        Launches, uploads and waits of one whole call of the deployed agent.
training    The share of matrix products that can use tensor cores, in a run of one iteration.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tests.gpu.pretend import Counts, counting, install

# vla-rl is imported inside the functions, since `--checkout` chooses which.

KINDS = ("pi0", "pi05", "smolvla")
MOST_KERNELS, LEAST_TENSOR_CORES = 0.55, 0.95
_SIM = ["sim.tasks=0", "sim.workers=0", "sim.max_steps=10"]


def write(folder: Path, kind: str, size: str = "narrow") -> list[str]:
    """Returns the arguments that choose the checkpoint."""
    from benchmarks.gpu_models import policy_arguments, write_checkpoint

    write_checkpoint(folder, kind, size, _settings([]).sim.spec())
    return policy_arguments(folder, kind)


def load(arguments: list[str]) -> Any:
    settings = _settings(arguments)
    return settings.policy.load(settings.sim.spec(), torch.device("cuda"))


@torch.no_grad()
def count_step(policy: Any) -> Counts:
    context = policy.condition(policy.encode(_observation()))
    x, time = torch.zeros(2, policy.horizon, policy.width, device="cuda"), torch.ones(2, device="cuda")
    return _second(lambda: policy(context, x, time))


def count_lerobot_step(folder: Path, policy: Any) -> Counts:
    from benchmarks.gpu_models import Baseline

    baseline, steps = Baseline(folder, policy), []

    def counted(denoise: Callable[[], torch.Tensor]) -> torch.Tensor:
        with counting() as counts:
            steps.append(counts)
            return denoise()

    with baseline.around_denoising(counted):
        baseline.predict(baseline.prepare(_observation()), steps=2)
    return steps[-1]


def count_call(policy: Any, arguments: list[str]) -> Counts:
    from vla_rl.policy import Memory
    from vla_rl.sampling.deployment import deploy

    agent, memories = deploy(policy, _settings(arguments).sampler), [Memory(np.random.default_rng(0))] * 2
    return _second(lambda: agent.act(_observation(), memories))


def count_training(arguments: list[str], folder: Path) -> Counts:
    import vla_rl

    short = "algo.iterations=1 algo.episodes=4 algo.critic_warmup=0 eval.episodes=1 eval.videos=0 val.episodes=0"
    with counting() as counts:
        vla_rl.train(*_SIM, *short.split(), *arguments, "device=cuda", f"run.dir={folder}")
    return counts


def _second(work: Callable[[], Any]) -> Counts:
    """The first call may fill caches and capture graphs."""
    work()
    with counting() as counts:
        work()
    return counts


def _settings(arguments: list[str]) -> Any:
    from vla_rl.config.settings import load_settings
    from vla_rl.training.settings import TrainSettings

    return load_settings(TrainSettings, [*_SIM, *arguments])


def _observation() -> Any:
    from vla_rl.policy.checks import probe_observation

    return probe_observation(_settings([]).sim.spec(), 2)


def _count_acting(policy: Any, arguments: list[str]) -> dict[str, int]:
    call = count_call(policy, arguments)
    launches, uploads = call.kernels + call.graph_launches, call.pinned_uploads + call.pageable_uploads
    return {"step": count_step(policy).kernels, "launches": launches, "uploads": uploads, "waits": call.waits}


def _count_in_checkout(checkout: Path, chosen: dict[str, list[str]]) -> dict[str, dict[str, int]]:
    command = [sys.executable, "-m", "benchmarks.gpu_counts", "--checkout", str(checkout.resolve()), json.dumps(chosen)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def _report(kind: str, folder: Path, arguments: list[str], baseline: dict[str, int] | None) -> tuple[list[str], bool]:
    """Lines to print, and whether the targets are met."""
    policy = load(arguments)
    ours, steps = _count_acting(policy, arguments), {"LeRobot": count_lerobot_step(folder, policy).kernels}
    calls = {"call": ours}
    if baseline:
        steps["the baseline"], calls["the baseline's call"] = baseline["step"], baseline
    training = count_training(arguments, folder / "run")
    shares = training.tensor_core_products / training.products, training.tensor_core_flops / training.flops
    compared = ", ".join(f"{ours['step'] / kernels:.0%} of {name}'s {kernels}" for name, kernels in steps.items())
    lines = [f"step: {ours['step']} kernels, {compared}"]
    lines += [
        "{}: {launches} launches, {uploads} uploads, {waits} waits".format(name, **each) for name, each in calls.items()
    ]
    lines += [
        f"training: tensor cores for {shares[0]:.1%} of {training.products} products, {shares[1]:.1%} of the FLOPs"
    ]
    met = ours["step"] <= MOST_KERNELS * min(steps.values()) and min(shares) >= LEAST_TENSOR_CORES
    return [f"{kind} {line}" for line in lines], met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another checkout of vla-rl")
    parser.add_argument("--models", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--checkout", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "vla_rl" / "__init__.py").is_file():
        parser.error(f"{options.baseline} is not a checkout of vla-rl.")
    install()
    if options.checkout:
        checkout, chosen = Path(options.checkout[0]), json.loads(options.checkout[1])
        sys.path[:0] = [str(checkout / part) for part in ("", "policies", "simulators", "real_robot")]
        print(json.dumps({kind: _count_acting(load(arguments), arguments) for kind, arguments in chosen.items()}))
        return 0

    with tempfile.TemporaryDirectory() as scratch:
        chosen = {kind: write(Path(scratch, kind), kind) for kind in options.models}
        baselines = _count_in_checkout(options.baseline, chosen) if options.baseline else {}
        reports = [_report(kind, Path(scratch, kind), chosen[kind], baselines.get(kind)) for kind in chosen]
    print("", *(line for lines, _ in reports for line in lines), sep="\n")
    met = all(met for _, met in reports)
    verdict = "met" if met else "missed"
    print(f"At most {MOST_KERNELS:.0%} of the kernels, and {LEAST_TENSOR_CORES:.0%} on tensor cores: {verdict}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
