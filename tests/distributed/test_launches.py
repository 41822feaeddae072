"""The docs' launches, with real torchrun and real Ray. The programs in `slurm/` stand in for Slurm's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.distributed.documented import JOB, ROOT, batch_script, block, free_port
from tests.runs.toy_runs import rows
from vla_rl.distributed.config import LocalRuntime
from vla_rl.distributed.group import join_group

pytestmark = pytest.mark.slow
DEADLINE_S = 300
SLURM = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_CPUS_PER_TASK": "2", "SLURMD_NODENAME": "127.0.0.1"}
SLURM["SLURM_JOB_NODELIST"] = "127.0.0.1,127.0.0.1"


@contextmanager
def job(script, folder, iterations, without=()):
    """On a fresh account. As Slurm does, it ends whatever the script leaves running."""
    folder.mkdir()
    programs = os.pathsep.join([str(Path(__file__).with_name("slurm")), str(Path(sys.executable).parent)])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, (folder / "log").open("w") as log:
        variables = {key: value for key, value in os.environ.items() if key not in ("RAY_AUTH_TOKEN", *without)}
        variables |= SLURM | {"JOB_DIR": str(folder), "HOME": str(folder), "RAY_TMPDIR": short}
        variables |= {"PATH": programs + os.pathsep + os.environ["PATH"], "PYTHONPATH": str(ROOT)}
        variables |= {"ITERATIONS": str(iterations), "RAY_DEDUP_LOGS": "0", "PYTHONUNBUFFERED": "1"}
        shell = psutil.Popen(["bash", "-c", script], cwd=ROOT, env=variables, stdout=log, stderr=log)
        shell.family, shell.log, shell.variables = {shell}, folder / "log", variables
        try:
            yield shell
        finally:
            note_family(shell)
            for process in shell.family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            shell.wait()


def note_family(shell):
    with suppress(psutil.NoSuchProcess):
        shell.family.update(shell.children(recursive=True))


def until(condition, shell):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert (shell.poll() is None or condition()) and time.monotonic() < deadline, shell.log.read_text()[-6000:]
        note_family(shell)
        time.sleep(0.2)


def until_it_trains(shell, run):
    metrics = run / "metrics.jsonl"
    until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2, shell)


def reach_the_time_limit(shell, run):
    """Returns the iteration that was saved."""
    shell.send_signal(signal.SIGUSR1)
    until(shell.log.with_name("requeued").exists, shell)
    saved = max(int(path.name) for path in (run / "checkpoints").glob("[0-9]*"))
    assert saved == len(rows(run / "metrics.jsonl")) >= 2
    assert [line.split()[1] for line in shell.log.with_name("tasks").read_text().splitlines()] == ["2", "2"]  # cores
    return saved


def test_the_torchrun_script_saves_at_the_time_limit_and_goes_on_when_requeued(tmp_path):
    script = batch_script("torchrun", run := tmp_path / "run", free_port())
    with job(script, tmp_path / "first", 10_000) as shell:
        until_it_trains(shell, run)
        saved = reach_the_time_limit(shell, run)
    with job(script, tmp_path / "second", saved + 1) as shell:
        until(lambda: shell.poll() is not None, shell)
        assert shell.returncode == 0, shell.log.read_text()[-6000:]
    assert len(rows(run / "metrics.jsonl")) == saved + 1 and not (tmp_path / "second/requeued").exists()
    assert len(json.loads((run / "environment.json").read_text())["jobs"]) == 2


@pytest.mark.ray
def test_the_ray_script_starts_on_a_fresh_account_and_a_missing_or_wrong_token_is_named(tmp_path):
    script = batch_script("ray", run := tmp_path / "run", port := free_port())
    with job(script, tmp_path / "job", 10_000) as shell:
        until_it_trains(shell, run)
        joining = f"from vla_rl.training.cluster.connection import connected\nwith connected('127.0.0.1:{port}'): 0"
        for token in ({}, {"RAY_AUTH_TOKEN": "another"}):
            variables = shell.variables | {"HOME": str(tmp_path)} | token
            done = subprocess.run([sys.executable, "-c", joining], env=variables, capture_output=True, text=True)
            assert f"InputError: The Ray cluster at runtime.address=127.0.0.1:{port} needs its token" in done.stderr
        reach_the_time_limit(shell, run)


def test_the_private_launch_of_one_node_listens_on_loopback_alone(tmp_path):
    run = tmp_path / "run"
    smaller = {"node 8": "node 2", "recipe=pi05_libero": f"{JOB} algo.iterations=$ITERATIONS run.dir={run}"}
    with job(block("store_type=file", smaller), tmp_path / "job", 10_000, ["GLOO_SOCKET_IFNAME"]) as shell:
        until_it_trains(shell, run)
        links = [link for each in (shell, *shell.children(recursive=True)) for link in each.net_connections()]
    assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.parametrize(("grace_s", "noted"), [(20, False), (60, True)])
def test_a_grace_that_torchrun_would_cut_short_is_noted(monkeypatch, caplog, grace_s, noted):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with join_group(LocalRuntime(grace_s=grace_s), torch.device("cpu"), 0, 1):
        assert ("torchrun kills its learners 30 s" in caplog.text) == noted
