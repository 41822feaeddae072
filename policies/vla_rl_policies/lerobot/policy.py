"""What a policy does alike in LeRobot's families: converting actions, and writing a checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import Policy
from vla_rl.storage import write_tensors
from vla_rl_policies.lerobot.checkpoint import WEIGHTS
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.pipeline import NORMALIZE, STATE
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lora import base_weights, merged_weights, save_adapters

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

    def to_env(self, actions: Tensor, context: Any) -> Tensor:
        return self.processors.to_env(actions[..., : self.conventions.action.size], context.anchor)

    def from_env(self, actions: Tensor, context: Any) -> Tensor:
        normalised = self.processors.from_env(actions, context.anchor)
        return functional.pad(normalised, (0, self.width - normalised.shape[-1]))

    def normalise_state(self, state: Tensor) -> Tensor | None:
        if self._plan.checkpoint.preprocessor.mode(NORMALIZE, "STATE") == "IDENTITY":
            return None
        return self.processors.normalise({STATE: state})[STATE]

    def save(self, folder: Path) -> None:
        self._write_weights(folder, base_weights(self.network).items())
        save_adapters(self.network, folder)
        self._write_small_files(folder)

    def export(self, folder: Path) -> None:
        self._write_weights(folder, merged_weights(self.network))
        self._write_small_files(folder)
        # Merged matrices are float32, and rounding them on the next load would lose a small update.
        if len(base_weights(self.network)) < len(self.network.state_dict()):
            replace(self._plan.manifest, precision="float32").write(folder, self._plan.checkpoint.family.kind)

    def _write_weights(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        write_tensors(folder / WEIGHTS, dict(weights))

    def _write_small_files(self, folder: Path) -> None:
        """LeRobot's config is made to say how this policy acts."""
        checkpoint, manifest = self._plan.checkpoint, self._plan.manifest
        acting = {"n_action_steps": self.chunk, checkpoint.family.steps_keys[0]: manifest.denoising_steps}
        replace(checkpoint, config=checkpoint.config | acting).write_config(folder)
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
