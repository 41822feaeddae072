"""The base class of LeRobot's families: it converts actions, and writes checkpoints and exports."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Conventions, Observation
from vla_rl.policy import Batch, Policy, frames_on
from vla_rl.storage import write_tensors
from vla_rl_policies.lerobot.checkpoint import NORMALIZE, STATE, WEIGHTS, LeRobotManifest
from vla_rl_policies.lerobot.config import LeRobotPlan
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.statistics import relative_mask, statistics_in_use
from vla_rl_policies.lora import base_weights, disable_adapters, has_adapters, merged_weights, save_adapters

_CPU = torch.device("cpu")

FEATURE_LIMIT = 10.0
"""The bound on a critic's input: a coordinate that was constant in the demonstrations normalises to almost anything."""


@dataclass(frozen=True)
class Frames(Batch):
    """The frames of several cameras over T time steps, oldest first, for a trained backbone to encode again.

    The cameras may differ in size, so they form a linked list in place of one tensor.
    """

    first: Tensor  # uint8 [B, T, H, W, 3]
    others: Batch  # the other cameras' `Frames`, or an empty `Batch`

    @classmethod
    def from_history(
        cls, history: list[Observation], conventions: Conventions, device: torch.device = _CPU
    ) -> "Frames":
        """Take the cameras of `conventions` from each observation, flipped as the conventions say."""
        flipped = [frames_on(observation, conventions, device).values() for observation in history]
        return cls.chain([torch.stack(camera, dim=1) for camera in zip(*flipped, strict=True)])

    @classmethod
    def chain(cls, cameras: Sequence[Tensor]) -> "Frames":
        return cls(cameras[0], cls.chain(cameras[1:]) if len(cameras) > 1 else Batch())

    def images(self) -> list[Tensor]:
        """For each camera, float32 `[B, T, 3, H, W]` in [0, 1]."""
        return [pixels.movedim(4, 2).contiguous().float().div_(255) for pixels in self.tensors()]


class LeRobotPolicy(Policy):
    """A subclass's contexts must have an `anchor`: the observed state `[B, S]`, from which relative actions start."""

    def __init__(self, network: Any, processors: Processors, plan: LeRobotPlan) -> None:
        super().__init__()
        self.network, self.processors, self._plan = network, processors, plan
        checkpoint, manifest = plan.checkpoint, plan.manifest
        self.conventions, self.chunk, self.horizon = manifest.conventions, manifest.chunk, checkpoint.horizon
        self.caveats = (*manifest.caveats, *plan.caveats)
        self._cameras = checkpoint.input_cameras(self.conventions)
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
        return disable_adapters(self.network)

    def save(self, folder: Path) -> None:
        self._write_weights(folder, base_weights(self.network).items())
        save_adapters(self.network, folder)
        self._write_small_files(folder, self._plan.manifest, {})

    def export(self, folder: Path) -> None:
        self._write_weights(folder, merged_weights(self.network))
        manifest = self._plan.manifest
        if has_adapters(self.network):  # into float32, and rounding that on the next load would lose a small update
            manifest = replace(manifest, precision="float32")
        self._write_small_files(folder, *self._export_settings(manifest))

    def _export_settings(self, manifest: LeRobotManifest) -> tuple[LeRobotManifest, dict[str, Any]]:
        """Return an export's manifest, and the config entries that keep LeRobot from rounding its weights."""
        return manifest, {}

    def _write_weights(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        write_tensors(folder / WEIGHTS, dict(weights))

    def _write_small_files(self, folder: Path, manifest: LeRobotManifest, entries: dict[str, Any]) -> None:
        """Write all but the weights. LeRobot's config gets this policy's chunk and steps, and `entries`."""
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
        """Prepare the state and the prompt on the CPU. The prompt is padded to at least `length` tokens."""
        anchor = torch.from_numpy(self.conventions.state_vector(observation))
        state, tokens, mask = self.processors.state_and_prompt(anchor, instructions, length)
        return {"state": state, "anchor": anchor, "tokens": tokens, "mask": mask}

    def _normalise_images(self, images: list[Tensor]) -> dict[str, Tensor]:
        """Normalise the result of `Frames.images`, and key it by the model's camera names."""
        return self.processors.normalise(dict(zip(self._cameras, images, strict=True)))
