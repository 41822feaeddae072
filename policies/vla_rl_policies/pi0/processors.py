"""LeRobot's pre- and postprocessor, made independent of the order of calls."""

from pathlib import Path
from typing import Any

import torch
from lerobot.processor import (
    AbsoluteActionsProcessorStep,
    NormalizerProcessorStep,
    PolicyProcessorPipeline,
    RelativeActionsProcessorStep,
    TokenizerProcessorStep,
)
from lerobot.processor.converters import (
    create_transition,
    policy_action_to_transition,
    transition_to_policy_action,
)
from torch import Tensor

from vla_rl.contracts import Conventions, InputError, Observation
from vla_rl_policies.pi0.checkpoint import Checkpoint
from vla_rl_policies.pi0.pipeline import MOVE, POSTPROCESSOR, PREPROCESSOR, STATE, TOKENIZE, StoredPipeline


def lerobot_inputs(observation: Observation, conventions: Conventions) -> dict[str, Any]:
    """What LeRobot's environments give a preprocessor: frames `[B, 3, H, W]` in [0, 1], state and task."""
    frames = {
        key: torch.from_numpy(frame).permute(0, 3, 1, 2).contiguous().float() / 255
        for key, frame in conventions.frames(observation).items()
    }
    state = torch.from_numpy(conventions.state_vector(observation))
    return {**frames, STATE: state, "task": list(observation.instructions)}


class Processors:
    """They run on the CPU.

    With relative actions, LeRobot adds the state of the latest observation to a chunk. Chunks come here
    in any order, so each call names its own `anchor`: the unnormalised state `[B, S]` that it belongs to.
    """

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        fixed_length = {"tokenizer": tokenizer, "padding": "max_length", "truncation": True}
        self.preprocess = _build(checkpoint.preprocessor, {TOKENIZE: fixed_length})
        self._postprocess = _build(
            checkpoint.postprocessor,
            {},
            to_transition=policy_action_to_transition,
            to_output=transition_to_policy_action,
        )
        self.text_length: int = next(
            step.max_length for step in self.preprocess.steps if isinstance(step, TokenizerProcessorStep)
        )
        self._action_steps = [
            step
            for step in self.preprocess.steps
            if isinstance(step, RelativeActionsProcessorStep | NormalizerProcessorStep)
        ]
        relative = next((s for s in self._action_steps if isinstance(s, RelativeActionsProcessorStep)), None)
        for step in self._postprocess.steps:
            if isinstance(step, AbsoluteActionsProcessorStep):
                step.relative_step = relative

    def to_env(self, actions: Tensor, anchor: Tensor) -> Tensor:
        self._through_action_steps(None, anchor)  # shows the relative step its state
        return self._postprocess(actions.cpu()).to(actions.device)

    def from_env(self, actions: Tensor, anchor: Tensor) -> Tensor:
        return self._through_action_steps(actions.float().cpu(), anchor).to(actions.device)

    def save(self, folder: Path) -> None:
        """Both pipelines, their statistics and the tokenizer."""
        self.preprocess.save_pretrained(folder, config_filename=PREPROCESSOR)
        self._postprocess.save_pretrained(folder, config_filename=POSTPROCESSOR)
        for file in folder.glob("policy_*.safetensors"):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner

    def _through_action_steps(self, actions: Tensor | None, anchor: Tensor) -> Any:
        transition = create_transition(observation={STATE: anchor.cpu()}, action=actions)
        for step in self._action_steps:
            transition = step(transition)
        return transition_to_policy_action(transition) if actions is not None else None


def _build(stored: StoredPipeline, overrides: dict[str, dict[str, Any]], **converters: Any) -> Any:
    if MOVE in stored.steps:
        overrides = {**overrides, MOVE: {"device": "cpu", "float_dtype": None}}
    state = {
        stored.steps[step]["state_file"].removesuffix(".safetensors"): tensors
        for step, tensors in stored.tensors.items()
    }
    try:
        return PolicyProcessorPipeline.from_config(
            stored.description, state_dict=state, overrides=overrides, **converters
        )
    except (KeyError, ValueError) as error:
        cause = str(error.__cause__ or error)[:200]
        raise InputError(
            f"LeRobot cannot build {stored.path} ({cause}). Save it again with the installed LeRobot."
        ) from error
