"""`vla-rl collect`."""

from dataclasses import dataclass
from pathlib import Path

from vla_rl.config.sections import DataConfig, ExpertConfig
from vla_rl.config.settings import load_settings
from vla_rl.contracts import SimConfig
from vla_rl.contracts.errors import require
from vla_rl.data.demonstrations import write_demonstrations
from vla_rl.data.recording import record_expert
from vla_rl.runs.folder import require_free
from vla_rl.runs.progress import Display
from vla_rl.storage import user_path

_EPISODES_PER_TASK = 10


@dataclass
class CollectSettings:
    sim: SimConfig
    data: DataConfig
    expert: ExpertConfig
    seed: int = 0


def collect(*arguments: str) -> Path:
    """Record the scripted expert's successes into `data.path`, and return that folder."""
    settings = load_settings(CollectSettings, arguments)
    require(not isinstance(settings.data.path, list), "data.path", settings.data.path, "one folder")
    folder, per_task = (
        user_path(settings.data.path),
        settings.data.episodes_per_task or _EPISODES_PER_TASK,
    )
    require_free(folder, "data.path")
    display = Display()
    with settings.sim.open() as env, display.episodes("Recording", per_task * len(env.spec.tasks)) as count:
        demonstrations = record_expert(env, per_task, settings.expert.imperfection, settings.seed, count)
    require_free(folder, "data.path")
    write_demonstrations(folder, env.spec, demonstrations)
    actions = sum(len(each.actions) for each in demonstrations)
    display.say(f"Wrote {len(demonstrations)} demonstrations ({actions} actions) to {folder}")
    return folder
