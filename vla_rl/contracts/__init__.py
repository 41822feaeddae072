"""What simulators, robots and policies agree on. Needs only NumPy, and runs on Python 3.8 and newer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vla_rl.contracts.action import ActionPart, ActionSpec, Conversion
from vla_rl.contracts.conventions import AXIS_ANGLE, OF_TRAINING, Camera, Conventions, action_for
from vla_rl.contracts.env import Download, Env, SimConfig, Step, Video
from vla_rl.contracts.errors import (
    MAX_PIXELS,
    MAX_WIDTH,
    EpisodeLost,
    InputError,
    RunError,
    bounded,
    require,
    require_extra,
    unknown,
)
from vla_rl.contracts.machine import Footprint, Resources, policy_gpu, usable_cores
from vla_rl.contracts.observation import Array, Observation, flipped, to_numpy
from vla_rl.contracts.robot import Calibration, Robot, RobotConfig
from vla_rl.contracts.specs import SPLITS, EnvSpec, Episode, Task, derive_seed
from vla_rl.contracts.world import Verdict, World, WorldBatch, side_by_side

if TYPE_CHECKING:
    from vla_rl.envs import WorldBatchConfig, WorldConfig

__all__ = [
    "AXIS_ANGLE",
    "MAX_PIXELS",
    "MAX_WIDTH",
    "OF_TRAINING",
    "SPLITS",
    "ActionPart",
    "ActionSpec",
    "Array",
    "Calibration",
    "Camera",
    "Conventions",
    "Conversion",
    "Download",
    "Env",
    "EnvSpec",
    "Episode",
    "EpisodeLost",
    "Footprint",
    "InputError",
    "Observation",
    "Resources",
    "Robot",
    "RobotConfig",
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
    "action_for",
    "bounded",
    "derive_seed",
    "flipped",
    "policy_gpu",
    "require",
    "require_extra",
    "side_by_side",
    "to_numpy",
    "unknown",
    "usable_cores",
]


def __getattr__(name: str) -> Any:
    """Forward the two classes that live in `envs`, so that a simulator's author needs only this package."""
    if name not in ("WorldConfig", "WorldBatchConfig"):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module("vla_rl.envs"), name)
