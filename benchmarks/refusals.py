"""Time the refusal of absurd settings, each in a new process with 3 GiB of address space.

python benchmarks/refusals.py
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_CAP = 3 * 2**30
_HUGE = 10**9
_TYPO = "train algo.iteratons=1"
_COMMANDS = (
    _TYPO,
    "train recipe=bomb.yaml",
    "train recipe=deep.yaml",
    *(f"eval {key}={_HUGE}" for key in ("eval.episodes", "sim.slots", "sim.workers", "policy.denoising_steps")),
    *(f"train {key}={_HUGE}" for key in ("val.episodes", "algo.episodes", "sim.max_steps")),
    "train algo=residual algo.hidden=1000000",
    f"classifier labels.episodes={_HUGE}",
    f"serve serve.batch={_HUGE}",
    f"sft data.path=any sft.batch_size={_HUGE}",
    f"collect data.path=new data.episodes_per_task={_HUGE}",
)


def refuse(command: str, folder: Path) -> tuple[bool, float]:
    """Whether it ended with one message and status 2, and its seconds."""
    began = time.monotonic()
    done = subprocess.run(
        [Path(sys.executable).with_name("vla-rl"), *command.split()],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (_CAP, _CAP)),
    )
    return done.returncode == 2 and done.stderr.count("\n") == 1, time.monotonic() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, passed = Path(name), True
        levels = [f"- &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(10)]
        (folder / "bomb.yaml").write_text("\n".join(["seed:", "- &a0 [x]", *levels]), encoding="utf-8")
        (folder / "deep.yaml").write_text(f"seed: {'[' * 2000}{']' * 2000}", encoding="utf-8")
        print("| Command | Refused | Seconds |\n|---|---|---|")
        for command in _COMMANDS:
            refused, seconds = refuse(command, folder)
            passed &= refused and seconds < (1 if command == _TYPO else 5)
            print(f"| `{command}` | {'yes' if refused else 'no'} | {seconds:.1f} |", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
