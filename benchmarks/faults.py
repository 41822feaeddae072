"""Strike `train`, `sft`, `eval` and `collect` with seeded faults, and check that each ends as if it had met none.

python -m benchmarks.faults runs/faults [--faults 300] [--jobs 2] [--seed 0] [--only ppo sft] [--small-disk FOLDER]

The jobs are tiny, on the tests' toy simulator and policy. Each takes every kind of fault that applies to it in turn,
at a seeded moment. `--small-disk` is an empty file system of about 20 MB, which is really filled; without it the
writes are refused inside the process. `--ray` adds two lost nodes. A hang, a traceback, a process that is left, saved
work that is done again, or any difference in episodes, metrics, weights or demonstrations is a failure.
"""

import argparse
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from tests.runs.toy_runs import assert_same_run
from tests.survival.faulty import NOTES
from tests.survival.sittings import sit
from tests.survival.trials import FAULTS, JOBS, Job, Trial, faults_of

_PER_TRIAL = 5  # faults in a row, which one run meets unless it ends first


def deal(names: Sequence[str], total: int, rng: random.Random) -> Iterator[tuple[str, list[str]]]:
    """Each trial's job and faults. The jobs get equal shares, and so do the kinds of fault within a job."""
    for place, name in enumerate(names):
        kinds = rng.sample(faults_of(name), len(faults_of(name)))
        faults = list(islice(cycle(kinds), len(range(place, total, len(names)))))
        rng.shuffle(faults)
        for start in range(0, len(faults), _PER_TRIAL):
            yield name, faults[start : start + _PER_TRIAL]


def lose_nodes(job: Job, folder: Path, rng: random.Random) -> Iterator[str]:
    from tests.distributed.launch import assert_close_run
    from tests.distributed.two_nodes import two_nodes

    lost = {
        "an inference actor and a simulator": ("runtime.placement=separate", "sim.workers=2"),
        "one of two learners": ("runtime.learners=2", "sim.workers=1"),
    }
    os.environ[NOTES] = str(notes := folder / "notes")
    with two_nodes() as cluster:
        for number, (name, arguments) in enumerate(lost.items()):
            run, cluster_words = folder / f"node-{number}", ("runtime=ray", f"runtime.address={cluster.address}")
            words = {word.partition("=")[0]: word for word in (*job.command(run), *cluster_words, *arguments)}
            with cluster.losing_the_second(notes, rng.randint(60, 100)):
                sitting = sit((words | {"sim.timeout_s": "sim.timeout_s=120"}).values(), run, notes=notes)
            assert sitting.status == 0, sitting.output
            if number:
                assert_close_run(run, job.whole, tolerance=1e-2)
            else:
                assert_same_run(run, job.whole)
            yield name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=2, help="trials at once")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--ray", action="store_true")
    options = parser.parse_args()
    if options.small_disk and options.jobs > 1:
        parser.error("--small-disk needs --jobs 1, since all trials would find it full.")
    folder, rng, began = options.folder.absolute(), random.Random(options.seed), time.monotonic()
    folder.mkdir(parents=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    needed = dict.fromkeys(["collect", *options.only, *["ppo"] * options.ray])
    jobs = {name: Job.unbroken(name, folder / "whole") for name in needed}
    plans = list(deal(options.only, options.faults, rng))

    def attempt(number: int) -> tuple[bool, float]:
        (name, faults), home = plans[number], (options.small_disk or folder).absolute() / f"trial-{number}"
        trial = Trial(jobs[name], home, random.Random(f"{options.seed} {number}"), bool(options.small_disk))
        try:
            trial.survive(faults)
        except AssertionError as error:
            print(f"FAILED: {error}", flush=True)
            return False, trial.cpu_s
        print(f"{number + 1}/{len(plans)} {name}: {'; '.join(trial.story)}", file=sys.stderr, flush=True)
        return True, trial.cpu_s

    with ThreadPoolExecutor(options.jobs) as pool:
        passed, cpu_s = zip(*pool.map(attempt, range(len(plans))), strict=True)
    survived = Counter(
        (name, fault) for (name, faults), ok in zip(plans, passed, strict=True) if ok for fault in faults
    )
    print(f"| Fault | {' | '.join(options.only)} |\n|---|{'---|' * len(options.only)}")
    for fault in FAULTS:
        print(f"| {fault} | {' | '.join(str(survived[name, fault] or '') for name in options.only)} |")
    print(
        f"{survived.total()} of {options.faults} faults survived, in {time.monotonic() - began:.0f} s. "
        f"The struck commands took {sum(cpu_s):.0f} s of CPU time."
    )
    for name in lose_nodes(jobs["ppo"], folder, rng) if options.ray else ():
        print(f"A Ray node lost, with {name}: survived")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
