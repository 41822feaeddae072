import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import vla_rl
from tests.distributed.launch import ROOT, torchrun
from tests.runs.toy_runs import SMALL, assert_same_run, rows, train
from tests.toys import ARGUMENTS
from vla_rl.runs.checkpoints import saved_numbers
from vla_rl.stop import Stop

JOB = "sim.workers=2", "val.every=10000", "eval.videos=0", "algo.episodes=8", "algo.patience=null", "runtime.grace_s=50"


def shared_memory(*processes):
    """Only theirs, since other tests run meanwhile."""
    paths = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            paths |= {each.path for each in (*process.memory_maps(), *process.open_files())}
    return [Path(path) for path in paths if path.startswith("/dev/shm/")]


def interrupt(command, folder, send):
    """Once it has done a few iterations, none of which it has saved. Returns its output and its last checkpoint."""
    arguments = *ARGUMENTS, *SMALL, *JOB, "algo.iterations=100000", f"run.dir={folder}"
    with subprocess.Popen(
        [*command, *arguments], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        (deadline := threading.Timer(600, process.kill)).start()
        try:
            output = ""
            while "Iteration 4/" not in output and process.poll() is None:
                output += process.stdout.readline()
            family = psutil.Process(process.pid).children(recursive=True)
            shared = shared_memory(psutil.Process(process.pid), *family)
            send(process, family)
            output += process.communicate(timeout=60)[0]
        finally:
            deadline.cancel()
            process.kill()
    alive = psutil.wait_procs(family, timeout=15)[1]
    assert family and not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE], output
    assert not [path for path in shared if path.exists()]
    assert "To continue: vla-rl train run.resume=true" in output and process.returncode == 1, output
    done = rows(folder / "metrics.jsonl")[-1]["iteration"]
    assert max(saved_numbers(folder / "checkpoints")) == done >= 4, output
    return output, done


def to_all(number):
    """As a terminal sends Ctrl-C, and Slurm its SIGTERM."""
    return lambda process, family: [each.send_signal(number) for each in (process, *family)]


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_leaves_nothing_behind(tmp_path):
    output, done = interrupt([sys.executable, "-m", "scripts.train"], tmp_path / "struck", to_all(signal.SIGINT))
    assert "Traceback" not in output and "restarted" not in output
    vla_rl.train("run.resume=true", f"run.dir={tmp_path / 'struck'}", f"algo.iterations={done + 1}", "sim.workers=0")
    train(tmp_path / "whole", *JOB, f"algo.iterations={done + 1}")
    assert_same_run(tmp_path / "struck", tmp_path / "whole")


@pytest.mark.slow
def test_learners_under_torchrun_checkpoint_together(tmp_path):
    command = torchrun(2, "-m", "scripts.train", "runtime.parallel=fsdp")
    output, done = interrupt(command, tmp_path, to_all(signal.SIGTERM))
    assert "restarted" not in output
    assert len(list(tmp_path.glob(f"checkpoints/{done:06d}/shard-*"))) == 2


@pytest.mark.ray
def test_rays_learners_checkpoint_when_the_command_is_told_to_stop(tmp_path):
    command = [sys.executable, "-m", "scripts.train", "runtime=ray"]
    output, _ = interrupt(command, tmp_path, lambda process, _: process.terminate())
    assert "Traceback" not in output


def test_with_nothing_unsaved_a_signal_stops_at_once():
    earlier = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt), Stop().on_signals(600):
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == earlier


@pytest.mark.parametrize("hurried_by", ["the deadline", "Ctrl-C"])
def test_the_wait_for_a_checkpoint_can_end(hurried_by):
    stop, waited = Stop(waits=True), False
    with pytest.raises(KeyboardInterrupt), stop.on_signals(0.5 if hurried_by == "the deadline" else 600):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        waited = stop.asked
        if hurried_by == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        time.sleep(30)
    assert waited


def test_a_checkpoint_that_has_begun_outlasts_the_grace():
    stop, finished = Stop(waits=True), False
    with pytest.raises(KeyboardInterrupt), stop.on_signals(0):
        stop.saving = True
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.5)
        finished = True
        stop.release()
    assert finished
