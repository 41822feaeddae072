"""What simulators, robots and policies agree on. Needs only NumPy, and runs on Python 3.8 and newer."""

from vla_rl.contracts.action import ActionPart, ActionSpec, Conversion
from vla_rl.contracts.conventions import Camera, Conventions
from vla_rl.contracts.env import Env, SimConfig, Step, Video
from vla_rl.contracts.episode import Episode
from vla_rl.contracts.errors import InputError, RunError
from vla_rl.contracts.observation import Observation
from vla_rl.contracts.specs import EnvSpec, Task
from vla_rl.contracts.world import Verdict, World, WorldConfig
from vla_rl.contracts.world_batch import WorldBatch, WorldBatchConfig

__all__ = [
    "ActionPart",
    "ActionSpec",
    "Camera",
    "Conventions",
    "Conversion",
    "Env",
    "EnvSpec",
    "Episode",
    "InputError",
    "Observation",
    "RunError",
    "SimConfig",
    "Step",
    "Task",
    "Verdict",
    "Video",
    "World",
    "WorldBatch",
    "WorldBatchConfig",
    "WorldConfig",
]
