"""The thread on which a policy runs, and the clock by which it is awaited."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

Result = TypeVar("Result")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]

_FAREWELL_S = 1.0


class Background:
    """Runs jobs in turn on one daemon thread. A `ThreadPoolExecutor` would wait at exit for a frozen server."""

    def __init__(self) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        thread = threading.Thread(target=_work, args=(self._jobs,), name="policy", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._jobs, thread)

    def submit(self, job: Callable[[], Result]) -> futures.Future[Result]:
        answer: futures.Future[Result] = futures.Future()
        self._jobs.put((job, answer))
        return answer

    def wait(self, answer: futures.Future[Any], seconds: float | None) -> bool:
        """Whether it has come within `seconds`. None is no limit."""
        return bool(futures.wait([answer], seconds).done)

    def now(self) -> float:
        return time.monotonic()


class Inline(Background):
    """For a simulated clock, on which a job takes no time."""

    def __init__(self) -> None:
        pass

    def submit(self, job: Callable[[], Result]) -> futures.Future[Result]:
        answer: futures.Future[Result] = futures.Future()
        answer.set_result(job())
        return answer

    def now(self) -> float:
        return 0.0


def _work(jobs: _Jobs) -> None:
    while item := jobs.get():
        _run(*item)
        del item  # it would keep an ended episode alive, and with it a connection to a server


def _run(job: Callable[[], Result], answer: futures.Future[Result]) -> None:
    try:
        answer.set_result(job())
    except BaseException as error:  # whoever waits must hear of it
        answer.set_exception(error)


def _stop(jobs: _Jobs, thread: threading.Thread) -> None:
    """A daemon thread that is inside torch while Python shuts down aborts the process, so it gets time to finish."""
    jobs.put(None)
    if thread is not threading.current_thread():
        thread.join(_FAREWELL_S)
