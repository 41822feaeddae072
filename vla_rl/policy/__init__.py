"""What a policy offers the trainer, and what helps to load one: folders, conventions and memory."""

from vla_rl.policy.base import (
    Agent,
    DiffusionPolicy,
    FlowPolicy,
    Memory,
    Model,
    NoiseSchedule,
    Overlap,
    Overlaps,
    Policy,
    RegressionPolicy,
    TokenPolicy,
    require_open,
)
from vla_rl.policy.batch import Batch, concatenate, frames_on, upload
from vla_rl.policy.checks import probe_observation, state_caveats
from vla_rl.policy.config import MissingConventions, Motion, PolicyConfig, Unstated
from vla_rl.policy.conventions import KNOWN, LIBERO, PRESETS, load_conventions
from vla_rl.policy.folder import (
    MANIFEST,
    Source,
    find_folder,
    find_repository,
    list_files,
    policy_kind,
    require_kind,
    require_weights,
    tensor_types,
    whole_checkpoint,
)
from vla_rl.policy.memory import require_room
from vla_rl.policy.start_states import UNKNOWN, SeenStartStates
from vla_rl.policy.trained_in import TRAINED_IN, as_trained

__all__ = [
    "KNOWN",
    "LIBERO",
    "MANIFEST",
    "PRESETS",
    "TRAINED_IN",
    "UNKNOWN",
    "Agent",
    "Batch",
    "DiffusionPolicy",
    "FlowPolicy",
    "Memory",
    "MissingConventions",
    "Model",
    "Motion",
    "NoiseSchedule",
    "Overlap",
    "Overlaps",
    "Policy",
    "PolicyConfig",
    "RegressionPolicy",
    "SeenStartStates",
    "Source",
    "TokenPolicy",
    "Unstated",
    "as_trained",
    "concatenate",
    "find_folder",
    "find_repository",
    "frames_on",
    "list_files",
    "load_conventions",
    "policy_kind",
    "probe_observation",
    "require_kind",
    "require_open",
    "require_room",
    "require_weights",
    "state_caveats",
    "tensor_types",
    "upload",
    "whole_checkpoint",
]
