"""The check for a GPU machine with no network. It needs no GPU itself."""

import argparse
import json
import re
import subprocess
import sys

import psutil
import pytest

from tools import gpu_check

ROOT = gpu_check.ROOT
HANGS = """import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
print(child.pid, flush=True)
time.sleep(60)"""


def test_every_wheel_of_the_bundle_is_pinned():
    wanted = re.findall(r"^[\w-]+$", (ROOT / "requirements/gpu-bundle.txt").read_text(), re.MULTILINE)
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "requirements/pins.txt").read_text(), re.MULTILINE)
    assert "lerobot" in wanted and set(wanted) <= set(pinned)


@pytest.mark.slow
def test_the_commands_can_be_imported_without_pyav():
    commands = ", ".join(f"vla_rl.commands.{name}" for name in ("train", "eval", "serve", "doctor", "classifier"))
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['av'] = None; import {commands}"], check=True)


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    part = gpu_check.Part([sys.executable, "-c", HANGS], tmp_path / "log", 0, {})
    while not part.log.read_text().endswith("\n"):
        pass
    child = psutil.Process(int(part.log.read_text()))
    assert part.finish()["outcome"] == "timed out"
    gone, alive = psutil.wait_procs([child], timeout=3)
    assert gone or alive[0].status() == psutil.STATUS_ZOMBIE


def test_the_check_goes_on_past_failures_and_keeps_the_figures_that_were_reached(tmp_path, monkeypatch):
    def benchmark(check, kind):
        file, figures = check.scratch / f"{kind}.json", json.dumps({"size": "small", "models": {kind: {"ms": 7}}})
        return ["-c", f"open({str(file)!r}, 'w').write({figures!r}); exit({int(kind == 'pi0')})"]

    verdicts = "[gw0] [ 50%] PASSED tests/a.py::one \n[gw1] [100%] FAILED tests/a.py::two \nFAILED tests/a.py::two - x"
    monkeypatch.setattr(gpu_check, "BUNDLE", tmp_path)  # it has no wheels, so installing fails
    monkeypatch.setattr(gpu_check.Check, "_tests", lambda _: ["-c", f"print({verdicts!r}); exit(1)"])
    monkeypatch.setattr(gpu_check.Check, "_benchmark", benchmark)
    gpu_check.Check(argparse.Namespace(folder=tmp_path, minutes=5, models=["pi0", "smolvla"]), tmp_path).run()
    parts = json.loads((tmp_path / "results.json").read_text())
    assert [parts[name]["outcome"] for name in ("install", "tests", "pi0", "smolvla")] == [*["failed"] * 3, "passed"]
    assert parts["tests"]["tests"] == {"passed": 1, "failed": 1} and parts["tests"]["failed"] == ["tests/a.py::two"]
    assert parts["pi0"]["ms"] == parts["smolvla"]["ms"] == 7


def test_tests_that_were_all_skipped_have_not_passed():
    assert gpu_check.count_verdicts("[gw0] [100%] SKIPPED tests/a.py::one")["outcome"] == "failed"
