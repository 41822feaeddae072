import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and threads stall badly on a busy machine
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # the second: loopback
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children

MAY_SKIP = ("gpu", "hub")
ROOT = Path(__file__).parents[1]
OLDEST_PYTHON = ROOT / ".venv-oldest" / "bin" / "python"
SIMULATORS = {"libero": "libero", "maniskill": "maniskill", "isaac": "isaac", "warp": "tabletop_warp"}


@cache
def why_unavailable(group):
    if group == "gpu":
        import torch

        return None if torch.cuda.is_available() else "needs a GPU, or the pretend one of `make test-cuda`"
    if group == "pretend":
        from tests.gpu import pretend

        return None if pretend.installed() else "needs the pretend GPU: `CUDA_VISIBLE_DEVICES= make test-cuda`"
    if group == "lerobot":
        return None if importlib.util.find_spec("lerobot") else "needs Python 3.12 and `make install`"
    if group == "openvla":
        return None if importlib.util.find_spec("timm") else "needs `make install`"
    if group == "ray":
        return None if importlib.util.find_spec("ray") else "needs `make install`"
    if group == "oldest":
        return None if OLDEST_PYTHON.exists() else "needs `make test-full`"
    if group == "browser":
        if not importlib.util.find_spec("playwright"):
            return "needs `make install`"
        return None if shutil.which("chromium") else "needs `sh tools/system-packages.sh browser`"
    if group == "ros1":
        probe = "/usr/bin/python3 -c 'import actionlib, geometry_msgs, numpy, rosmaster, rospy, sensor_msgs'"
        found = subprocess.run(probe, shell=True, capture_output=True).returncode == 0
        return None if found else "needs `sh tools/system-packages.sh ros`"
    if group in ("ros2", "franky"):
        return None if (ROOT / f".venv-{group}" / ".ready").exists() else "needs `make test-full`"
    if group in SIMULATORS:
        return importlib.import_module(f"vla_rl_sims.{SIMULATORS[group]}").unavailable()
    return None


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that hold such tests, since a GPU machine may lack what the others import."""
    if config.option.markexpr.split()[:1] == ["gpu"] and not marks_gpu(collection_path):
        return True
    return None


def marks_gpu(path):
    """A file may take the mark from a fixture beside it."""
    files = path.rglob("*.py") if path.is_dir() else [path, path.with_name("conftest.py")]
    return any(file.suffix == ".py" and file.exists() and re.search(r"mark\.gpu\b", file.read_text()) for file in files)


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if reason := why_unavailable(marker.name):
            pytest.skip(f"{marker.name} tests: {reason}")


def forbid_skip(report):
    if report.skipped and os.environ.get("VLA_RL_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipping is forbidden here: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    excused = [group for group in MAY_SKIP if item.get_closest_marker(group)]
    if "gpu" in excused and item.config.pluginmanager.has_plugin("tests.gpu.pretend.plugin"):
        excused = item.get_closest_marker("pretend") and not why_unavailable("gpu")  # only a real GPU displaces it
    return report if excused else forbid_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))


@pytest.fixture(autouse=True)
def tf32_as_in_a_new_process(request):
    """A command on CUDA turns it on for good."""
    if request.node.get_closest_marker("gpu"):
        import torch

        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(autouse=True)
def ordinary_priority():
    """Under root, LeRobot's AV1 encoder leaves its caller at real-time priority, which starves the virtual Franka."""
    yield
    if os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
