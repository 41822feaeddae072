"""Commands that are struck at a chosen moment. Each is a fork of a process that has already imported everything."""

import errno
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from tests.survival.faulty import NOTES
from vla_rl.cli.main import main
from vla_rl.runs.checkpoints import CheckpointFolder
from vla_rl.training.loop import LearnerRank

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "torch._dynamo", "matplotlib.backends.backend_svg", "matplotlib.figure", "scipy.stats"]
    + [f"vla_rl.commands.{command}" for command in ("train", "eval", "sft", "collect")]
)
_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "shutil.rmtree")
_SAVE_EVERY = 3  # steps or iterations, in place of the clock
DEADLINE_S = 300

SIGNALS = {"killed": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP}
REFUSALS = {"full disk": errno.ENOSPC, "read-only": errno.EROFS}


@dataclass(frozen=True)
class Sitting:
    status: int
    output: str
    moments: list[str]  # each change to the folder, and "done N" after each iteration or step
    cpu_s: float

    def done(self):
        return [int(moment.split()[1]) for moment in self.moments if moment.startswith("done ")]


def sit(command, folder, fault=None, at=0, notes=None, filler=None):
    """Run `vla-rl` with the words of `command`, and fail if it hangs, prints a traceback or leaves a process.

    At moment number `at` it meets one of the `SIGNALS` or `REFUSALS`, or a "closed pipe". Moments are counted in
    `folder`, and beside it under names that hold its own. `notes` is the folder of its workers' faults. A `filler`
    is a file on a small disk that then takes all the room; without one the writes are refused here.
    """
    with tempfile.TemporaryDirectory() as scratch:
        output, moments, cpu = (Path(scratch, name) for name in ("output", "moments", "cpu"))
        striker = _Striker(folder, fault, at, filler, moments)
        process = _CONTEXT.Process(target=_sit, args=(list(command), striker, notes, output, cpu))
        process.start()
        process.join(DEADLINE_S)
        hung = process.is_alive()
        left = _await_group(process.pid, 0 if hung else 30)
        if hung or left:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        said = output.read_text()
        assert not hung, f"it hung: {said}"
        assert not left, f"it left a process behind: {said}"
        assert "Traceback" not in said, said
        return Sitting(process.exitcode, said, moments.read_text().splitlines(), float(cpu.read_text()))


def _await_group(group, timeout_s):
    """Whether any of its processes still runs then."""
    deadline = time.monotonic() + timeout_s
    while True:
        running = False
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                running |= os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
        if not running or time.monotonic() > deadline:
            return running
        time.sleep(0.1)


class _Striker:
    def __init__(self, folder, fault, at, filler, moments):
        self._folder, self._fault, self._at, self._filler, self._moments = folder, fault, at, filler, moments
        self._passed = 0

    def install(self, note_cpu):
        self._log, self._note_cpu = self._moments.open("w", buffering=1), note_cpu
        self._count(LearnerRank, "iterate")
        asked = count(1)
        CheckpointFolder.due = lambda _: next(asked) % _SAVE_EVERY == 0
        sys.addaudithook(self._hear)

    def _count(self, cls, name):
        method = getattr(cls, name)

        def counted(instance, number, *others):
            result = method(instance, number, *others)
            self._pass(f"done {number + 1}")
            return result

        setattr(cls, name, counted)

    def _hear(self, event, details):
        writes = event == "open" and isinstance(details[1], str) and bool(set(details[1]) & set("wax"))
        if not (writes or event in _CHANGES):
            return
        path, folder = str(details[0]), self._folder
        within = event in ("os.remove", "os.rmdir") and details[1] not in (-1, None)  # as `rmtree` names its files
        if not (within or path.startswith((str(folder), f"{folder.parent}/.{folder.name}"))):
            return
        self._pass(f"{event} {path.removeprefix(str(folder))}")
        if self._fault in REFUSALS and self._filler is None and self._passed > self._at:
            grows = event in ("os.mkdir", "open")
            if (grows or self._fault == "read-only") and not (event == "os.mkdir" and Path(path).is_dir()):
                raise OSError(REFUSALS[self._fault], os.strerror(REFUSALS[self._fault]), path)

    def _pass(self, moment):
        print(moment, file=self._log)
        self._passed += 1
        if self._passed != self._at + 1:
            return
        self._note_cpu()
        if self._fault in ("closed pipe", "SIGHUP"):
            reading, writing = os.pipe()
            os.close(reading)
            for descriptor in (1, 2):
                os.dup2(writing, descriptor)
        if self._fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._fault in SIGNALS:  # to its workers too, as Slurm and a terminal send them
            os.killpg(os.getpid(), SIGNALS[self._fault])
        elif self._fault == "full disk" and self._filler is not None:
            room = os.statvfs(self._filler.parent)
            self._filler.write_bytes(bytes(room.f_bavail * room.f_frsize))


def _sit(command, striker, notes, output, cpu):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup too
    os.environ |= {NOTES: str(notes)} if notes else {}
    with output.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    clock = os.open(cpu, os.O_WRONLY | os.O_CREAT)

    def note_cpu():
        os.pwrite(clock, f"{sum(os.times()[:4]):12.3f}".encode(), 0)

    note_cpu()
    striker.install(note_cpu)
    try:
        status = main(command)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 3
    note_cpu()
    sys.exit(status)
