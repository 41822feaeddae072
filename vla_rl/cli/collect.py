"""`vla-rl collect`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from vla_rl.cli.teleoperate import TeleoperationSettings, teleoperate
from vla_rl.config.settings import load_settings, named_groups
from vla_rl.contracts import Conventions, Env, EnvSpec, InputError, RunError, SimConfig
from vla_rl.contracts.errors import require
from vla_rl.data.config import DataConfig, ExpertConfig
from vla_rl.data.lerobot.writer import Writer, plain_conventions
from vla_rl.data.recording import ATTEMPTS_PER_SUCCESS, Expert, record
from vla_rl.evaluation.evaluate import Deployed
from vla_rl.policy import PolicyConfig
from vla_rl.rollout.play import Actor
from vla_rl.runs.device import choose_device
from vla_rl.runs.folder import require_free
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.storage import replacing, user_path

_EPISODES_PER_TASK = 10


@dataclass
class CollectSettings:
    sim: SimConfig
    data: DataConfig
    expert: ExpertConfig
    seed: int = 0


@dataclass
class CollectPolicySettings:
    sim: SimConfig
    data: DataConfig
    policy: PolicyConfig
    sampler: SamplerConfig
    seed: int = 0
    device: str = "auto"


def collect(*arguments: str) -> Path:
    """Record successes into `data.path` as a LeRobot dataset, and return that folder.

    They are the scripted expert's, unless an argument names a policy. A recipe's policy does not count. On a robot
    they are a person's, and failures are kept too.
    """
    by_policy = any(argument.lstrip("+").startswith(("policy=", "policy.")) for argument in arguments)
    if "robot" in named_groups(arguments):
        if by_policy:
            raise InputError("On a robot, `collect` records a person. `vla-rl deploy` records a policy's episodes.")
        steered = load_settings(TeleoperationSettings, arguments)
        folder, per_task = _wanted(steered.data)
        return teleoperate(steered, folder, _conventions(steered.data, steered.robot.spec()), per_task)

    settings = (
        load_settings(CollectPolicySettings, arguments) if by_policy else load_settings(CollectSettings, arguments)
    )
    data, (folder, per_task) = settings.data, _wanted(settings.data)
    require_free(folder, "data.path")
    if isinstance(settings, CollectPolicySettings):
        choose_device(settings.device)  # first, so that the simulator takes the same GPU
    conventions, display = _conventions(data, settings.sim.spec()), Display()

    with _published(folder) as root, settings.sim.open() as env:
        spec, (actor, chunk, who) = env.spec, _actor(settings, env, display)
        writer = Writer(root, spec, conventions, data.video)
        with closing(writer), display.episodes("Recording", per_task * len(spec.tasks)) as count:
            kept = record(env, actor, chunk, per_task, settings.seed, writer.add, count)
        short = [f"'{spec.task(task).name}' {solved} times" for task, solved in kept.items() if solved < per_task]
        shortfall = (
            f"{who} solved {' and '.join(short)} in {ATTEMPTS_PER_SUCCESS * per_task} attempts, not {per_task}. "
            f"{'Choose other sim.tasks' if by_policy else 'Lower expert.imperfection'}, or raise sim.max_steps."
        )
        if not writer.episodes:
            raise RunError(shortfall)
        writer.finish()
    wrote = f"Wrote {len(writer.episodes)} demonstrations ({writer.frames} actions) to {folder}"
    if short:
        raise RunError(f"{shortfall} {wrote}")
    display.say(wrote)
    return folder


def _wanted(data: DataConfig) -> tuple[Path, int]:
    require(not isinstance(data.path, list), "data.path", data.path, "one folder")
    return user_path(data.path), data.episodes_per_task or _EPISODES_PER_TASK


def _actor(settings: CollectSettings | CollectPolicySettings, env: Env, display: Display) -> tuple[Actor, int, str]:
    """Who acts, how many actions at a time, and its name."""
    if isinstance(settings, CollectSettings):
        return Expert(env, settings.expert.imperfection), 1, "The expert"
    policy = settings.policy.load(env.spec, choose_device(settings.device))
    actor = Deployed(deploy(policy, settings.sampler))
    display.say(f"Recording the successes of {policy.label} on {env.spec.simulator}/{env.spec.suite}", "bold")
    display.note(*policy.caveats)
    return actor, policy.chunk, policy.label


def _conventions(data: DataConfig, spec: EnvSpec) -> Conventions:
    """How to store frames and the state vector. The actions are always the simulator's."""
    if (conventions := data.load_conventions()) is None:
        return plain_conventions(spec)
    if problems := conventions.misfits(spec, "data.conventions"):
        raise InputError(f"data.conventions={data.conventions} does not fit {spec.choice}: {'; '.join(problems)}.")
    return conventions


@contextmanager
def _published(folder: Path) -> Iterator[Path]:
    """Yield a place of this command's own, which becomes `folder` if all goes well and that is still free."""
    target = folder.resolve()
    nearest = next(parent for parent in (*target.parents, target) if parent.exists())
    if target == Path.cwd() or target.is_mount() or not os.access(nearest, os.W_OK):
        raise InputError(f"A rename cannot put the dataset at data.path={folder}. Name a new folder inside it.")
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=nearest) as scratch:
        yield Path(scratch, "dataset")
        require_free(folder, "data.path")
        with replacing(target) as aside:
            Path(scratch, "dataset").rename(aside)
