"""What torch's threads cost beside other programs: the default job's CPU time, against its time with one thread.

    python benchmarks/busy_machine.py runs/busy [--quiet]

There is a busy process for each core. `--quiet` starts none, and compares wall times with OpenMP's own spinning.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from vla_rl.contracts.machine import usable_cores

_JOB = ("algo.iterations=6", "eval.episodes=5", "val.episodes=0", "eval.videos=0")
_COMMAND = (str(Path(__file__).parents[1] / "scripts" / "train.py"),)
_FUNCTION = ("-c", "import sys, torch, vla_rl; vla_rl.train(*sys.argv[1:])")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def measure(start: tuple[str, ...], variables: dict[str, str], folder: Path) -> tuple[float, float]:
    """CPU seconds of the trainer and its workers, and wall seconds."""
    inherited = {name: value for name, value in os.environ.items() if name not in _THREADS}
    before, began = os.times(), time.monotonic()
    command = [sys.executable, *start, *_JOB, f"run.dir={folder}"]
    subprocess.run(command, env=inherited | variables, stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return cpu_s, time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quiet", action="store_true")
    options = parser.parse_args()
    cases = {"one thread": (_COMMAND, {"OMP_NUM_THREADS": "1"}), "the command": (_COMMAND, {})}
    if options.quiet:
        cases["OpenMP's spinning"] = _COMMAND, {"GOMP_SPINCOUNT": "300000"}
    else:
        cases["vla_rl.train, after importing torch"] = _FUNCTION, {}

    with ExitStack() as stack:
        for _ in range(0 if options.quiet else usable_cores()):
            # It also ends by itself, should this script be killed.
            loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", loop])).kill)
        print("| Run | CPU, s | Of one thread's | Wall, s |\n|---|---|---|---|")
        baseline = None
        for number, (name, (start, variables)) in enumerate(cases.items()):
            cpu_s, wall_s = measure(start, variables, options.folder / str(number))
            baseline = baseline or cpu_s
            print(f"| {name} | {cpu_s:.1f} | {cpu_s / baseline:.2f} | {wall_s:.1f} |", flush=True)


if __name__ == "__main__":
    main()
