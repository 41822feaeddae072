"""Run the GPU tests and the GPU benchmark within ten minutes, on a machine with PyTorch and no network.

    make gpu-bundle                       # where there is a network; then copy the checkout with .gpu-bundle/
    python3 tools/gpu_check.py FOLDER     # on the GPU machine

The bundle is installed in a temporary folder. A part that fails or hangs does not stop the others.
FOLDER gets results.json, with each part's outcome and figures, and the parts' logs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / ".gpu-bundle"
KINDS = ("pi0", "pi05", "smolvla")
_VERDICT = re.compile(r"^(PASSED|FAILED|ERROR|SKIPPED) (tests/\S+)", re.MULTILINE)
_PROGRESS = re.compile(r"^\[gw\d+\] \[ *\d+%\] ", re.MULTILINE)  # what pytest-xdist puts before a verdict


class Part:
    """A command that starts at once, writes to `log`, and has `limit_s` seconds."""

    def __init__(self, command: list[Any], log: Path, limit_s: float, variables: dict[str, str]) -> None:
        self.log, self._limit_s, self._began = log, limit_s, time.monotonic()
        with log.open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._process = psutil.Popen(list(map(str, command)), cwd=ROOT, env=os.environ | variables, **streams)

    def finish(self) -> dict[str, Any]:
        try:
            status = self._process.wait(max(self._began + self._limit_s - time.monotonic(), 0))
            outcome = "failed" if status else "passed"
        except psutil.TimeoutExpired:
            outcome = "timed out"
        finally:
            self.kill()
        result = {"outcome": outcome, "seconds": round(time.monotonic() - self._began, 1), "log": self.log.name}
        if outcome != "passed":
            result["log_ends"] = self.log.read_text(errors="replace")[-2000:]
        return result

    def kill(self) -> None:
        """With its descendants, which may have sessions of their own."""
        with suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Check:
    """`results.json` is written after each part."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.folder = options, scratch, options.folder.resolve()
        self.parts: dict[str, dict[str, Any]] = {}
        self.started: list[Part] = []
        self._deadline = time.monotonic() + 60 * options.minutes
        sources = [ROOT / part for part in ("", "policies", "simulators", "real_robot")]
        self._variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [*sources, scratch / "site"])),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or every process would compile transformers again
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(scratch),  # so that a part that is killed leaves nothing behind
        }

    def run(self) -> None:
        wheels = sorted(BUNDLE.glob("*.whl"))
        pip = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--quiet"]
        self._finish("install", self._start("install", [*pip, "--target", self.scratch / "site", *wheels], 0.15))

        # The checkpoints need only the host, so they are written while the tests run.
        writers = {
            kind: self._start(kind, [*self._benchmark(kind), "--write-only"], 0.35) for kind in self.options.models
        }
        tests = self._start("tests", self._tests(), 0.35)
        for kind, writer in writers.items():
            self._finish(f"{kind} checkpoint", writer)
        self._finish("tests", tests, lambda: count_verdicts(tests.log.read_text(errors="replace")))

        for place, kind in enumerate(self.options.models):
            share = min(1.3 / (len(self.options.models) - place), 1)  # the first models are the largest
            self._finish(kind, self._start(kind, self._benchmark(kind), share), lambda kind=kind: self._figures(kind))

    def _tests(self) -> list[Any]:
        plugin = ["-p", "tests.gpu.pretend.plugin"] if self.options.pretend else []
        chosen = ["-m", "gpu and not (maniskill or warp or isaac)", "--ignore=tests/sims", "-k", self.options.tests]
        processes = max(min(len(os.sched_getaffinity(0)) // 2, 6), 1)
        report = ["-v", "-rfE", "--tb=short", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=90"]
        return ["-m", "pytest", *plugin, *chosen, f"--numprocesses={processes}", *report]

    def _benchmark(self, kind: str) -> list[Any]:
        flags = [f"--{flag}" for flag in ("small", "pretend") if getattr(self.options, flag)]
        where = [self.scratch / f"{kind}.json", "--checkpoints", self.scratch / "checkpoints"]
        return ["-m", "benchmarks.gpu", *where, "--models", kind, *flags]

    def _figures(self, kind: str) -> dict[str, Any]:
        """As far as the benchmark came."""
        file = self.scratch / f"{kind}.json"
        figures = json.loads(file.read_text()) if file.exists() else {}
        return figures.pop("models", {}).get(kind, {}) | figures

    def _start(self, log: str, arguments: list[Any], share: float) -> Part:
        """It gets that `share` of the time that is left."""
        limit_s = share * (self._deadline - time.monotonic())
        self.started.append(Part([sys.executable, *arguments], self.folder / f"{log}.log", limit_s, self._variables))
        return self.started[-1]

    def _finish(self, name: str, part: Part, figures: Any = dict) -> None:
        result = self.parts[name] = part.finish() | figures()
        print(f"{name}: {result['outcome']} after {result['seconds']:.0f} s", flush=True)
        for line in part.log.read_text(errors="replace").splitlines():
            if line.startswith((f"{name}: ", "FAILED ", "ERROR ")):
                print(f"  {line}", flush=True)
        (self.folder / "results.json").write_text(json.dumps(self.parts, indent=2) + "\n")


def count_verdicts(log: str) -> dict[str, Any]:
    """From pytest's running output, which is there even if it was killed."""
    verdicts = {test: verdict.lower() for verdict, test in _VERDICT.findall(_PROGRESS.sub("", log))}
    failed = [test for test, verdict in verdicts.items() if verdict in ("failed", "error")]
    counts = Counter(verdicts.values())
    result = {"tests": dict(counts), "failed": failed}
    return result | ({"outcome": "failed"} if set(counts) == {"skipped"} else {})  # as without a GPU


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all parts together")
    parser.add_argument("--models", nargs="*", choices=KINDS, default=KINDS, help="to benchmark")
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="run only these, as with pytest -k")
    parser.add_argument("--small", action="store_true", help="benchmark tiny models")
    parser.add_argument("--pretend", action="store_true", help="try the check itself, on the pretend GPU")
    options = parser.parse_args()
    if not any(BUNDLE.glob("*.whl")):
        parser.error(f"{BUNDLE} holds no wheels. Run `make gpu-bundle` where there is a network, and copy it here.")
    if options.folder.exists() and (not options.folder.is_dir() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} is in use. Give a new or empty folder.")
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = Check(options, Path(scratch))
        try:
            check.run()
        finally:
            for part in check.started:
                part.kill()
    print(f"Results: {options.folder / 'results.json'}")
    return int(any(part["outcome"] != "passed" for part in check.parts.values()))


if __name__ == "__main__":
    sys.exit(main())
