"""Memory over a long run, and time and memory at ten times the environments.

python benchmarks/growth.py runs/growth [--only long wide]
"""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from measure import run

from vla_rl.algorithms.memory import Machine, measure_footprint, plan_memory
from vla_rl.config.settings import load_settings
from vla_rl.policy.checks import probe_observation
from vla_rl.rollout.collector import chunks_per_episode
from vla_rl.runs.loggers import Log, LoggerConfig
from vla_rl.training.settings import TrainSettings

_MIB = 2**20
_BRIEF = ("logger._target_=growth.Resident", "eval.episodes=1", "eval.videos=0", "sim.workers=2")
_RETURNING = {"MALLOC_MMAP_THRESHOLD_": "131072"}  # glibc then gives each large block back as it is freed


@dataclass
class Resident(LoggerConfig):
    """After each iteration: the resident MiB of the trainer, and of its workers."""

    @contextmanager
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> Iterator[Log]:
        sizes, trainer = [], psutil.Process()

        def log(iteration: int, metrics: Mapping[str, float]) -> None:
            own, *others = (each.memory_info().rss / _MIB for each in (trainer, *trainer.children()))
            sizes.append((own, sum(others)))

        yield log
        (folder / "resident.json").write_text(json.dumps(sizes))


def resident(folder: Path) -> list[tuple[float, float]]:
    return json.loads((folder / "resident.json").read_text())


def long(folder: Path) -> None:
    run("train", folder, *_BRIEF, "algo.iterations=200")
    totals = [sum(each) for each in resident(folder)][9:]  # from the tenth, by when the policy's optimiser has begun
    print(f"Iterations 10 to 200: {totals[0]:.0f} MiB at first and {totals[-1]:.0f} at last; ", end="")
    print(f"from {min(totals):.0f} to {max(totals):.0f}, which is {max(totals) / min(totals) - 1:.1%}.", flush=True)


def wide(folder: Path) -> None:
    print("| Slots | ms per action | Planned buffers, MiB | Trainer, MiB | With freed memory returned | Workers, MiB |")
    print("|---" * 6 + "|")
    for slots in (16, 160):
        size = f"sim.slots={slots}", f"algo.episodes={slots}"
        job = *_BRIEF, *size, "algo.iterations=4", "algo.critic_warmup=0", "val.episodes=0"
        first, *rest = run("train", folder / str(slots), *job).metrics
        seconds = sum(row[f"{phase}_s"] for row in rest for phase in ("simulate", "infer", "update"))
        per_action = 1000 * seconds / (rest[-1]["env_steps"] - first["env_steps"])
        trainer, workers = map(max, zip(*resident(folder / str(slots)), strict=True))
        with patch.dict(os.environ, _RETURNING):
            run("train", folder / f"{slots}-returning", *job)
        used = max(own for own, _ in resident(folder / f"{slots}-returning"))
        sizes = " | ".join(f"{each:.0f}" for each in (planned(*size), trainer, used, workers))
        print(f"| {slots} | {per_action:.2f} | {sizes} |", flush=True)


def planned(*arguments: str) -> float:
    """MiB of the memory plan, without its 1.5 GiB for libraries."""
    settings, cpu = load_settings(TrainSettings, arguments), torch.device("cpu")
    policy = settings.policy.load(spec := settings.sim.spec(), cpu)
    size = measure_footprint(settings.sampler.build(policy), probe_observation(spec, 1))
    plan = plan_memory(
        size, settings.algo, chunks_per_episode(spec, policy), settings.sim.fitted().slots, Machine.of(cpu)
    )
    return plan.host / _MIB - 1.5 * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["long", "wide"])
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *os.environ.get("PYTHONPATH", "").split()])
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in options.only:
        {"long": long, "wide": wide}[name](options.folder / name)


if __name__ == "__main__":
    main()
