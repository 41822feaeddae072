"""For benchmarks: models of the real widths, laid out like the LIBERO checkpoints, that need no download."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from vla_rl.contracts import EnvSpec
from vla_rl.policy import LIBERO
from vla_rl_policies.backbone_config import Trained
from vla_rl_policies.lerobot.checkpoint import Checkpoint
from vla_rl_policies.lerobot.pipeline import ACTION, STATE
from vla_rl_policies.lerobot.statistics import centred
from vla_rl_policies.pi0.config import Pi0Config, Pi05Config
from vla_rl_policies.pi0.loader import load_policy
from vla_rl_policies.pi0.policy import PiPolicy
from vla_rl_policies.pi0.random_checkpoint import write_random_weights, write_small_files
from vla_rl_policies.pi0.sizes import Sizes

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
    sizes = Sizes(_VOCABULARY, max(1, round(_VISION_DEPTH / cut)), max(1, round(_DEPTH / cut)))
    write_random_weights(folder, _write_libero_files(folder, kind, settings), sizes if cut > 1 else None)


def meta_policy(kind: str, train: Trained, spec: EnvSpec, **settings: Any) -> PiPolicy:
    """The full-size policy as CUDA would hold it, on the meta device. `encode` takes real observations.

    Its generated tokenizer needs more tokens than PaliGemma's; set `text_length` to study another length.
    """
    ours = {"pi0": Pi0Config, "pi05": Pi05Config}[kind](precision="bfloat16", train=train)
    with tempfile.TemporaryDirectory() as name:
        _write_libero_files(Path(name), kind, settings)
        plan = ours._plan(Checkpoint.find(name, ours.family), LIBERO, spec, ())
        return load_policy(plan, None, Path(name) / "tokenizer", torch.device("cuda"), train, None)


def _write_libero_files(folder: Path, kind: str, settings: dict[str, Any]) -> Any:
    usual = {"dtype": torch.bfloat16, "empty_cameras": 1, "n_action_steps": min(10, settings.get("chunk_size", 10))}
    return write_small_files(folder, kind, LIBERO, len(_STATISTICS[STATE]["mean"]), _STATISTICS, **usual | settings)
