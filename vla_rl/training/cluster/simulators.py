"""The simulators of an actor that plays: its own workers, which share memory with it, or actors of their own.

Each of those relays to a worker process, so `sim.python` and the deadlines work as they do locally.
"""

import math
import os
from collections import deque
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from vla_rl.contracts import Env, InputError, Resources, RunError, SimConfig
from vla_rl.contracts.machine import gpu_memory, host_memory
from vla_rl.distributed.config import RayRuntime
from vla_rl.envs.config import HostedConfig, WorldBatchConfig
from vla_rl.envs.pool import WorkerPool
from vla_rl.envs.worker import Worker, WorkerLink, WorkerLost
from vla_rl.training.cluster import actors

_MARGIN_S = 30.0  # beyond `sim.timeout_s`, so that a worker's silence is reported by its actor, which can stop it
_CLOSING_S = 10.0
_RELAYING = {
    "enable_task_events": False,
    # Frames of up to 4 MiB come with the answer. Through Ray's object store, each answer would cost 2 ms more.
    "runtime_env": {"env_vars": {"RAY_max_direct_call_object_size": str(4 * 2**20)}},
}


def describe_apart(sim: SimConfig) -> None:
    """Have a simulator that may run on a GPU describe itself for this node, and leave nothing on that GPU."""
    if isinstance(sim, WorldBatchConfig):
        sim.describe_in_subprocess()


def open_simulators(sim: SimConfig, runtime: RayRuntime, player: int, players: int) -> Env:
    """For one of the `players` processes that act."""
    if not isinstance(sim, HostedConfig):
        return sim.open()
    share = _share(runtime, players)
    sim = sim.fitted(share)
    if not (workers := count_workers(sim, runtime, share.cores)):
        return sim.open()
    hosted = sim.with_workers(workers)
    if runtime.placement != "separate":
        return hosted.open()
    require_described_device(sim, runtime)

    def connect(number: int) -> WorkerLink:
        if runtime.simulator_gpus:
            options = actors.on_gpu(1 / math.ceil(workers * players / runtime.simulator_gpus))
        else:
            options = actors.among_cores(player * workers + number, players * workers)
        return _Remote(number, hosted, options, runtime.timeout_s)

    env = hosted.note_sizes(WorkerPool(hosted, workers, connect), workers)
    env.host_bytes = env.gpu_bytes = 0  # they are spread over the cluster
    return env


def require_described_device(sim: SimConfig, runtime: RayRuntime) -> None:
    """A separate worker chooses its device by the GPUs that it is given, and the run reports the spec's."""
    on_gpu = sim.runs_on_gpu(spec := sim.spec()) if isinstance(sim, WorldBatchConfig) else None
    if on_gpu and not runtime.simulator_gpus:
        raise InputError(
            f"{spec.choice} runs on a GPU, but with runtime.placement=separate, runtime.simulator_gpus=0 gives it "
            "none. Set runtime.simulator_gpus=1 or more, or sim.device=cpu."
        )
    if on_gpu is False and runtime.simulator_gpus and getattr(sim, "device", None) == "auto":
        raise InputError(
            f"runtime.simulator_gpus is {runtime.simulator_gpus}, but {spec.choice} finds no GPU where the learner "
            "runs, which is where it is described. Give the learners GPUs, or set runtime.simulator_gpus=0."
        )


def _share(runtime: RayRuntime, players: int) -> Resources:
    """What falls to one player's simulators."""
    cores, here = actors.resources("CPU"), actors.this_node()
    share = max(sum(cores.values()) // players, 1)
    if runtime.placement == "separate":
        memory = host_memory() * share // max(cores[here], 1)  # as much for each core as this node has
        return Resources(share, memory, gpu_memory())
    share = max(min(share, cores[here] // actors.policies_here("cuda", players)), 1)
    neighbours = max(actors.policies_here(kind, players) for kind in ("cuda", "cpu"))
    return Resources(share, host_memory() // neighbours, gpu_memory())


def count_workers(sim: HostedConfig, runtime: RayRuntime, cores: int) -> int:
    """By default one for each of the player's `cores`."""
    if sim.workers is not None:
        return sim.count_workers()
    if not sim.default_workers():  # all slots step together
        return 1 if runtime.placement == "separate" else sim.count_workers()
    return min(cores, sim.count_slots())


class Relay:
    def __init__(self, surroundings: actors.Surroundings, has_gpu: bool) -> None:
        surroundings.adopt()
        if not has_gpu:  # Ray would show it all of them, the learners' too
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._worker: Worker | None = None

    def ask(self, number: int, method: str, arguments: tuple[Any, ...]) -> tuple[Exception | None, Any, int]:
        """The first request is to `start`, with the simulator's settings."""
        try:
            if self._worker is None:
                config = arguments[0]
                self._worker = Worker(number, config, config.find_interpreter(), config.ask_simulator("prepare"))
            self._worker.send(method, *arguments)
            return None, self._worker.receive(), self._worker.resident
        except (InputError, RunError) as error:
            return error, None, 0

    def close(self) -> None:
        if self._worker is not None:
            self._worker.hang_up()
            self._worker.join()
            self._worker = None  # now, since a finaliser that Ray's signal interrupts prints a traceback


class _Remote(WorkerLink):
    def __init__(self, number: int, sim: HostedConfig, options: dict[str, Any], start_s: float) -> None:
        self._number, self._answer_s = number, sim.timeout_s + _MARGIN_S
        relays: Any = ray.remote(Relay)
        self._actor = relays.options(**options, **_RELAYING).remote(actors.Surroundings.here(), "num_gpus" in options)
        self._asked: deque[tuple[ray.ObjectRef[Any], float]] = deque()
        self._start_s, self._closed = start_s, None

    def send(self, method: str, *arguments: object) -> None:
        deadline = max(self._start_s, self._answer_s) if method == "start" else self._answer_s
        self._asked.append((self._actor.ask.remote(self._number, method, arguments), deadline))

    def receive(self) -> Any:
        asked, deadline = self._asked.popleft()
        try:
            error, result, self.resident = ray.get(asked, timeout=deadline)
        except RayError as cause:
            ray.kill(self._actor)
            how = f"was silent for {deadline:g} s" if isinstance(cause, GetTimeoutError) else "or its node was lost"
            raise WorkerLost(
                f"The actor of simulator worker {self._number} {how}.", actors.in_rays_words(cause)
            ) from cause
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        self._closed = self._actor.close.remote()

    def join(self) -> None:
        with suppress(RayError):
            ray.get(self._closed, timeout=_CLOSING_S)  # type: ignore[call-overload]
        ray.kill(self._actor)
