"""What sets one of LeRobot's policy types apart, as far as its small files go."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.hub import split_reference


@dataclass(frozen=True)
class Published:
    """What is known of a checkpoint on the Hub, although its files do not say it."""

    conventions: Conventions
    suites: tuple[str, ...]  # that it was trained on
    old_lerobot: bool = False


@dataclass(frozen=True)
class Default:
    """The start for a user who names none, and how it acts there."""

    name: str
    chunk: int
    denoising_steps: int


@dataclass(frozen=True)
class Family:
    """The fields that end in `_key` name entries of LeRobot's config.json."""

    kind: str  # LeRobot's `type`, and our `policy=` choice
    horizon_key: str = "chunk_size"
    steps_keys: tuple[str, ...] = ("num_inference_steps",)  # of denoising: the first that is not null
    history_key: str | None = None  # with n observations, the first n - 1 actions lie in the past
    padded: bool = True  # states and actions are padded to `max_state_dim` and `max_action_dim`
    masks_cameras: bool = True  # it can act while a camera gets no frames
    clips: bool = False  # its `clip_sample` bounds the actions that it can give
    resizable: str = r"\.(state|action_in|action_out)_proj\."  # the weights whose shapes follow from the robot
    prompt_steps: tuple[str, ...] = ()  # the processor steps that may write its prompt; none: it reads no text
    tokenizer_advice: str = "Give policy.tokenizer= a folder that holds the checkpoint's tokenizer."
    published: Mapping[str, Published] = field(default_factory=dict)  # by Hub name
    defaults: Mapping[str, Default] = field(default_factory=dict)  # by SIMULATOR/SUITE, else by simulator

    @property
    def advice(self) -> str:
        return (
            f"Give policy.path= a {self.kind} checkpoint, "
            f"or try the same code on small random weights with policy={self.kind}_tiny."
        )

    def known(self, source: str | None) -> Published | None:
        """Of a Hub name, at any revision."""
        return self.published.get(split_reference(source or "")[0])

    def default(self, spec: EnvSpec) -> Default:
        if found := self.defaults.get(f"{spec.simulator}/{spec.suite}") or self.defaults.get(spec.simulator):
            return found
        if not self.defaults:
            raise InputError(f"policy={self.kind} has no default checkpoint. {self.advice}")
        raise InputError(f"No published {self.kind} checkpoint fits {spec.choice}. {self.advice}")

    def steps_key(self, config: Mapping[str, Any]) -> str:
        return next((key for key in self.steps_keys if config.get(key) is not None), self.steps_keys[0])

    def action_bound(self, config: Mapping[str, Any]) -> float:
        """On normalised actions. The defaults are LeRobot's."""
        return config.get("clip_sample_range", 1.0) if self.clips and config.get("clip_sample", True) else math.inf

    def lead(self, config: Mapping[str, Any]) -> int:
        return config[self.history_key] - 1 if self.history_key else 0

    def count_keys(self, config: Mapping[str, Any]) -> list[str]:
        """The entries that must be positive whole numbers."""
        keys = [self.horizon_key, "n_action_steps", self.steps_key(config), self.history_key]
        return [key for key in keys if key] + (["max_state_dim", "max_action_dim"] if self.padded else [])
