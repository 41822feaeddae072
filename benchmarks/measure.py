"""Running a vla-rl command as a user would, and measuring its time and memory from outside."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_SCRIPTS = Path(__file__).parents[1] / "scripts"
_SAMPLE_S = 0.25


@dataclass(frozen=True)
class Measured:
    seconds: float  # from the start of the interpreter to its exit
    cpu_s: float  # of the trainer and its workers; other work on the machine hardly changes it
    peak_gib: float  # resident memory, summed over the trainer and its workers: shared pages count in each
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]


def run(command: str, folder: Path, *arguments: str) -> Measured:
    """The command's output goes to `folder`.log. A run that has been measured there is not repeated."""
    costs = Path(f"{folder}.json")
    if not costs.exists():
        costs.write_text(json.dumps(_measure(command, folder, arguments)))
    lines = (folder / "metrics.jsonl").read_text().splitlines() if command == "train" else []
    summary = json.loads((folder / "summary.json").read_text())
    return Measured(**json.loads(costs.read_text()), summary=summary, metrics=[json.loads(line) for line in lines])


def _measure(command: str, folder: Path, arguments: tuple[str, ...]) -> dict[str, float]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    log, started, earlier_cpu_s, peak = Path(f"{folder}.log"), time.monotonic(), _children_cpu_s(), 0
    with log.open("w") as output:
        script = [sys.executable, str(_SCRIPTS / f"{command}.py"), *arguments, f"run.dir={folder}"]
        process = psutil.Popen(script, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(_SAMPLE_S)
    seconds = time.monotonic() - started
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}:\n{log.read_text()}")
    return {"seconds": seconds, "cpu_s": _children_cpu_s() - earlier_cpu_s, "peak_gib": peak / 2**30}


def _children_cpu_s() -> float:
    return os.times().children_user + os.times().children_system


def percent(score: dict[str, Any]) -> str:
    low, high = score["ci95"]
    return f"{100 * score['success']:.1f} ({100 * low:.1f}–{100 * high:.1f})"
