"""The command's own process under `runtime=ray`: it starts the learners, prints for them, and replaces them."""

import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

from vla_rl.contracts import InputError, RunError
from vla_rl.contracts.errors import require
from vla_rl.distributed.cluster import nodes
from vla_rl.distributed.cluster.actors import Actor, ActorLost
from vla_rl.distributed.cluster.connection import connected
from vla_rl.distributed.cluster.learner import Learner
from vla_rl.distributed.config import RayRuntime
from vla_rl.distributed.team import TeamLost
from vla_rl.runs.checkpoint_folder import saved_numbers
from vla_rl.runs.folder import RunFolder, nearest_existing
from vla_rl.runs.progress import Display
from vla_rl.runs.settings import Learning
from vla_rl.runs.summary import Summary
from vla_rl.stop import TERMINATING, WAITING, Stop, handling

_ASKING_S = 5.0
_REPORTING_S = 60.0  # for the first learner to end, once another has failed


def drive(settings: Learning, runtime: RayRuntime, folder: RunFolder, display: Display, started: float) -> Summary:
    # Ray takes SIGTERM for itself as it connects, and does not give it back.
    with handling(signal.default_int_handler, *TERMINATING), connected(runtime.address):
        device, losses, hours = _choose_device(settings.device, runtime), 0, settings.run.max_hours
        began = started
        while True:
            saved = saved_numbers(folder.checkpoints)
            try:
                return _attempt(settings, runtime, device, folder, display, began)
            except (ActorLost, TeamLost) as lost:
                losses = 1 + losses * (saved_numbers(folder.checkpoints) == saved)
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
    present = sum(nodes.resources("GPU").values())
    on_gpu = name == "cuda" or (name == "auto" and present > 0)
    if (needed := runtime.count_actors() * on_gpu + runtime.simulator_gpus) > present:
        raise InputError(
            f"The learners, inference actors and simulators need {needed} GPUs, and the cluster has {present}. "
            "Lower runtime.learners, runtime.inference or runtime.simulator_gpus, or set runtime.placement=shared."
        )
    return torch.device("cuda" if on_gpu else "cpu")


def _attempt(
    settings: Learning, runtime: RayRuntime, device: torch.device, folder: RunFolder, display: Display, started: float
) -> Summary:
    """With one set of learners. If any is lost, all are replaced."""
    existing = nearest_existing(folder.path.absolute())
    with ExitStack() as stack:
        learners = []
        for rank in range(runtime.learners):
            options = nodes.for_policy(device.type, rank, runtime.count_actors())
            role = Learner, settings, runtime, device, rank
            learners.append(Actor(f"Learner {rank}", options, runtime.timeout_s, *role))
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
        except (ActorLost, TeamLost):
            if stop.asked:  # pre-emption takes the nodes too
                raise KeyboardInterrupt from None
            raise


def _watch(learners: list[Actor], jobs: list[int], stop: Stop, display: Display) -> Summary:
    """The first learner speaks for all. The others are looked at in turn, to name one that is lost or has failed."""
    first, others, passed_on = learners[0], list(zip(learners, jobs, strict=True))[1:], False
    failures: list[tuple[float, BaseException]] = []  # of the others, and when they were seen

    def cause(otherwise: BaseException) -> BaseException:
        return next((error for _, error in failures if not isinstance(error, TeamLost)), otherwise)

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
        if isinstance(status.error, TeamLost):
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


def _will_checkpoint(learner: Actor) -> bool:
    with suppress(ActorLost):
        return learner.call("interrupt", timeout_s=_ASKING_S)
    return False
