"""LeRobot's Diffusion Policy as a vla-rl policy, and its loader."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, DiffusionPolicy
from vla_rl_policies.diffusion.checkpoint import write_widths
from vla_rl_policies.diffusion.network import (
    build_on_meta,
    checkpoint_encoder,
    conditioning_size,
    copy_scheduler,
    get_encoder,
    noise_schedule,
    resize,
    resize_and_crop,
    run_encoder,
    run_unet,
)
from vla_rl_policies.lerobot.checkpoint import STATE, LeRobotManifest
from vla_rl_policies.lerobot.config import LeRobotPlan
from vla_rl_policies.lerobot.network import build_network, fill_seeded
from vla_rl_policies.lerobot.policy import FEATURE_LIMIT, Frames, LeRobotPolicy
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.weights import WeightsFile


@dataclass(frozen=True)
class ObservationHistory(Batch):
    frames: Frames
    states: Tensor  # [B, T, S], as observed

    @property
    def anchor(self) -> Tensor:
        return self.states[:, -1]


@dataclass(frozen=True)
class Conditioning(Batch):
    vector: Tensor  # [B, F]: for each of the T observations, the normalised state and every camera's features
    anchor: Tensor


class UNetPolicy(LeRobotPolicy, DiffusionPolicy):
    """ResNets with a spatial softmax, and a U-Net over time that their features modulate."""

    capturable = True

    def __init__(
        self, network: Any, processors: Processors, plan: LeRobotPlan, widths: list[int] | None, trains_encoder: bool
    ) -> None:
        super().__init__(network, processors, plan)
        self._widths, self._trains_encoder = widths, trains_encoder
        config = network.config
        self.label = f"diffusion{'_tiny' if widths else ''} ({plan.checkpoint.source or 'random weights'})"
        self.width = self.conventions.action.size
        self.history, self.lead = config.n_obs_steps, config.n_obs_steps - 1
        self.feature_size = conditioning_size(network)
        # cuDNN's convolutions round to TF32 unless told otherwise, and that has the mantissa of float16.
        self.reduced_precision = self.device.type == "cuda" and torch.backends.cudnn.allow_tf32
        solver = config.noise_scheduler_type.lower()
        self.schedule = noise_schedule(copy_scheduler(network), solver, plan.manifest.denoising_steps)

    @torch.no_grad()
    def encode(self, observation: Observation) -> ObservationHistory | Conditioning:
        observations = [*observation.earlier, observation][-self.history :]
        observations = (
            observations[:1] * (self.history - len(observations)) + observations
        )  # as LeRobot fills its queue
        states = np.stack([self.conventions.state_vector(each) for each in observations], axis=1)
        history = ObservationHistory(
            Frames.from_history(observations, self.conventions, self.device), torch.from_numpy(states)
        ).to(self.device)
        return history if self._trains_encoder else self.condition(history)

    def condition(self, encoded: ObservationHistory | Conditioning) -> Conditioning:
        if isinstance(encoded, Conditioning):
            return encoded
        images = self._normalise_images(encoded.frames.images())
        views = [images[key] for key in self._plan.checkpoint.cameras]
        if len({view.shape for view in views}) > 1:  # LeRobot stacks them before it resizes them
            views = [resize(self.network, view.flatten(0, 1)).unflatten(0, view.shape[:2]) for view in views]
        frames = torch.stack(views, dim=2)
        states = self.processors.normalise({STATE: encoded.states})[STATE]
        return Conditioning(run_encoder(self.network, frames, states), encoded.anchor)

    def forward(self, context: Conditioning, x: Tensor, level: Tensor) -> Tensor:
        return run_unet(self.network, context.vector, x, level)

    def features(self, context: Conditioning) -> Tensor:
        return context.vector.detach().clamp(-FEATURE_LIMIT, FEATURE_LIMIT)

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        """The encoder's inputs without their normalisation, which only shifts and scales each colour."""
        images = zip(self._cameras, Frames.from_history([observation], self.conventions).images(), strict=True)
        return {key: resize_and_crop(self.network, each[:, 0]) for key, each in images}

    def _write_small_files(self, folder: Path, manifest: LeRobotManifest, entries: dict[str, Any]) -> None:
        super()._write_small_files(folder, manifest, entries)
        if self._widths is not None:
            write_widths(folder, self._widths)


def load_policy(
    plan: LeRobotPlan, weights: WeightsFile | None, widths: list[int] | None, trains_encoder: bool, device: torch.device
) -> UNetPolicy:
    """Build the policy on `device`. Without `weights` it gets seeded random ones."""
    network = build_network(plan.checkpoint, DiffusionConfig, lambda config: build_on_meta(config, widths))
    get_encoder(network).requires_grad_(trains_encoder)
    if weights is None:
        fill_seeded(network, device)
    else:
        weights.load_into(network, device)
    if widths is None:  # a narrow ResNet's activations are not worth a second pass
        checkpoint_encoder(network)
    return UNetPolicy(network, Processors(plan.checkpoint), plan, widths, trains_encoder).to(device).eval()
