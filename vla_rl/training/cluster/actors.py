"""Ray actors: where in the cluster each goes, and doing long jobs while still answering.

So an actor whose node is lost always finds room on another, where it makes the run slower and does not stall it.
"""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

import ray
import torch
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch.optim.optimizer import register_optimizer_step_post_hook

from vla_rl.contracts import InputError, RunError, usable_cores
from vla_rl.distributed.threads import user_chose_threads

_POLL_S = 0.5


@dataclass(frozen=True)
class Surroundings:
    """What an actor needs in order to find the same files and modules as the command."""

    folder: str
    path: list[str]

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(str(Path.cwd()), [str(Path(entry).absolute()) for entry in sys.path])

    def adopt(self) -> None:
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])


def in_rays_words(error: Exception) -> str:
    """Why an actor is gone, such as for lack of memory, without the lines that only identify it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return f"(Ray: {' '.join(lines)[:600]})"


def resources(kind: str) -> dict[str, int]:
    """How many of "CPU" or "GPU" each living node has, beginning with the head, which no run outlives anyway."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: ("node:__internal_head__" not in node["Resources"], node["NodeID"]))
    return {node["NodeID"]: int(node["Resources"].get(kind, 0)) for node in nodes}


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def policies_here(device_type: str, count: int) -> int:
    """How many of `count` actors that each hold a policy may be on this node."""
    if device_type == "cuda":
        return max(min(resources("GPU")[this_node()], count), 1)
    cores = resources("CPU")
    return max(math.ceil(count * cores[this_node()] / max(sum(cores.values()), 1)), 1)


def among_cores(number: int, count: int) -> dict[str, Any]:
    """The options of one of `count` actors that are spread evenly over the cluster's cores."""
    cores = [node for node, cores in resources("CPU").items() for _ in range(cores)] or [this_node()]
    # With a byte of memory, since Ray puts an actor that asks for nothing on a random node, whatever it prefers.
    affinity = NodeAffinitySchedulingStrategy(cores[number * len(cores) // count], soft=True)
    return {"num_cpus": 0, "memory": 1, "scheduling_strategy": affinity}


def on_gpu(share: float) -> dict[str, Any]:
    return {"num_cpus": 0, "num_gpus": share}


def for_policy(device_type: str, number: int, count: int) -> dict[str, Any]:
    """The options of one of `count` actors that each hold a policy."""
    return on_gpu(1) if device_type == "cuda" else among_cores(number, count)


class ActorLost(RunError):
    """It has died or frozen, or found no room in the cluster."""


class Role:
    def news(self) -> Any:
        """What has happened. It is called beside the running job."""


class Pulse:
    """A job shows that it is not stuck by ending an episode, by an optimiser's step, or by waiting for an actor."""

    last = time.monotonic()

    @classmethod
    def beat(cls, *_: object) -> None:
        cls.last = time.monotonic()


@dataclass(frozen=True)
class Status:
    news: Any
    quiet_s: float = 0.0
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Host:
    def __init__(self, surroundings: Surroundings, threads: int | None) -> None:
        """`threads` are those that the user chose for the command. None: the role fits them to its node."""
        surroundings.adopt()
        if threads is None:
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray's, which is 1 for an actor that reserves no core
        else:
            os.environ["OMP_NUM_THREADS"] = str(threads)
            torch.set_num_threads(min(threads, usable_cores()))
        register_optimizer_step_post_hook(Pulse.beat)
        self._jobs: dict[int, futures.Future[Any]] = {}
        self._queue: SimpleQueue[tuple[futures.Future[Any], str, tuple[Any, ...]]] = SimpleQueue()
        # Not an executor, which Python joins at exit: a killed actor whose job is stuck would keep its GPU and lock.
        Thread(target=self._run_jobs, daemon=True).start()

    def become(self, role: Callable[..., Role], *arguments: Any) -> None:
        self._role = role(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        Pulse.beat()
        return getattr(self._role, method)(*arguments)

    def submit(self, number: int, method: str, *arguments: Any) -> None:
        self._jobs[number] = futures.Future()
        self._queue.put((self._jobs[number], method, arguments))

    def _run_jobs(self) -> None:
        while True:
            job, method, arguments = self._queue.get()
            try:
                job.set_result(self.call(method, *arguments))
            except BaseException as error:
                job.set_exception(error)
            del job, arguments  # they may hold a rollout or weights

    def poll(self, number: int) -> Status:
        if not futures.wait([self._jobs[number]], _POLL_S).done:
            return Status(self._role.news(), time.monotonic() - Pulse.last)
        job = self._jobs.pop(number)
        if (error := job.exception()) is None:
            return Status(self._role.news(), done=True, result=job.result())
        if not isinstance(error, InputError | RunError | KeyboardInterrupt):
            error = RunError(f"An actor failed:\n{''.join(traceback.format_exception(error))}")
        return Status(self._role.news(), done=True, error=error)


class ActorHandle:
    """The caller's end of a `Host`. No wait outlasts `timeout_s`."""

    def __init__(
        self, name: str, options: dict[str, Any], timeout_s: float, role: Callable[..., Role], *arguments: Any
    ) -> None:
        self.name, self._timeout_s, self._numbers = name, timeout_s, count()
        hosts: Any = ray.remote(Host)
        threads = torch.get_num_threads() if user_chose_threads() else None
        self._host = hosts.options(**options).remote(Surroundings.here(), threads)
        self._sent = [self._host.become.remote(role, *arguments)]

    def call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """Something brief, beside the running job."""
        return self._get(self._host.call.remote(method, *arguments), timeout_s)

    def submit(self, method: str, *arguments: Any) -> int:
        """Returns the job's number."""
        self._sent.append(self._host.submit.remote(number := next(self._numbers), method, *arguments))
        return number

    def poll(self, number: int, patient: bool = False) -> Status:
        """Waits a moment for the job. One that is done is forgotten. A `patient` caller does not mind a stuck one."""
        status = self._get(self._host.poll.remote(number))
        Pulse.beat()
        if status.quiet_s > self._timeout_s and not patient:
            raise ActorLost(f"{self.name} ended no episode and took no step in runtime.timeout_s={self._timeout_s:g}.")
        return status

    def kill(self) -> None:
        ray.kill(self._host)

    def _get(self, asked: Any, timeout_s: float | None = None) -> Any:
        try:
            answers, self._sent = ray.get([*self._sent, asked], timeout=timeout_s or self._timeout_s), []
        except GetTimeoutError as cause:
            raise ActorLost(
                f"{self.name} was silent for runtime.timeout_s={self._timeout_s:g}, or found no free GPU."
            ) from cause
        except ray.exceptions.RayTaskError as cause:
            if isinstance(cause.cause, InputError):
                raise cause.cause from None
            raise RunError(f"{self.name} failed. Does its node have the same packages?\n{cause}") from cause
        except RayError as cause:
            raise ActorLost(f"{self.name} or its node was lost. {in_rays_words(cause)}") from cause
        return answers[-1]
