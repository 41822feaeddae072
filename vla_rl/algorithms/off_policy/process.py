"""Learning in another process, so that a robot never waits for an update: both ends of it, and its watchdog."""

import os
import socket
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import StateDict, flatten_state, unflatten_state
from vla_rl.algorithms.off_policy.guard import Directive, Guard
from vla_rl.algorithms.off_policy.learner import UpdateMetrics, Updater, UpdateSchedule, held_episodes
from vla_rl.contracts import InputError, RunError, derive_seed
from vla_rl.distributed.device import use_gpu
from vla_rl.distributed.threads import fit_threads
from vla_rl.process import Channel, ChildProcess, encode

Arrays = dict[str, np.ndarray]
"""Tensors as they travel: these unpickle far faster, which spares the acting process's interpreter lock."""


_NICENESS = 10
_REPORT_INTERVAL_S = 0.25


_START_TIMEOUT_S = 120.0
_WORK_TIMEOUT_S = 600.0  # for one piece of work, of which the longest is reading a resumed run's replay
_BEATS_PER_TIMEOUT = 10
_STATUS_WAIT_S = 0.01  # the halt waits no longer to learn how the process died


@dataclass(frozen=True)
class Begin:
    schedule: UpdateSchedule  # with empty replays
    state: StateDict  # to go on from
    seed: int
    timeout_s: float  # the silence that halts the robot


@dataclass(frozen=True)
class Admit:
    stop: int  # every episode before this number is stored
    directive: Directive | None  # in the light of them


@dataclass(frozen=True)
class Snapshot:
    """Asks for a `Report` with a `state`."""


@dataclass(frozen=True)
class Heartbeat:
    busy_s: float  # on the present piece of work: starting, an update, an episode or a snapshot


@dataclass(frozen=True)
class Report:
    """The learner between two updates."""

    weights: Arrays  # the network's, with its buffers
    updates: int
    due: int
    admitted: int  # episodes
    replay_steps: int
    metrics: UpdateMetrics  # since the last report
    state: Arrays | None


@dataclass(frozen=True)
class Failure:
    cause: str


def as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


class _Stopwatch:
    """Times one piece of work. The learning thread sets it, and the heartbeat's reads it."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began: float | None = time.monotonic()

    def wait_for(self, inbox: SimpleQueue[Any]) -> Any:
        self._began = None
        message = inbox.get()
        self.restart()
        return message

    def read(self) -> float:
        return 0.0 if (began := self._began) is None else time.monotonic() - began


def run_learner(descriptor: int) -> None:
    """The learner's process: admit episodes as they come, make the updates that are due, and report."""
    channel = Channel(descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    stopwatch = _Stopwatch()

    def beat(interval_s: float) -> None:
        while True:
            channel.send(Heartbeat(stopwatch.read()))
            time.sleep(interval_s)

    def listen() -> None:
        while True:
            inbox.put(channel.receive())

    threading.Thread(target=_exit_after, args=(listen, channel), daemon=True).start()
    begin: Begin = inbox.get()
    beating = partial(beat, begin.timeout_s / _BEATS_PER_TIMEOUT)
    threading.Thread(target=_exit_after, args=(beating, channel), daemon=True).start()
    os.nice(_NICENESS)  # Linux applies it to this thread and those it starts, so the heartbeat keeps its priority
    _exit_after(lambda: _learn(begin, inbox, channel, stopwatch), channel)


def _learn(begin: Begin, inbox: SimpleQueue[Any], channel: Channel, stopwatch: _Stopwatch) -> None:
    schedule, learner, replay = begin.schedule, begin.schedule.learner, begin.schedule.buffers.online
    if learner.device.type == "cuda":
        use_gpu(learner.device)
    fit_threads(learner.device)
    torch.set_num_threads(max(torch.get_num_threads() - 1, 1))  # a core is left for acting
    schedule.load_state_dict(begin.state)
    replay.restore(*held_episodes(begin.state))
    schedule.buffers.admit_demonstrations()
    generator = torch.Generator().manual_seed(derive_seed("concurrent updates", begin.seed, learner.updates))

    def report(metrics: UpdateMetrics, state: Arrays | None = None) -> None:
        weights = as_arrays(learner.network.state_dict())
        channel.send(Report(weights, learner.updates, schedule.due, replay.next, replay.steps, metrics, state))
        stopwatch.restart()

    report(UpdateMetrics())
    while True:
        if schedule.due and inbox.empty():
            metrics, deadline = UpdateMetrics(), time.monotonic() + _REPORT_INTERVAL_S
            while schedule.due and inbox.empty() and time.monotonic() < deadline:
                metrics.note(schedule.update(generator))
            report(metrics)
        elif isinstance(request := stopwatch.wait_for(inbox), Admit):
            if request.directive is not None:
                learner.follow(request.directive)
            # One by one, so that the schedule does not depend on how they were announced.
            while replay.next < request.stop:
                schedule.admit(replay.next + 1)
            report(UpdateMetrics())
        else:
            report(UpdateMetrics(), as_arrays(flatten_state(schedule.state_dict())))


def _exit_after(task: Callable[[], None], channel: Channel) -> None:
    """Whichever thread stops ends the process, which has nothing to write."""
    try:
        task()
    except (EOFError, ConnectionError):
        pass  # the acting process is gone
    except (InputError, RunError) as error:
        channel.send(Failure(str(error)))
    except Exception as error:
        traceback.print_exc()
        channel.send(Failure(f"{type(error).__name__}: {error}"))
    finally:
        os._exit(1)


class LearnerProcess:
    """The acting process's end. One thread writes and one reads, so that only `wait` and `snapshot` can block."""

    def __init__(self, begin: Begin, halt: Callable[[str], None]) -> None:
        self._timeout_s, self._halt = begin.timeout_s, halt
        self._outbox: SimpleQueue[list[Any] | None] = SimpleQueue()
        self.send(begin)
        self._changed = threading.Condition()
        self._latest: Report | None = None
        self._snapshot: Report | None = None
        self._asked = self._answered = 0  # snapshots
        self._metrics = UpdateMetrics()
        self._failure: str | None = None
        self._closed = False

        self._deaf = False  # whether it has stopped reading
        self._process = ChildProcess(f"{__name__}:run_learner")
        self.pid, self._channel = self._process.pid, self._process.channel
        self._channel.set_timeout(_START_TIMEOUT_S)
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

    def take_metrics(self) -> UpdateMetrics:
        with self._changed:
            metrics, self._metrics = self._metrics, UpdateMetrics()
        return metrics

    def close(self) -> None:
        """The learner writes no file, so killing it loses nothing, and works on a frozen one too."""
        self._closed = True
        self._process.kill()
        self._process.join()
        self._outbox.put(None)
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._channel.close()

    def _write(self) -> None:
        try:
            while (encoded := self._outbox.get()) is not None:
                self._channel.send_encoded(encoded)
        except OSError as error:  # the watchdog reports it
            self._deaf = isinstance(error, TimeoutError)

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
                message = self._channel.receive()
                if self._deaf:
                    raise TimeoutError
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
                if not started:
                    self._channel.set_timeout(self._timeout_s)
                self._note(message)

    def _note(self, report: Report) -> None:
        with self._changed:
            self._latest = report
            self._metrics.merge(report.metrics)
            if report.state is not None:
                self._snapshot, self._answered = report, self._answered + 1
            self._changed.notify_all()

    def _died(self) -> str:
        try:
            status = self._process.popen.wait(_STATUS_WAIT_S)
        except subprocess.TimeoutExpired:
            return "The learner died."
        hint = " That often means that memory ran out: lower algo.replay_steps." if status == -9 else ""
        return f"The learner died with status {status}.{hint}"


class SubprocessUpdater(Updater):
    """Here `schedule` is only what the learner's process starts from: this one stores episodes, and admits none."""

    def __init__(self, schedule: UpdateSchedule, guard: Guard | None, seed: int, halt: Callable[[str], None]) -> None:
        super().__init__(schedule, guard, seed)
        self._halt = halt
        self.process: LearnerProcess | None = None
        self._state = schedule.state_dict()  # the last snapshot
        self._offered = 0  # episodes
        self._taken: Report | None = None

    def check(self) -> None:
        """Raise if the learner has failed."""
        if self.process is not None:
            self.process.check()

    def start(self) -> None:
        self._running().wait()

    def on_stored(self, stop: int) -> None:
        # Replay admits in order. Files from `stop` on are an interrupted run's, and wait for their iteration.
        while self._offered < stop and self.schedule.buffers.online.path(self._offered).exists():
            self._offered += 1
        self._running().send(Admit(self._offered, self._directive(self._offered)))

    def on_episode_start(self) -> None:
        self._take_weights(self._running().wait())

    def update(self, iteration: int, stop: int) -> dict[str, float]:
        process = self._running()
        report = process.wait()
        counts = {"updates": report.updates, "updates_behind": report.due, "replay_steps": report.replay_steps}
        return process.take_metrics().means() | counts

    def finish(self) -> None:
        if self.process is not None or self.schedule.due:  # a resumed run may owe updates
            self._take_weights(self._running().wait(lambda report: report.admitted == self._offered and not report.due))

    def state_dict(self) -> StateDict:
        if self.process is not None:
            report = self.process.snapshot()
            assert report.state is not None
            self._take_weights(report)
            self._state = unflatten_state(as_tensors(report.state))
        return self._state

    def load_state_dict(self, state: StateDict) -> None:
        self.schedule.load_state_dict(state)
        self._state, self._offered = state, held_episodes(state)[1]

    def prune_replay(self) -> None:
        self.schedule.buffers.online.prune(held_episodes(self._state)[0])

    def close(self) -> None:
        if self.process is not None:
            self.process.close()

    def _running(self) -> LearnerProcess:
        if self.process is None:
            timeout_s = self.schedule.learner.config.learner_timeout_s
            self.process = LearnerProcess(Begin(self.schedule, self._state, self._seed, timeout_s), self._halt)
        return self.process

    def _take_weights(self, report: Report) -> None:
        if report is not self._taken:
            self.schedule.learner.network.load_state_dict(as_tensors(report.weights))
            self._taken = report
            if self._guard is not None:
                self._guard.deploy()
