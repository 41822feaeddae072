"""`vla-rl train`."""

import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.arguments import split_arguments
from vla_rl.config.settings import load_settings, named_groups, to_values
from vla_rl.contracts import InputError, require, require_extra
from vla_rl.distributed.config import RayRuntime
from vla_rl.envs.config import WorldBatchConfig
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.runs.folder import RunFolder, Summary
from vla_rl.runs.job import Values, how_to_continue, open_run
from vla_rl.runs.progress import Display
from vla_rl.stop import Stop
from vla_rl.training.backend import LocalBackend
from vla_rl.training.checkpoints import require_checkpoint
from vla_rl.training.online import run_rank
from vla_rl.training.plan import announce
from vla_rl.training.ranks import local_ranks, own_device, own_rank
from vla_rl.training.settings import RLSettings, RobotTrainSettings, TrainSettings

# A resumed run may change how long it goes and where it runs, but not the algorithm. Demonstrations are read once.
_MAY_CHANGE = (
    *("logger", "runtime", "data.path", "algo.iterations", "algo.patience", "algo.max_likelihood_gap"),
    *("algo.micro_batch", "algo.device_cache_gib", "algo.host_cache_gib", "algo.max_actions", "algo.replay_on_disk"),
    *("algo.learner_timeout_s", "algo.window_gib"),
    "robot",  # its recording refuses other tasks, cameras or actions
)


@takes_keywords
def train(*arguments: str) -> Summary:
    """Improve a policy by online RL. Takes the command line's `key=value` arguments."""
    started = time.monotonic()
    settings, folder = settings_and_folder(arguments, "train")
    if settings.data.path is not None and "path" in typed_keys(arguments, "data"):  # a recipe's may be meant for `sft`
        expected = (
            "null, since this algorithm takes no demonstrations, as residual, ogpo and rlpd do. Run `sft` on them first"
        )
        require(settings.algo.takes_demonstrations, "data.path", settings.data.path, expected)
    if (keys := [key for key in typed_keys(arguments, "data") if key != "path"]) and not settings.demonstrations:
        raise InputError(f"data.{keys[0]} would have no effect, since this run has no demonstrations. Leave it out.")
    settings.check_runtime()
    require_checkpoint(folder)
    device = None if settings.runtime.uses_ray else own_device(settings.device)  # Ray deals them out
    if device is None and isinstance(settings.place, WorldBatchConfig):
        settings.place.describe_in_subprocess()  # this process must hold no memory on a learner's GPU
    spec = settings.place.spec()
    settings.check_budget(spec)
    settings.logger.check()
    settings.reward.check(spec)
    evaluation_plan(spec, "test", settings.eval.episodes)
    evaluation_plan(spec, "val", settings.val.episodes)
    settings.policy = settings.policy.pinned(spec)  # every process then loads the same commit
    display = Display(bars=spec.group != "robot")  # they would hide the operator's prompts
    if own_rank() == 0:
        announce(settings, spec, folder, display)
    try:
        if device is not None:
            return _train_here(settings, folder, device, display, started)
        assert isinstance(settings.runtime, RayRuntime)
        require_extra("ray", "runtime=ray", "ray")
        from vla_rl.training.cluster.driver import drive

        return drive(settings, settings.runtime, folder, display, started)
    except KeyboardInterrupt:
        if own_rank() == 0 and folder.config.exists():
            display.say(how_to_continue("train", folder))
        raise


def _train_here(
    settings: RLSettings, folder: RunFolder, device: torch.device, display: Display, started: float
) -> Summary:
    def open_backend() -> LocalBackend:
        return LocalBackend(settings, settings.place.open(), device)

    stop, say = Stop(), display.say if own_rank() == 0 else None
    with local_ranks(settings.runtime, device) as ranks, stop.on_signals(settings.runtime.grace_s, say):
        return run_rank(settings, folder, ranks, device, open_backend, display, stop, started)


def settings_and_folder(arguments: Sequence[str], command: str) -> tuple[TrainSettings | RobotTrainSettings, RunFolder]:
    """Return those of a new run or a resumed one. `doctor` takes the same."""
    settings, job = open_run("train", arguments, load, _MAY_CHANGE, command)
    return settings, job.folder


def load(arguments: Sequence[str], stored: Values | None = None) -> tuple[TrainSettings | RobotTrainSettings, Values]:
    kind: Any = TrainSettings
    if stored is not None:
        kind = RobotTrainSettings if "robot" in stored else TrainSettings
    elif "robot" in (named := named_groups(arguments)):
        kind = RobotTrainSettings
        if "algo" not in named:
            arguments = ["algo=residual", *arguments]
    settings = load_settings(kind, arguments, stored)
    return settings, to_values(settings)


def typed_keys(arguments: Sequence[str], section: str) -> dict[str, Any]:
    typed = split_arguments(arguments, [*(each.name for each in fields(TrainSettings)), "robot"])[1].get(section)
    return typed if isinstance(typed, dict) else {}
