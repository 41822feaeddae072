"""For tests and benchmarks: π0 models of the real widths that need no download, and inputs for LeRobot's own code."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from vla_rl.contracts import Conventions, EnvSpec, Observation
from vla_rl.policy import LIBERO
from vla_rl_policies.config import TrainedPart
from vla_rl_policies.lerobot.checkpoint import ACTION, STATE, LeRobotCheckpoint
from vla_rl_policies.lerobot.statistics import centred
from vla_rl_policies.pi0.checkpoint import PiSizes
from vla_rl_policies.pi0.config import Pi0Config, Pi05Config
from vla_rl_policies.pi0.policy import PiPolicy, load_policy
from vla_rl_policies.pi0.random_checkpoint import write_random_weights, write_small_files

# Round figures of the right scale for a Panda over LIBERO's tables; no dataset was measured.
_STATISTICS = {
    STATE: centred([-0.05, 0.03, 0.8, 3.0, -0.2, -0.1, 0.03, -0.03], [0.1, 0.15, 0.4, 0.35, 0.9, 0.3, 0.015, 0.015]),
    ACTION: centred([0.05, 0.1, -0.1, 0.0, 0.0, 0.0, -0.05], [0.35, 0.4, 0.45, 0.04, 0.06, 0.08, 1.0]),
}
_VISION_DEPTH, _DEPTH = 27, 18
_VOCABULARY = 1536  # enough for the generated tokenizer; the embedding costs memory but no time


def write_cut_checkpoint(folder: Path, kind: str = "pi0", cut: int = 1, **settings: Any) -> None:
    """Random weights, with the depth of all three towers divided by `cut`. 3 and 9 divide them evenly.

    `settings` are those of LeRobot's config, such as `chunk_size`.
    """
    sizes = PiSizes(_VOCABULARY, max(1, round(_VISION_DEPTH / cut)), max(1, round(_DEPTH / cut)))
    write_random_weights(folder, _write_libero_files(folder, kind, settings), sizes if cut > 1 else None)


def meta_policy(kind: str, train: TrainedPart, spec: EnvSpec, **settings: Any) -> PiPolicy:
    """The full-size policy as CUDA would hold it, on the meta device. `encode` takes real observations.

    Its generated tokenizer needs more tokens than PaliGemma's; set `text_length` to study another length.
    """
    ours = {"pi0": Pi0Config, "pi05": Pi05Config}[kind](precision="bfloat16", train=train)
    with tempfile.TemporaryDirectory() as name:
        _write_libero_files(Path(name), kind, settings)
        plan = ours._plan(LeRobotCheckpoint.find(name, ours.family), LIBERO, spec, ())
        return load_policy(plan, None, Path(name) / "tokenizer", torch.device("cuda"), train, None)


def _write_libero_files(folder: Path, kind: str, settings: dict[str, Any]) -> Any:
    usual = {"dtype": torch.bfloat16, "empty_cameras": 1, "n_action_steps": min(10, settings.get("chunk_size", 10))}
    return write_small_files(folder, kind, LIBERO, len(_STATISTICS[STATE]["mean"]), _STATISTICS, **usual | settings)


def lerobot_inputs(observation: Observation, conventions: Conventions) -> dict[str, Any]:
    """What LeRobot's environments give a preprocessor: frames `[B, 3, H, W]` in [0, 1], state and task."""
    frames = {
        key: torch.as_tensor(frame).permute(0, 3, 1, 2).contiguous().float() / 255
        for key, frame in conventions.frames(observation).items()
    }
    state = torch.from_numpy(conventions.state_vector(observation))
    return {**frames, STATE: state, "task": list(observation.instructions)}
