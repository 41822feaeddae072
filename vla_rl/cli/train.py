"""`vla-rl train`."""

import os
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch

from vla_rl.config.settings import load_settings, named_groups, split_arguments, to_values
from vla_rl.config.values import convert
from vla_rl.contracts import InputError, WorldBatchConfig
from vla_rl.contracts.errors import require, require_extra
from vla_rl.distributed.config import RayRuntime, launched
from vla_rl.distributed.group import joined, take_own_gpu
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.runs.device import choose_device
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.job import work
from vla_rl.runs.plan import announce
from vla_rl.runs.players import LocalPlayers, Players
from vla_rl.runs.progress import Display
from vla_rl.runs.resuming import require_same_run
from vla_rl.runs.settings import Learning, RobotTrainSettings, TrainSettings
from vla_rl.runs.summary import Summary
from vla_rl.stop import Stop
from vla_rl.storage import user_path

DIAGNOSIS = "doctor"
"""The folder that `doctor` makes in `run.dir`."""

# A resumed run may change how long it goes and where it runs, but not the algorithm. Demonstrations are read once.
_MAY_CHANGE = (
    *("logger", "runtime", "data.path", "algo.iterations", "algo.patience", "algo.max_likelihood_gap"),
    *("algo.micro_batch", "algo.device_cache_gib", "algo.host_cache_gib", "algo.max_actions", "algo.replay_on_disk"),
    "algo.learner_timeout_s",
    "robot",  # its recording refuses other tasks, cameras or actions
)


def train(*arguments: str) -> Summary:
    """Improve a policy by online RL. Takes the command line's `key=value` arguments."""
    started = time.monotonic()
    settings, folder = settings_and_folder(arguments, "train")
    if settings.data.path is not None and "path" in typed_keys(arguments, "data"):  # a recipe's may be meant for `sft`
        expected = "null, since only algo=residual and algo=rlpd learn from demonstrations. Run `sft` on them first"
        require(settings.algo.takes_demonstrations, "data.path", settings.data.path, expected)
    settings.check_runtime()
    rank = int(os.environ["RANK"]) if launched() > 1 else 0
    if launched() > 1:
        take_own_gpu(settings.device)
    device = None if isinstance(settings.runtime, RayRuntime) else choose_device(settings.device)  # Ray deals them out
    if device is None and isinstance(settings.place, WorldBatchConfig):
        settings.place._describe_apart()  # this process must hold no memory on a learner's GPU
    spec = settings.place.spec()
    settings.logger.check()
    settings.reward.check(spec)
    evaluation_plan(spec, "test", settings.eval.episodes)
    settings.policy = settings.policy.pinned(spec)  # every process then loads the same commit
    display = Display(bars=spec.group != "robot")  # they would hide the operator's prompts
    if not rank:
        announce(settings, spec, folder, display)
    try:
        if device is not None:
            return _train_here(settings, folder, rank, device, display, started)
        assert isinstance(settings.runtime, RayRuntime)
        require_extra("ray", "runtime=ray", "ray")
        from vla_rl.distributed.cluster.driver import drive

        return drive(settings, settings.runtime, folder, display, started)
    except KeyboardInterrupt:
        if not rank and folder.config.exists():
            display.say(f"To continue: vla-rl train run.resume=true run.dir={shlex.quote(str(folder.path))}")
        raise


def _train_here(
    settings: Learning, folder: RunFolder, rank: int, device: torch.device, display: Display, started: float
) -> Summary:
    stop = Stop()

    def open_players() -> Players:
        return LocalPlayers(settings, settings.place.open(), device)

    say, runtime = None if rank else display.say, settings.runtime
    with joined(runtime, device, rank, launched()) as team, stop.on_signals(runtime.grace_s, say):
        return work(settings, folder, team, device, open_players, display, stop, started)


def settings_and_folder(arguments: Sequence[str], command: str) -> tuple[TrainSettings | RobotTrainSettings, RunFolder]:
    """Of a new run or a resumed one. `doctor` takes the same."""
    run = typed_keys(arguments, "run")
    wanted = convert(run.get("dir"), str | None, "run.dir")
    if wanted is None or not convert(run.get("resume", False), bool, "run.resume"):
        settings: TrainSettings | RobotTrainSettings
        if "robot" in (named := named_groups(arguments)):
            settings = load_settings(RobotTrainSettings, [*["algo=residual"] * ("algo" not in named), *arguments])
        else:
            settings = load_settings(TrainSettings, arguments)
        if not settings.run.resume:
            return settings, _new_folder(settings.run.dir, command)
        wanted = str(settings.run.dir)

    folder = RunFolder(user_path(wanted))
    stored = folder.read_config() if folder.config.is_file() else {}
    if "algo" not in stored:
        raise InputError(f"run.dir={wanted} holds no training run to resume. Leave out run.resume to start one.")
    kind: Any = RobotTrainSettings if "robot" in stored else TrainSettings
    settings = load_settings(kind, [*arguments, "run.resume=true", f"run.dir={wanted}"], stored)
    require_same_run(wanted, to_values(load_settings(kind, [], stored)), to_values(settings), _MAY_CHANGE)
    return settings, folder


def _new_folder(wanted: str | None, command: str) -> RunFolder:
    """One that holds only what `doctor` wrote is free."""
    if wanted is None:
        return RunFolder.new(None, command)
    path = user_path(wanted)
    held = list(path.iterdir()) if path.is_dir() and os.access(path, os.R_OK | os.W_OK) else []
    if held and all(re.fullmatch(rf"{DIAGNOSIS}(-\d+)?", each.name) and each.is_dir() for each in held):
        return RunFolder(path)
    return RunFolder.new(wanted, "train")


def typed_keys(arguments: Sequence[str], section: str) -> dict[str, Any]:
    typed = split_arguments(arguments, [*(each.name for each in fields(TrainSettings)), "robot"])[1].get(section)
    return typed if isinstance(typed, dict) else {}
