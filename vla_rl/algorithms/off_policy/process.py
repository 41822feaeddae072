"""The acting process's end of the learner's process, and the watchdog over it."""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from vla_rl.algorithms.off_policy.learner import UpdateMetrics
from vla_rl.algorithms.off_policy.messages import Begin, Channel, Failure, Heartbeat, Report, Snapshot, encode
from vla_rl.contracts import RunError

# Ctrl-C and a hang-up are the acting process's to handle, also during the seconds that importing torch takes.
_BOOT = """
import json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
sys.path[:], *arguments = json.loads(sys.argv[1])
from vla_rl.algorithms.off_policy.learner_main import main
main(*arguments)
"""
_START_TIMEOUT_S = 120.0
_WORK_TIMEOUT_S = 600.0  # for one piece of work, of which the longest is reading a resumed run's replay
_BEATS_PER_TIMEOUT = 10
_STATUS_WAIT_S = 0.01  # the halt waits no longer to learn how the process died


class LearnerProcess:
    """A fresh interpreter. One thread writes to it and one reads, so that only `wait` and `snapshot` can block."""

    def __init__(self, begin: Begin, timeout_s: float, halt: Callable[[str], None]) -> None:
        self._timeout_s, self._halt = timeout_s, halt
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(begin)
        self._changed = threading.Condition()
        self._latest: Report | None = None
        self._snapshot: Report | None = None
        self._asked = self._answered = 0  # snapshots
        self._tally = UpdateMetrics()
        self._failure: str | None = None
        self._closed = False

        self._socket, theirs = socket.socketpair()
        self._channel = Channel(self._socket)
        with theirs:
            arguments = [list(map(str, sys.path)), theirs.fileno(), timeout_s / _BEATS_PER_TIMEOUT]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps(arguments)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self.pid = self._process.pid
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._write, self._watch)]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(encode(message))

    def check(self) -> None:
        if self._failure is not None and not self._closed:
            raise RunError(self._failure)

    def wait(self, until: Callable[[Report], bool] = lambda report: True) -> Report:
        """The newest report, once it satisfies `until`. The first says that the learner has started."""
        with self._changed:
            while True:
                self.check()
                if self._latest is not None and until(self._latest):
                    return self._latest
                assert not self._closed, "a closed learner reports nothing more"
                self._changed.wait()

    def snapshot(self) -> Report:
        """A report with a `state`, made after all that was sent. It takes at most the update that is under way."""
        self._asked += 1
        self.send(Snapshot())
        self.wait(lambda report: self._answered == self._asked)
        assert self._snapshot is not None
        return self._snapshot

    def take_tally(self) -> UpdateMetrics:
        with self._changed:
            tally, self._tally = self._tally, UpdateMetrics()
        return tally

    def close(self) -> None:
        """The learner writes no file, so killing it loses nothing, and works on a frozen one too."""
        self._closed = True
        self._process.kill()
        self._process.wait()
        self._outbox.put(None)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._socket.close()

    def _write(self) -> None:
        with suppress(OSError):  # the watchdog finds the cause
            while (encoded := self._outbox.get()) is not None:
                self._channel.send(encoded)

    def _watch(self) -> None:
        failure = self._read_until_failure()
        if self._closed:
            return
        self._failure = failure = f"{failure} Every finished episode is stored, and run.resume=true continues."
        try:
            self._halt(failure)
        finally:
            self._process.kill()
            with self._changed:
                self._changed.notify_all()

    def _read_until_failure(self) -> str:
        while True:
            started = self._latest is not None
            try:
                message = self._channel.receive(self._timeout_s if started else _START_TIMEOUT_S)
            except TimeoutError:
                if not started:
                    return f"The learner did not start within {_START_TIMEOUT_S:g} s."
                return f"The learner was silent for algo.learner_timeout_s={self._timeout_s:g}, and was stopped."
            except (EOFError, OSError):
                return self._died()
            except Exception as error:  # a watchdog that ended unnoticed would guard nothing
                return f"The learner's message could not be read: {error!r}."
            if isinstance(message, Failure):
                return f"The learner failed: {message.cause.rstrip('.')}."
            if isinstance(message, Heartbeat) and message.busy_s > _WORK_TIMEOUT_S:
                return f"The learner was stuck for {_WORK_TIMEOUT_S:g} s in an update or in replay, and was stopped."
            if isinstance(message, Report):
                self._note(message)

    def _note(self, report: Report) -> None:
        with self._changed:
            self._latest = report
            self._tally.merge(report.tally)
            if report.state is not None:
                self._snapshot, self._answered = report, self._answered + 1
            self._changed.notify_all()

    def _died(self) -> str:
        try:
            status = self._process.wait(_STATUS_WAIT_S)
        except subprocess.TimeoutExpired:
            return "The learner died."
        hint = " That often means that memory ran out: lower algo.replay_steps." if status == -9 else ""
        return f"The learner died with status {status}.{hint}"
