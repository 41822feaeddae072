"""π0, π0.5 and SmolVLA at full size on a GPU, with random weights, beside LeRobot.

    python -m benchmarks.gpu figures.json [--models pi0 pi05 smolvla]
    python -m benchmarks.gpu figures.json --small [--device cpu | --pretend]    # tries the code; the times mean nothing

latency    One observation through the agent that `serve` runs, from frames to actions. LeRobot's time is that of
           `predict_action_chunk` alone, in bfloat16, uncompiled, on a batch that is already on the device.
training   Iterations of `train` with the defaults of sim=libero, of which the last is reported. Without LIBERO, the
           tabletop stands in, with 256 px frames and LIBERO's episodes, step limit, chunk and denoising steps.
update     That iteration's whole update, against LeRobot's modules in bfloat16 encoding the prefix in every pass, for
           as many epochs and optimiser steps, at their best micro-batch. A few such passes are timed, and scaled up.

The file is written again after each figure, and a failure does not stop the others.
"""

import argparse
import gc
import json
import math
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

import vla_rl
from benchmarks.gpu_models import CONVENTIONS, Baseline, policy_arguments, write_checkpoint
from vla_rl.config.settings import load_settings
from vla_rl.distributed.device import choose_device
from vla_rl.policy import Memory, Policy
from vla_rl.policy.checks import probe_observation
from vla_rl.runs.environment import describe_environment
from vla_rl.runs.loggers import Log, LoggerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.storage import write_json
from vla_rl.training.settings import TrainSettings
from vla_rl_sims import libero

KINDS = ("pi0", "pi05", "smolvla")
TARGETS = {"actions_per_s": 400, "latency_speed_up": 3, "update_speed_up": 10}
PHASES = ("simulate", "infer", "update")
_LIBERO_STEP_LIMIT = 220  # of libero_spatial

Figures = dict[str, Any]


@dataclass(frozen=True)
class Effort:
    size: str
    repeats: int  # timed calls, after two that are not
    micro_batches: tuple[int, ...]  # that the baseline's update tries; RLinf's is 128
    shortened: tuple[str, ...] = ()


FULL = Effort("full", 10, (32, 128))
_SHORT = "sim.tasks=0 sim.workers=0 sim.max_steps=10 algo.episodes=2 algo.epochs=1 algo.minibatches=2"
SMALL = Effort("small", 1, (2,), (*_SHORT.split(), "policy.denoising_steps=2"))


class Finished(BaseException):
    """Ends a run before it saves and tests its policy, which the benchmark does not measure."""


@dataclass
class Listener(LoggerConfig):
    """The run's logger. Settings hold no functions, so its `log` is the class's."""

    log: ClassVar[Log]

    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> AbstractContextManager[Log]:
        return nullcontext(Listener.log)


def job_arguments(kind: str, effort: Effort) -> list[str]:
    """What `sim=libero policy=KIND` would do, on another checkpoint and perhaps in another simulator."""
    usual = load_settings(TrainSettings, ["sim=libero", f"policy={kind}"])
    if effort is FULL and libero.unavailable() is None:
        arguments = ["sim=libero"]
    else:
        arguments = ["sim=tabletop", "sim.image_size=256", f"sim.max_steps={_LIBERO_STEP_LIMIT}"]
        arguments += [f"algo.episodes={usual.algo.episodes}"]
    if usual.policy.family.defaults:  # a checkpoint that is named keeps its own chunk and steps
        default = usual.policy.family.default(SimpleNamespace(simulator="libero", suite=usual.sim.suite))
        arguments += [f"policy.chunk={default.chunk}", f"policy.denoising_steps={default.denoising_steps}"]
    arguments += ["algo.critic_warmup=0", "eval.episodes=1", "eval.videos=0", "val.episodes=0", *effort.shortened]
    return list({each.partition("=")[0]: each for each in arguments}.values())


def seconds(work: Callable[[], Any], device: torch.device, repeats: int, warm_up: int = 2) -> float:
    """The median."""
    times = []
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[warm_up:])


def measure_latency(settings: TrainSettings, policy: Policy, baseline: Baseline, effort: Effort) -> Figures:
    agent, observation = deploy(policy, settings.sampler), probe_observation(settings.sim.spec(), 1)
    memories, batch = [Memory(np.random.default_rng(0))], baseline.prepare(observation)
    ours = seconds(lambda: agent.act(observation, memories), policy.device, effort.repeats)
    theirs = seconds(lambda: baseline.predict(batch).cpu(), policy.device, effort.repeats)

    noise = torch.randn(1, policy.horizon, policy.width, generator=torch.Generator().manual_seed(0)).to(policy.device)
    expected = baseline.predict(batch, noise=noise)
    actions = agent.sampler.steer(agent.look(observation), noise)[..., : expected.shape[-1]]
    return {
        "ms": 1000 * ours,
        "lerobot_ms": 1000 * theirs,
        "speed_up": theirs / ours,
        "relative_difference": float((actions - expected).norm() / expected.norm()),
        "denoising_steps": policy.denoising_steps,
        "tf32": policy.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32,
        "chunk": policy.chunk,
        "caveats": list(policy.caveats),
    }


def measure_baseline_passes(settings: TrainSettings, policy: Policy, baseline: Baseline, effort: Effort) -> Figures:
    """Seconds for a chunk in one pass, by micro-batch, and for one optimiser step."""
    spec, device, passes = settings.sim.spec(), policy.device, {}
    with torch.no_grad():
        context = policy.condition(policy.encode(probe_observation(spec, 1)))
    steps = settings.sampler.build(policy).explore(context, [np.random.default_rng(0)], 0.0).log_probs.shape[1]
    for size in effort.micro_batches:
        batch = baseline.prepare(probe_observation(spec, size))
        with suppress(torch.OutOfMemoryError):
            spent = seconds(lambda batch=batch: baseline.backward(batch, steps), device, min(effort.repeats, 2), 1)
            passes[str(size)] = spent / size
    if not passes:
        raise RuntimeError(f"LeRobot's update has no room for a micro-batch of {effort.micro_batches[0]}.")
    weights = [weight for weight in baseline.network.parameters() if weight.grad is not None]
    optimizer = torch.optim.AdamW(weights, settings.algo.learning_rate, fused=True)
    return {
        "chunk_s": passes,
        "optimiser_step_s": seconds(optimizer.step, device, effort.repeats),
        "scored_steps": steps,
        "trained_weights": sum(weight.numel() for weight in weights),
    }


def train(arguments: list[str], iterations: int, after_each: Callable[[], None]) -> None:
    def log(iteration: int, metrics: Mapping[str, float]) -> None:
        after_each()
        if iteration == iterations:
            raise Finished

    Listener.log = log
    with suppress(Finished):
        vla_rl.train(*arguments, f"logger._target_={__name__}.Listener")


def read_training(folder: Path, device: torch.device) -> Figures:
    """Of the run's latest iteration. The first also builds scenes and captures graphs."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    actions = np.diff([0, *(row["env_steps"] for row in rows)]).tolist()
    speeds = [count / sum(row[f"{phase}_s"] for phase in PHASES) for count, row in zip(actions, rows, strict=True)]
    figures = {
        "actions_per_s": speeds[-1],
        "actions_per_s_by_phase": {phase: actions[-1] / max(rows[-1][f"{phase}_s"], 1e-3) for phase in PHASES},
        "actions_per_s_by_iteration": speeds,
        "actions": actions[-1],
        "likelihood_gap": max(row["likelihood_gap"] for row in rows),
        "chosen": json.loads((folder / "environment.json").read_text())["jobs"][-1]["chosen"],
        "metrics": rows[-1],
    }
    if device.type == "cuda":
        figures["peak_allocated_gib"] = torch.cuda.max_memory_allocated() / 2**30
        figures["peak_reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
    return figures


def compare_updates(settings: TrainSettings, figures: Figures) -> Figures:
    """Ours includes the critic and the pass that checks the likelihoods. The baseline has neither."""
    training, passes, algo = figures["training"], figures["lerobot_passes"], settings.algo
    chunks = math.ceil(training["actions"] / figures["latency"]["chunk"])
    steps = training["metrics"]["policy_steps"]
    theirs = steps * (chunks / algo.minibatches * min(passes["chunk_s"].values()) + passes["optimiser_step_s"])
    ours = training["metrics"]["update_s"]
    return {"s": ours, "lerobot_s": theirs, "speed_up": theirs / ours, "chunks": chunks, "epochs": algo.epochs}


def measure_model(
    kind: str, options: argparse.Namespace, scratch: Path, figures: Figures, save: Callable[[], None]
) -> None:
    effort = SMALL if options.small else FULL
    job = figures["settings"] = job_arguments(kind, effort)
    folder = (options.checkpoints or scratch).resolve() / f"{kind}-{effort.size}-{job[0].removeprefix('sim=')}"
    if not (folder / CONVENTIONS).exists():
        write_checkpoint(folder, kind, effort.size, load_settings(TrainSettings, job).sim.spec())
    if options.write_only:
        return
    arguments = [*job, *policy_arguments(folder, kind), f"device={options.device}"]
    settings, run = load_settings(TrainSettings, arguments), scratch / "run"
    device = choose_device(settings.device)  # as every command does; it turns TF32 on, for the baseline too

    def note(name: str, measure: Callable[..., Figures], *given: Any) -> None:
        with noting_failure(figures, name):
            figures[name] = measure(*given)
        save()

    def side_by_side() -> None:
        policy = settings.policy.load(settings.sim.spec(), device)
        baseline = Baseline(folder, policy)
        note("latency", measure_latency, settings, policy, baseline, effort)
        note("lerobot_passes", measure_baseline_passes, settings, policy, baseline, effort)

    with noting_failure(figures, "loading"):
        side_by_side()
    release(device)

    def after_iteration() -> None:
        note("training", read_training, run, device)
        if {"latency", "lerobot_passes", "training"} <= set(figures):
            note("update", compare_updates, settings, figures)

    with noting_failure(figures, "training"):
        train([*arguments, f"run.dir={run}"], options.iterations, after_iteration)
    release(device)


@contextmanager
def noting_failure(figures: Figures, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        figures.setdefault("failures", {})[name] = f"{type(error).__name__}: {error}"[:1000]


def release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def describe(kind: str, figures: Figures) -> Iterator[str]:
    if each := figures.get("latency"):
        yield f"{kind}: {each['ms']:.1f} ms at batch 1, {each['speed_up']:.1f}× LeRobot's {each['lerobot_ms']:.1f}"
    if each := figures.get("training"):
        phases = ", ".join(f"{phase} {speed:.0f}" for phase, speed in each["actions_per_s_by_phase"].items())
        yield f"{kind}: {each['actions_per_s']:.0f} actions/s ({phases}) with {figures['settings'][0]}"
        yield f"{kind}: likelihood gap {each['likelihood_gap']:.1e}"
        if "peak_reserved_gib" in each:
            yield f"{kind}: at most {each['peak_reserved_gib']:.1f} GiB on the GPU"
    if each := figures.get("update"):
        yield f"{kind}: update {each['s']:.1f} s, {each['speed_up']:.1f}× the {each['lerobot_s']:.1f} s of re-encoding"
    for name, failure in figures.get("failures", {}).items():
        yield f"{kind}: {name} failed with {failure}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="for the figures, as JSON")
    parser.add_argument("--models", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--iterations", type=int, choices=range(1, 10), default=2, metavar="N")
    parser.add_argument("--small", action="store_true", help="tiny models and a short iteration")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--pretend", action="store_true", help="on the tests' pretend GPU")
    parser.add_argument("--checkpoints", type=Path, help="a folder that keeps the random weights for another run")
    parser.add_argument("--write-only", action="store_true", help="only fill --checkpoints")
    options = parser.parse_args(arguments)
    if options.pretend:
        from tests.gpu.pretend import install

        install()
    if options.write_only and not options.checkpoints:
        parser.error("--write-only needs --checkpoints.")
    if options.device == "cuda" and not (options.write_only or torch.cuda.is_available()):
        parser.error(
            "PyTorch finds no GPU. To try the benchmark without one, add --small, and --pretend or --device cpu."
        )

    environment = describe_environment(torch.device("cpu" if options.write_only else options.device))
    models: dict[str, Figures] = {kind: {} for kind in options.models}
    results = {"size": "small" if options.small else "full", "targets": TARGETS, "models": models} | environment
    options.file.parent.mkdir(parents=True, exist_ok=True)
    for kind, figures in models.items():
        with tempfile.TemporaryDirectory() as scratch, noting_failure(figures, "preparing"):
            measure_model(kind, options, Path(scratch), figures, lambda: write_json(options.file, results))
        write_json(options.file, results)
        print(*describe(kind, figures), sep="\n", flush=True)
    return int(any("failures" in figures for figures in models.values()))


if __name__ == "__main__":
    sys.exit(main())
