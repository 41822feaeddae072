"""`vla-rl train`."""

import os
import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch

from vla_rl.config.arguments import split_arguments
from vla_rl.config.settings import load_settings, named_groups, to_values
from vla_rl.contracts import InputError, require, require_extra
from vla_rl.distributed.config import RayRuntime, launched
from vla_rl.distributed.device import choose_device
from vla_rl.distributed.group import join_group, take_own_gpu
from vla_rl.envs.config import WorldBatchConfig
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.runs.folder import RunFolder, Summary
from vla_rl.runs.job import Values, how_to_continue, open_run
from vla_rl.runs.progress import Display
from vla_rl.stop import Stop
from vla_rl.training.backend import LocalBackend, RolloutBackend
from vla_rl.training.checkpoints import require_checkpoint
from vla_rl.training.job import work
from vla_rl.training.plan import announce
from vla_rl.training.settings import RLSettings, RobotTrainSettings, TrainSettings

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
    if (keys := [key for key in typed_keys(arguments, "data") if key != "path"]) and not settings.demonstrations:
        raise InputError(f"data.{keys[0]} would have no effect, since this run has no demonstrations. Leave it out.")
    settings.check_runtime()
    require_checkpoint(folder)
    rank = int(os.environ["RANK"]) if launched() > 1 else 0
    if launched() > 1:
        take_own_gpu(settings.device)
    device = None if isinstance(settings.runtime, RayRuntime) else choose_device(settings.device)  # Ray deals them out
    if device is None and isinstance(settings.place, WorldBatchConfig):
        settings.place.describe_in_subprocess()  # this process must hold no memory on a learner's GPU
    spec = settings.place.spec()
    settings.logger.check()
    settings.reward.check(spec)
    evaluation_plan(spec, "test", settings.eval.episodes)
    evaluation_plan(spec, "val", settings.val.episodes)
    settings.policy = settings.policy.pinned(spec)  # every process then loads the same commit
    display = Display(bars=spec.group != "robot")  # they would hide the operator's prompts
    if not rank:
        announce(settings, spec, folder, display)
    try:
        if device is not None:
            return _train_here(settings, folder, rank, device, display, started)
        assert isinstance(settings.runtime, RayRuntime)
        require_extra("ray", "runtime=ray", "ray")
        from vla_rl.training.cluster.driver import drive

        return drive(settings, settings.runtime, folder, display, started)
    except KeyboardInterrupt:
        if not rank and folder.config.exists():
            display.say(how_to_continue("train", folder))
        raise


def _train_here(
    settings: RLSettings, folder: RunFolder, rank: int, device: torch.device, display: Display, started: float
) -> Summary:
    stop = Stop()

    def open_players() -> RolloutBackend:
        return LocalBackend(settings, settings.place.open(), device)

    say, runtime = None if rank else display.say, settings.runtime
    with join_group(runtime, device, rank, launched()) as ranks, stop.on_signals(runtime.grace_s, say):
        return work(settings, folder, ranks, device, open_players, display, stop, started)


def settings_and_folder(arguments: Sequence[str], command: str) -> tuple[TrainSettings | RobotTrainSettings, RunFolder]:
    """Of a new run or a resumed one. `doctor` takes the same."""
    settings, job = open_run("train", arguments, load, _MAY_CHANGE, command)
    return settings, job.folder


def load(arguments: Sequence[str], stored: Values | None = None) -> tuple[TrainSettings | RobotTrainSettings, Values]:
    kind: Any = TrainSettings
    if stored is not None:
        kind = RobotTrainSettings if "robot" in stored else TrainSettings
    elif "robot" in (named := named_groups(arguments)):
        kind, arguments = RobotTrainSettings, [*["algo=residual"] * ("algo" not in named), *arguments]
    settings = load_settings(kind, arguments, stored)
    return settings, to_values(settings)


def typed_keys(arguments: Sequence[str], section: str) -> dict[str, Any]:
    typed = split_arguments(arguments, [*(each.name for each in fields(TrainSettings)), "robot"])[1].get(section)
    return typed if isinstance(typed, dict) else {}
