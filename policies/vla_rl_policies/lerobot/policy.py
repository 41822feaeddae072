"""What a policy does alike in LeRobot's families: converting actions, and writing a checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import Policy
from vla_rl.storage import write_tensors
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, Manifest
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.pipeline import NORMALIZE, STATE
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.statistics import relative_mask, statistics_in_use
from vla_rl_policies.lora import adapters_off, base_weights, merged_weights, merges, save_adapters

FEATURE_LIMIT = 10.0
"""The bound on a critic's input: a coordinate that was constant in the demonstrations normalises to almost anything."""


class LeRobotPolicy(Policy):
    """Its contexts have an `anchor`: the state `[B, S]` as observed, from which relative actions start."""

    def __init__(self, network: Any, processors: Processors, plan: Plan) -> None:
        super().__init__()
        self.network, self.processors, self._plan = network, processors, plan
        checkpoint, manifest = plan.checkpoint, plan.manifest
        self.conventions, self.chunk, self.horizon = manifest.conventions, manifest.chunk, checkpoint.horizon
        self.caveats = (*manifest.caveats, *plan.caveats)
        self._cameras = checkpoint.fed_cameras(self.conventions)
        self._conversion = self.conventions.conversion(plan.spec)

    def to_env(self, actions: Tensor, context: Any) -> Tensor:
        return self._conversion(self.processors.to_env(actions[..., : self.conventions.action.size], context.anchor))

    def from_env(self, actions: Tensor, context: Any) -> Tensor:
        normalised = self.processors.from_env(self._conversion.inverse(actions), context.anchor)
        return functional.pad(normalised, (0, self.width - normalised.shape[-1]))

    def normalise_state(self, state: Tensor) -> Tensor | None:
        if self._plan.checkpoint.preprocessor.mode(NORMALIZE, "STATE") == "IDENTITY":
            return None
        return self.processors.normalise({STATE: state})[STATE]

    def processing(self) -> Mapping[str, object]:
        checkpoint = self._plan.checkpoint
        return {
            "statistics": statistics_in_use(checkpoint, self._cameras),
            "relative": relative_mask(checkpoint.preprocessor, self.conventions.action.size).tolist(),
            "cameras": [checkpoint.cameras.index(key) for key in self._cameras],
            "prompt": self.processors.sample_prompt(self._plan.state_size),
            "horizon": self.horizon,
            "old_lerobot": self._plan.manifest.old_lerobot,
        }

    def without_adapters(self) -> AbstractContextManager[None] | None:
        return adapters_off(self.network)

    def save(self, folder: Path) -> None:
        self._write_weights(folder, base_weights(self.network).items())
        save_adapters(self.network, folder)
        self._write_small_files(folder, self._plan.manifest, {})

    def export(self, folder: Path) -> None:
        self._write_weights(folder, merged_weights(self.network))
        manifest = self._plan.manifest
        if merges(self.network):  # into float32, and rounding that on the next load would lose a small update
            manifest = replace(manifest, precision="float32")
        self._write_small_files(folder, *self._unrounded(manifest))

    def _unrounded(self, manifest: Manifest) -> tuple[Manifest, dict[str, Any]]:
        """An export's manifest, and the entries of its config that keep LeRobot from rounding trained weights."""
        return manifest, {}

    def _write_weights(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        write_tensors(folder / WEIGHTS, dict(weights))

    def _write_small_files(self, folder: Path, manifest: Manifest, entries: dict[str, Any]) -> None:
        """LeRobot's config is made to say how this policy acts, and given `entries`."""
        checkpoint = self._plan.checkpoint
        config = checkpoint.config | {"n_action_steps": self.chunk, **entries}
        config[checkpoint.family.steps_keys[0]] = manifest.denoising_steps
        if checkpoint.family.prompt_steps:
            config["tokenizer_max_length"] = self.processors.token_limit
        if "use_peft" in config:
            config["use_peft"] = False
        replace(checkpoint, config=config).write_config(folder)
        self.processors.save(folder)
        manifest.write(folder, checkpoint.family.kind)

    def _state_and_prompt(
        self, observation: Observation, instructions: Sequence[str], length: int
    ) -> dict[str, Tensor]:
        """All that a family which reads text prepares on the host. The prompt is padded to `length` tokens."""
        anchor = torch.from_numpy(self.conventions.state_vector(observation))
        state, tokens, mask = self.processors.state_and_prompt(anchor, instructions, length)
        return {"state": state, "anchor": anchor, "tokens": tokens, "mask": mask}

    def _normalised(self, images: list[Tensor]) -> dict[str, Tensor]:
        """The result of `Frames.images` as the model gets it, by the model's keys."""
        return self.processors.normalise(dict(zip(self._cameras, images, strict=True)))
