"""LeRobot's pre- and postprocessor, wrapped so that no call depends on an earlier one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.types import FeatureType
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep
from lerobot.processor import (
    AbsoluteActionsProcessorStep,
    NormalizerProcessorStep,
    PolicyProcessorPipeline,
    RelativeActionsProcessorStep,
    TransitionKey,
)
from lerobot.processor.converters import (
    create_transition,
    policy_action_to_transition,
    transition_to_policy_action,
)
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.policy import upload
from vla_rl_policies.lerobot.checkpoint import (
    ACTION,
    MOVE,
    NORMALIZE,
    POSTPROCESSOR,
    PREPROCESSOR,
    STATE,
    STATISTICS,
    TOKENIZE,
    LeRobotCheckpoint,
    StoredPipeline,
)
from vla_rl_policies.lerobot.statistics import action_limits
from vla_rl_policies.lerobot.tokenizer import check_tokenizer, load_tokenizer

_PROMPT_MULTIPLE = 16  # the padding grows to a multiple of this many tokens
_MAX_PROMPT_TOKENS = 2048  # ten times π0.5's, and still within every language model's positions
_STATE_BINS = 256  # π0.5 writes each normalised state coordinate into its prompt as one of so many numbers


class Processors:
    """Prepares a model's state and prompt, and converts its actions. LeRobot's steps run on the CPU.

    With relative actions, LeRobot adds the state of the latest observation to a chunk. Chunks come here in any order,
    so each call gives its own `anchor`: the unnormalised state `[B, S]` that the chunk belongs to.
    """

    def __init__(self, checkpoint: LeRobotCheckpoint, tokenizer: Path | None = None) -> None:
        """`tokenizer` is the tokenizer's folder, for a family that reads text."""
        family, stored, overrides = checkpoint.family, checkpoint.preprocessor, {}
        if tokenizer is not None:
            self.tokenizer = load_tokenizer(tokenizer, family.tokenizer_advice)
            fixed_length = {"padding": "max_length", "padding_side": "right", "truncation": True}
            overrides[TOKENIZE] = {"tokenizer": self.tokenizer, **fixed_length}
        self.preprocess = _build(stored, overrides)
        if size := checkpoint.prompt_state_size:
            self.preprocess.steps = [
                _PaddedStatePrompt(size) if isinstance(step, Pi05PrepareStateTokenizerProcessorStep) else step
                for step in self.preprocess.steps
            ]
        names = (step["registry_name"] for step in stored.description["steps"])
        self._steps = dict(zip(names, self.preprocess.steps, strict=True))
        self._prompt_steps = [step for name, step in self._steps.items() if name in family.prompt_steps]
        self._observation_steps = [
            step for name, step in self._steps.items() if name in (NORMALIZE, *family.prompt_steps)
        ]
        self._grown_length = 0
        self._limits = action_limits(stored)
        self._postprocess = _build(
            checkpoint.postprocessor,
            {},
            to_transition=policy_action_to_transition,
            to_output=transition_to_policy_action,
        )
        self._action_steps = [
            step
            for step in self.preprocess.steps
            if isinstance(step, RelativeActionsProcessorStep | NormalizerProcessorStep)
        ]
        relative = next((s for s in self._action_steps if isinstance(s, RelativeActionsProcessorStep)), None)
        self._relative = relative is not None and relative.enabled
        self._normaliser = Normaliser(self._steps[NORMALIZE])
        for step in self._postprocess.steps:
            if isinstance(step, AbsoluteActionsProcessorStep):
                step.relative_step = relative

    @property
    def token_limit(self) -> int:
        """The length at which LeRobot truncates a prompt. This class truncates none."""
        return self._steps[TOKENIZE].max_length

    def sample_prompt(self, state_size: int) -> list[int]:
        """Tokenise one fixed instruction and state. The result identifies the tokenizer and the prompt's format."""
        if TOKENIZE not in self._steps:
            return []
        return self._prompts(["put the red cube on the plate"], torch.zeros(1, state_size))[0]

    def fit_text(self, spec: EnvSpec, state_size: int, vocabulary: int) -> tuple[int, tuple[str, ...]]:
        """Return the length of the longest prompt in `spec`, and caveats. The model embeds `vocabulary` tokens.

        `token_limit` rises to that length, so that LeRobot also gives a saved policy its whole instructions.
        """
        instructions, limit = [task.instruction for task in spec.tasks], self.token_limit
        centres = (torch.arange(-1, _STATE_BINS) + 0.5) * 2 / _STATE_BINS - 1
        states = centres[:, None].expand(-1, state_size)
        lengths = [len(prompt) for prompt in self._prompts(instructions[:1] * len(states), states)]
        prompts = self._prompts(instructions, states[[lengths.index(max(lengths))] * len(instructions)])
        caveats = check_tokenizer(self.tokenizer, prompts, vocabulary, limit, spec)
        longest = _longest(prompts, instructions)
        self._steps[TOKENIZE].max_length = max(limit, longest)
        return longest, caveats

    def state_and_prompt(
        self, state: Tensor, instructions: Sequence[str], length: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the normalised `state` `[B, S]`, and the prompt's tokens and mask `[B, at least length]`.

        After a longer prompt the padding stays longer, since each new length costs a new CUDA graph. The tokens equal
        the preprocessor's, which is bypassed because padding to its limit takes longer than all other work on the CPU.
        """
        transition = create_transition({STATE: state}, complementary_data={"task": list(instructions)})
        for step in self._observation_steps:
            transition = step(transition)
        prompts = self.tokenizer(self._steps[TOKENIZE].get_task(transition))["input_ids"]
        lengths = np.array([len(prompt) for prompt in prompts])
        if (longest := _longest(prompts, instructions)) > max(length, self._grown_length):
            self._grown_length = _PROMPT_MULTIPLE * math.ceil(longest / _PROMPT_MULTIPLE)
        mask = np.arange(max(length, self._grown_length)) < lengths[:, None]
        tokens = np.full(mask.shape, self.tokenizer.pad_token_id, np.int64)
        tokens[mask] = np.concatenate(prompts)
        return transition[TransitionKey.OBSERVATION][STATE], torch.from_numpy(tokens), torch.from_numpy(mask)

    def normalise(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """Normalise observations that already have the model's keys, on any device."""
        return self._normaliser.observation(features)

    def to_env(self, actions: Tensor, anchor: Tensor) -> Tensor:
        self._through_action_steps(None, anchor)  # the relative step caches the state
        return self._postprocess(actions.cpu()).to(actions.device)

    def from_env(self, actions: Tensor, anchor: Tensor) -> Tensor:
        if self._relative:
            normalised = self._through_action_steps(actions.float().cpu(), anchor).to(actions.device)
        else:
            normalised = self._normaliser.action(actions.float())
        limits = upload(self._limits, actions.device)
        return normalised.clamp(-limits, limits)

    def save(self, folder: Path) -> None:
        """Write both pipelines, their statistics and the tokenizer."""
        self.preprocess.save_pretrained(folder, config_filename=PREPROCESSOR)
        self._postprocess.save_pretrained(folder, config_filename=POSTPROCESSOR)
        for file in folder.glob("policy_*.safetensors"):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner

    def _prompts(self, instructions: Sequence[str], normalised_state: Tensor) -> list[list[int]]:
        """The token ids of each prompt, neither padded nor truncated."""
        transition = create_transition({STATE: normalised_state}, complementary_data={"task": list(instructions)})
        for step in self._prompt_steps:
            transition = step(transition)
        return self.tokenizer(self._steps[TOKENIZE].get_task(transition))["input_ids"]

    def _through_action_steps(self, actions: Tensor | None, anchor: Tensor) -> Any:
        transition = create_transition(observation={STATE: anchor.cpu()}, action=actions)
        for step in self._action_steps:
            transition = step(transition)
        return transition_to_policy_action(transition) if actions is not None else None


@dataclass(frozen=True)
class _Scaling:
    offset: Tensor
    scale: Tensor
    shift: float  # 1 where `offset` is the lower end of a range, and 0 where it is the mean


class Normaliser:
    """Gives the same float32 results as LeRobot's normaliser `step`, on any device and without synchronising.

    LeRobot's step moves all its statistics whenever its input changes device, and uploads a constant in most calls.
    """

    def __init__(self, step: NormalizerProcessorStep) -> None:
        self._step, self._statistics = step, step.state_dict()
        self._scalings: dict[tuple[str, torch.device], _Scaling | None] = {}

    def observation(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        known, chosen = self._step.features, self._step.normalize_observation_keys
        keys = [key for key in features if key in known and (chosen is None or key in chosen)]
        return {**features, **{key: self._apply(features[key], key, known[key].type) for key in keys}}

    def action(self, actions: Tensor) -> Tensor:
        return self._apply(actions, ACTION, FeatureType.ACTION)

    def _apply(self, values: Tensor, key: str, kind: FeatureType) -> Tensor:
        if (key, values.device) not in self._scalings:
            self._scalings[key, values.device] = self._find_scaling(key, kind, values.device)
        if (scaling := self._scalings[key, values.device]) is None:
            return values
        scaled = (values - scaling.offset) / scaling.scale
        return scaled - scaling.shift if scaling.shift else scaled

    def _find_scaling(self, key: str, kind: FeatureType, device: torch.device) -> _Scaling | None:
        names = STATISTICS.get(self._step.norm_map.get(kind, "IDENTITY"))
        if names is None or f"{key}.{names[0]}" not in self._statistics:
            return None
        first, second = (self._statistics[f"{key}.{name}"].to(device) for name in names)
        if names[1] == "std":
            return _Scaling(first, second + self._step.eps, 0.0)
        return _Scaling(first, torch.where(second == first, self._step.eps, second - first) / 2, 1.0)


@dataclass
class _PaddedStatePrompt(Pi05PrepareStateTokenizerProcessorStep):
    """π0.5's prompt as LeRobot wrote it up to 0.4.4: zeros follow the normalised state, up to `max_state_dim`."""

    def __call__(self, transition: Any) -> Any:
        observation = transition[TransitionKey.OBSERVATION]
        state = observation[STATE]
        padded = {**observation, STATE: functional.pad(state, (0, self.max_state_dim - state.shape[-1]))}
        prompted = super().__call__({**transition, TransitionKey.OBSERVATION: padded})
        return {**prompted, TransitionKey.OBSERVATION: observation}


def _longest(prompts: Sequence[Sequence[int]], instructions: Sequence[str]) -> int:
    length, instruction = max(zip(map(len, prompts), instructions, strict=True))
    if length > _MAX_PROMPT_TOKENS:
        raise InputError(
            f"The instruction '{instruction[:40]}...' makes a prompt of {length} tokens, and the policy reads at most "
            f"{_MAX_PROMPT_TOKENS}. Shorten it."
        )
    return length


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
