"""Strike training runs with seeded faults, and check that each ends exactly as one that met none.

python -m benchmarks.faults runs/faults [--only workers saves disk ray] [--seed 0] [--small-disk FOLDER]

`--small-disk` is an empty file system of about 20 MB, which is really filled. Without it, the writes are refused
inside the process. A hang, a run that does not load, or any difference in episodes, metrics or weights ends the script.
"""

import argparse
import os
import random
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch

from tests.distributed.launch import assert_close_run
from tests.distributed.two_nodes import two_nodes
from tests.runs.toy_runs import assert_same_run
from tests.survival.faulty import NOTES, Faulty, plant
from tests.survival.sittings import sit, survive
from vla_rl.config.settings import load_settings
from vla_rl.runs.settings import TrainSettings
from vla_rl_sims.tabletop import TabletopConfig

JOB = ("sim._target_=benchmarks.faults.FaultyTabletop", "sim.suite=reach", "sim.slots=6", "sim.max_steps=12")
JOB += ("algo.episodes=6", "algo.iterations=3", "algo.critic_warmup=1", "algo.patience=null", "device=cpu")
JOB += ("eval.episodes=2", "eval.videos=0", "val.episodes=1", "val.every=1", "sim.timeout_s=15", "sim.workers=0")
_LAST_CALL = {"start": 1, "reset": 12, "step": 120}  # each worker makes more than these in a run
Result = tuple[str, int]


@dataclass
class FaultyTabletop(Faulty, TabletopConfig):
    pass


def workers(folder: Path, whole: Path, rng: random.Random) -> Iterator[Result]:
    notes = Path(os.environ[NOTES])
    for how, where in product(("killed", "frozen"), _LAST_CALL):
        count = 4 if how == "killed" else 2
        for number in range(count // 2):
            plant(notes, [(how, where, rng.randint(1, _LAST_CALL[where])) for _ in range(2)])
            status, output, _ = sit([*JOB, "sim.workers=2"], run := folder / f"{how}-{where}-{number}")
            assert status == 0 and not list(notes.iterdir()), output
            assert_same_run(run, whole)
        yield f"A worker {how} in {where}", count


def saves(folder: Path, whole: Path, changes: list[str]) -> Iterator[Result]:
    """Before every change that the second checkpoint makes, its pruning and the saved policy included."""
    first, last = (changes.index(f"os.mkdir /checkpoints/.00000{number}.partial") for number in (2, 3))
    for at in range(first, last):
        survive(JOB, folder / f"kill-{at}", whole, "killed", at, loads=loads)
    yield "`kill -9` at each step of a save", last - first


def disk(folder: Path, whole: Path, changes: list[str], rng: random.Random, small: Path | None) -> Iterator[Result]:
    writes = [at for at, change in enumerate(changes) if change.startswith(("open", "os.mkdir"))]
    for at in (places := rng.sample(writes, 8)):
        run = (small or folder) / f"full-{at}"
        survive(JOB, run, whole, "full", at, small and small / "filler", loads)
        shutil.rmtree(run)
    yield "A full disk" + " (refused writes)" * (small is None), len(places)


def ray(folder: Path, whole: Path, rng: random.Random) -> Iterator[Result]:
    lost = {
        "an inference actor and a simulator": ("runtime.placement=separate", "sim.workers=2"),
        "one of two learners": ("runtime.learners=2", "sim.workers=1"),
    }
    with two_nodes() as cluster:
        for number, (name, arguments) in enumerate(lost.items()):
            job = *JOB, "runtime=ray", f"runtime.address={cluster.address}", "sim.timeout_s=120", *arguments
            with cluster.losing_the_second(Path(os.environ[NOTES]), rng.randint(60, _LAST_CALL["step"])):
                status, output, _ = sit(job, run := folder / f"node-{number}")
            assert status == 0, output
            assert_close_run(run, whole, tolerance=1e-2) if number else assert_same_run(run, whole)
            yield f"A Ray node lost, with {name}", 1


def loads(policy: Path) -> None:
    settings = load_settings(TrainSettings, ["sim.suite=reach", f"policy.path={policy}"])
    settings.policy.load(settings.sim.spec(), torch.device("cpu"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["workers", "saves", "disk", "ray"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    folder, rng = options.folder.absolute(), random.Random(options.seed)
    folder.mkdir(parents=True)
    os.environ |= {NOTES: str(folder / "notes"), "OMP_NUM_THREADS": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    status, output, changes = sit(JOB, whole := folder / "whole")
    assert status == 0, output
    parts = {
        "workers": workers(folder, whole, rng),
        "saves": saves(folder, whole, changes),
        "disk": disk(folder, whole, changes, rng, options.small_disk),
        "ray": ray(folder, whole, rng),
    }
    print("| Fault | Survived | Time, s |\n|---|---|---|")
    began, total = time.monotonic(), 0
    for name, count in (result for part in options.only for result in parts[part]):
        print(f"| {name} | {count} | {time.monotonic() - began:.0f} |", flush=True)
        began, total = time.monotonic(), total + count
    print(f"{total} faults")


if __name__ == "__main__":
    main()
