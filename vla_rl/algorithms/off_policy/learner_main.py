"""What the learner's process does: admit episodes as they come, make the updates that are due, and report."""

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

from vla_rl.algorithms.base import flatten_state
from vla_rl.algorithms.off_policy.learner import UpdateMetrics, held_episodes
from vla_rl.algorithms.off_policy.messages import (
    Admit,
    Arrays,
    Begin,
    Channel,
    Failure,
    Heartbeat,
    Report,
    as_arrays,
    encode,
)
from vla_rl.contracts import InputError, RunError, derive_seed
from vla_rl.distributed.device import use_gpu
from vla_rl.distributed.threads import fit_threads

_NICENESS = 10
_REPORT_INTERVAL_S = 0.25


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


def main(descriptor: int, heartbeat_s: float) -> None:
    channel = Channel(socket.socket(fileno=descriptor))
    inbox: SimpleQueue[Any] = SimpleQueue()
    stopwatch = _Stopwatch()

    def beat() -> None:
        while True:
            channel.send(encode(Heartbeat(stopwatch.read())))
            time.sleep(heartbeat_s)

    def listen() -> None:
        while True:
            inbox.put(channel.receive())

    for task in (beat, listen):
        threading.Thread(target=_exit_after, args=(task, channel), daemon=True).start()
    os.nice(_NICENESS)  # Linux applies it to this thread and those it starts, so the heartbeat keeps its priority
    _exit_after(lambda: _learn(inbox.get(), inbox, channel, stopwatch), channel)


def _learn(begin: Begin, inbox: SimpleQueue[Any], channel: Channel, stopwatch: _Stopwatch) -> None:
    schedule, learner, replay = begin.schedule, begin.schedule.learner, begin.schedule.buffers.online
    if learner.device.type == "cuda":
        use_gpu(learner.device)
    fit_threads(learner.device)
    torch.set_num_threads(max(torch.get_num_threads() - 1, 1))  # a core is left for acting
    schedule.load_parts(begin.parts)
    replay.restore(*held_episodes(begin.parts))
    schedule.buffers.admit_demonstrations()
    generator = torch.Generator().manual_seed(derive_seed("concurrent updates", begin.seed, learner.updates))

    def report(tally: UpdateMetrics, state: Arrays | None = None) -> None:
        weights = as_arrays(learner.network.state_dict())
        channel.send(encode(Report(weights, learner.updates, schedule.due, replay.next, replay.steps, tally, state)))
        stopwatch.restart()

    report(UpdateMetrics())
    while True:
        if schedule.due and inbox.empty():
            tally, deadline = UpdateMetrics(), time.monotonic() + _REPORT_INTERVAL_S
            while schedule.due and inbox.empty() and time.monotonic() < deadline:
                tally.note(schedule.update(generator))
            report(tally)
        elif isinstance(request := stopwatch.wait_for(inbox), Admit):
            if request.directive is not None:
                learner.follow(request.directive)
            # One by one, so that the schedule does not depend on how they were announced.
            while replay.next < request.stop:
                schedule.admit(replay.next + 1)
            report(UpdateMetrics())
        else:
            report(UpdateMetrics(), as_arrays(flatten_state(schedule.parts())))


def _exit_after(task: Callable[[], None], channel: Channel) -> None:
    """Whichever thread stops ends the process, which has nothing to write."""
    try:
        task()
    except (EOFError, ConnectionError):
        pass  # the acting process is gone
    except (InputError, RunError) as error:
        channel.send(encode(Failure(str(error))))
    except Exception as error:
        traceback.print_exc()
        channel.send(encode(Failure(f"{type(error).__name__}: {error}")))
    finally:
        os._exit(1)
