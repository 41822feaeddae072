"""Runs that are struck at a chosen write. Each is a fork of a process that has already imported everything."""

import errno
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from tests.runs.toy_runs import assert_same_run
from vla_rl.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "vla_rl.cli.train", "torch._dynamo", "matplotlib.backends.backend_svg"])
_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "shutil.rmtree")
_GROWS = ("os.mkdir", "open")
DEADLINE_S = 300


def sit(arguments, folder, fault=None, at=0, filler=None):
    """`vla-rl train`, resumed if it can be. Returns its exit status, its output, and the changes that it made.

    Just before change number `at`, it is "killed" or the disk is "full". A `filler` is a file on a small disk that
    then takes all the room; without one the writes are refused here.
    """
    log = (
        folder.parent / f"{folder.name}.log"
        if filler is None
        else Path(tempfile.gettempdir()) / f"sitting-{os.getpid()}.log"
    )
    resume = f"run.resume={(folder / 'config.yaml').exists()}"
    process = _CONTEXT.Process(target=_sit, args=([*arguments, resume], folder, log, fault, at, filler))
    process.start()
    process.join(DEADLINE_S)
    hung = process.is_alive()
    process.kill()
    assert not hung, f"it hung: {log.read_text()}"
    lines = log.read_text().splitlines()
    return process.exitcode, "\n".join(lines), [line[1:] for line in lines if line.startswith("@")]


def survive(arguments, folder, whole, fault, at, filler=None, loads=lambda policy: None):
    """Strike a run, and check that it goes on to equal `whole`. Returns the change that was struck."""
    status, output, changes = sit(arguments, folder, fault, at, filler)
    assert len(changes) > at and "Traceback" not in output, output
    if fault == "killed":
        assert status == -signal.SIGKILL, output
    else:
        assert status in (1, 2) and "No space left on device" in output, output
    if filler is not None:
        filler.unlink()
    if (folder / "policy").exists():
        loads(folder / "policy")
    status, output, _ = sit(arguments, folder)
    assert status == 0, output
    assert_same_run(folder, whole)
    assert not list(folder.rglob(".*")), "something was left half done"
    return changes[at]


def _sit(arguments, folder, log, fault, at, filler):
    made = 0

    def watch(event, details):
        nonlocal made
        writes = event == "open" and isinstance(details[1], str) and bool(set(details[1]) & set("wax"))
        if not (writes or event in _CHANGES):
            return
        path, within = str(details[0]), event in ("os.remove", "os.rmdir") and details[1] not in (-1, None)
        if not (path.startswith(str(folder)) or within):  # `rmtree` names files by their open folder
            return
        print(f"@{event} {path.removeprefix(str(folder))}", flush=True)
        made += 1
        if fault == "killed" and made > at:
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "full" and filler is not None and made == at + 1:
            room = os.statvfs(filler.parent)
            filler.write_bytes(bytes(room.f_bavail * room.f_frsize))
        elif fault == "full" and filler is None and made > at and event in _GROWS and not Path(path).is_dir():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    with log.open("w") as output, redirect_stdout(output), redirect_stderr(output):
        sys.addaudithook(watch)
        try:
            status = main(["train", *arguments, f"run.dir={folder}"])
        except BaseException:
            sys.excepthook(*sys.exc_info())
            status = 3
    sys.exit(status)
