"""`runtime=ray`: the learner actors, and the command's own process, which starts, prints for and replaces them."""

import os
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import ray
import torch
from torch.distributed import TCPStore

from vla_rl.contracts import InputError, RunError, require
from vla_rl.distributed.config import RayRuntime
from vla_rl.distributed.device import set_up
from vla_rl.distributed.group import LearnerGroup, RankLost, host_store, join_group
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.runs.checkpoints import saved_numbers
from vla_rl.runs.folder import RunFolder, Summary, nearest_existing
from vla_rl.runs.progress import Display
from vla_rl.stop import TERMINATING, WAITING, Stop, handle_signals
from vla_rl.training.backend import LocalBackend, RolloutBackend
from vla_rl.training.cluster import actors
from vla_rl.training.cluster.actors import ActorHandle, ActorLost, Pulse, Role
from vla_rl.training.cluster.connection import connected
from vla_rl.training.cluster.inference import RemoteBackend
from vla_rl.training.cluster.simulators import describe_apart, open_simulators
from vla_rl.training.loop import require_seen
from vla_rl.training.online import run_rank
from vla_rl.training.settings import RLSettings

Line = tuple[str, str | None]
Address = tuple[str, int]


_ASKING_S = 5.0
_REPORTING_S = 60.0  # for the first learner to end, once another has failed


class _Relayed(Display):
    def __init__(self) -> None:
        super().__init__(bars=False)
        self.lines: deque[Line] = deque()

    def say(self, text: str, style: str | None = None) -> None:
        self.lines.append((text, style))

    @contextmanager
    def episodes(self, title: str, total: int, earlier: Sequence[Outcome] = ()) -> Iterator[OnFinish]:
        yield Pulse.beat


class LearnerActor(Role):
    def __init__(self, settings: RLSettings, runtime: RayRuntime, device: torch.device, rank: int) -> None:
        self._settings, self._runtime, self._device, self._rank = settings, runtime, device, rank
        self._display, self._stop = _Relayed(), Stop()
        self._timeout = timedelta(seconds=runtime.timeout_s)
        self._store: TCPStore | None = None

    def news(self) -> tuple[list[Line], bool]:
        """What it has said, and whether it is writing a checkpoint."""
        return [self._display.lines.popleft() for _ in range(len(self._display.lines))], self._stop.saving

    def interrupt(self) -> bool:
        return self._stop.ask()

    def listen(self) -> Address:
        """Where the learners meet. It is on this node's address alone, so a local cluster stays on loopback."""
        host = ray.util.get_node_ip_address()
        self._store = host_store(host, 0, self._timeout)
        return host, self._store.port

    def see(self, file: Path) -> None:
        require_seen(file)

    def run(self, folder: RunFolder, meeting: Address | None, elapsed_s: float) -> Summary:
        started, runtime = time.monotonic() - elapsed_s, self._runtime
        set_up(self._device, actors.policies_here(self._device.type, runtime.count_actors()))
        describe_apart(self._settings.place)  # the command's node may have other GPUs, or none
        if meeting is not None and meeting[0] == "127.0.0.1":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        store = self._store if meeting is None or not self._rank else TCPStore(*meeting, timeout=self._timeout)
        with join_group(runtime, self._device, self._rank, runtime.learners, store) as ranks:
            backend = partial(self._open_backend, ranks)
            return run_rank(self._settings, folder, ranks, self._device, backend, self._display, self._stop, started)

    def _open_backend(self, ranks: LearnerGroup) -> RolloutBackend:
        settings, runtime = self._settings, self._runtime
        if runtime.acts_remotely:
            return RemoteBackend(settings, runtime, ranks, self._device)
        return LocalBackend(settings, open_simulators(settings.place, runtime, ranks.rank, ranks.size), self._device)


def drive(settings: RLSettings, runtime: RayRuntime, folder: RunFolder, display: Display, started: float) -> Summary:
    # Ray takes SIGTERM for itself as it connects, and does not give it back.
    with handle_signals(signal.default_int_handler, *TERMINATING), connected(runtime.address):
        device, losses, hours = _choose_device(settings.device, runtime), 0, settings.run.max_hours
        began = started
        while True:
            saved = saved_numbers(folder.checkpoints)
            try:
                return _attempt(settings, runtime, device, folder, display, began)
            except (ActorLost, RankLost) as lost:
                losses = losses + 1 if saved_numbers(folder.checkpoints) == saved else 1
                if losses > runtime.restarts:
                    raise RunError(f"{lost} That is {losses} times with no checkpoint in between.") from lost
                display.note(f"{lost} The learners are restarted from the last checkpoint.")
            _await_lock(folder, runtime.timeout_s)
            left = None if hours is None else max(hours - (time.monotonic() - started) / 3600, 1e-9)
            run = replace(settings.run, dir=str(folder.path), resume=folder.config.exists(), max_hours=left)
            settings, began = replace(settings, run=run), time.monotonic()


def _await_lock(folder: RunFolder, timeout_s: float) -> None:
    """A file server keeps the lock of a lost node for a minute or two."""
    deadline = time.monotonic() + timeout_s
    while folder.path.is_dir() and time.monotonic() < deadline:
        with suppress(InputError), folder.locked():
            return
        time.sleep(1)


def _choose_device(name: str, runtime: RayRuntime) -> torch.device:
    """By the cluster's GPUs, since the command may run on a node that has none."""
    require(name in ("auto", "cuda", "cpu"), "device", name, "auto, cuda or cpu with runtime=ray, which deals out GPUs")
    present = sum(actors.resources("GPU").values())
    on_gpu = name == "cuda" or (name == "auto" and present > 0)
    if (needed := (runtime.count_actors() if on_gpu else 0) + runtime.simulator_gpus) > present:
        raise InputError(
            f"The learners, inference actors and simulators need {needed} GPUs, and the cluster has {present}. "
            "Lower runtime.learners, runtime.inference or runtime.simulator_gpus, or set runtime.placement=shared."
        )
    return torch.device("cuda" if on_gpu else "cpu")


def _attempt(
    settings: RLSettings, runtime: RayRuntime, device: torch.device, folder: RunFolder, display: Display, started: float
) -> Summary:
    """With one set of learners. If any is lost, all are replaced."""
    existing = nearest_existing(folder.path.absolute())
    with ExitStack() as stack:
        learners = []
        for rank in range(runtime.learners):
            options = actors.for_policy(device.type, rank, runtime.count_actors())
            role = LearnerActor, settings, runtime, device, rank
            learners.append(ActorHandle(f"Learner {rank}", options, runtime.timeout_s, *role))
            stack.callback(learners[-1].kill)
        with tempfile.NamedTemporaryFile(prefix=".vla-rl-", suffix=".partial", dir=existing) as token:
            for learner in learners:
                learner.call("see", Path(token.name))
        meeting = learners[0].call("listen") if len(learners) > 1 else None
        jobs = [learner.submit("run", folder, meeting, time.monotonic() - started) for learner in learners]
        stop = Stop(waits=True)  # until the first learner has said otherwise
        try:
            with stop.on_signals(runtime.grace_s):
                return _watch(learners, jobs, stop, display)
        except (ActorLost, RankLost):
            if stop.asked:  # pre-emption takes the nodes too
                raise KeyboardInterrupt from None
            raise


def _watch(learners: list[ActorHandle], jobs: list[int], stop: Stop, display: Display) -> Summary:
    """The first learner speaks for all. The others are looked at in turn, to name one that is lost or has failed."""
    first, others, passed_on = learners[0], list(zip(learners, jobs, strict=True))[1:], False
    failures: list[tuple[float, BaseException]] = []  # of the others, and when they were seen

    def cause(otherwise: BaseException) -> BaseException:
        return next((error for _, error in failures if not isinstance(error, RankLost)), otherwise)

    def look_at_next() -> None:
        learner, job = others.pop(0)
        if not (theirs := learner.poll(job, patient=True)).done:
            others.append((learner, job))
        elif theirs.error is not None:
            failures.append((time.monotonic(), theirs.error))

    while True:
        if stop.asked and not passed_on:
            if not (passed_on := _will_checkpoint(first)):
                raise KeyboardInterrupt
            display.say(WAITING)
        status = first.poll(jobs[0])
        lines, stop.saving = status.news
        for text, style in lines:
            display.say(text, style)
        if isinstance(status.error, RankLost):
            for _ in range(len(others)):
                look_at_next()
            raise cause(status.error)
        if status.error is not None:
            raise status.error
        if status.done:
            return status.result
        if failures and time.monotonic() - failures[0][0] > _REPORTING_S:
            raise cause(failures[0][1])
        if others:
            look_at_next()


def _will_checkpoint(learner: ActorHandle) -> bool:
    with suppress(ActorLost):
        return learner.call("interrupt", timeout_s=_ASKING_S)
    return False
