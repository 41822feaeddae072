"""LeRobot's Diffusion Policy behind the policy contract."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, DiffusionPolicy
from vla_rl_policies.diffusion import internals
from vla_rl_policies.diffusion.schedule import noise_schedule
from vla_rl_policies.diffusion.tiny import write_widths
from vla_rl_policies.lerobot.checkpoint import Manifest
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.frames import Frames
from vla_rl_policies.lerobot.pipeline import STATE
from vla_rl_policies.lerobot.policy import FEATURE_LIMIT, LeRobotPolicy
from vla_rl_policies.lerobot.processors import Processors


@dataclass(frozen=True)
class History(Batch):
    frames: Frames
    states: Tensor  # [B, T, S], as observed

    @property
    def anchor(self) -> Tensor:
        return self.states[:, -1]


@dataclass(frozen=True)
class Conditioning(Batch):
    vector: Tensor  # [B, F]: for each of the T moments, the normalised state and every camera's features
    anchor: Tensor


class UNetPolicy(LeRobotPolicy, DiffusionPolicy):
    """ResNets with a spatial softmax, and a U-Net over time that their features modulate."""

    capturable = True

    def __init__(
        self, network: Any, processors: Processors, plan: Plan, widths: list[int] | None, trains_encoder: bool
    ) -> None:
        super().__init__(network, processors, plan)
        self._widths, self._trains_encoder = widths, trains_encoder
        config = network.config
        self.label = f"diffusion{'_tiny' if widths else ''} ({plan.checkpoint.source or 'random weights'})"
        self.width = self.conventions.action.size
        self.history, self.lead = config.n_obs_steps, config.n_obs_steps - 1
        self.feature_size = internals.conditioning_size(network)
        # cuDNN's convolutions round to TF32 unless told otherwise, and that has the mantissa of float16.
        self.reduced_precision = self.device.type == "cuda" and torch.backends.cudnn.allow_tf32
        solver = config.noise_scheduler_type.lower()
        self.schedule = noise_schedule(internals.scheduler(network), solver, plan.manifest.denoising_steps)

    @torch.no_grad()
    def encode(self, observation: Observation) -> History | Conditioning:
        moments = [*observation.earlier, observation][-self.history :]
        moments = moments[:1] * (self.history - len(moments)) + moments  # as LeRobot fills its queue
        states = np.stack([self.conventions.state_vector(moment) for moment in moments], axis=1)
        history = History(Frames.of(moments, self.conventions, self.device), torch.from_numpy(states)).to(self.device)
        return history if self._trains_encoder else self.condition(history)

    def condition(self, encoded: History | Conditioning) -> Conditioning:
        if isinstance(encoded, Conditioning):
            return encoded
        images = self._normalised(encoded.frames.images())
        views = [images[key] for key in self._plan.checkpoint.cameras]
        if len({view.shape for view in views}) > 1:  # LeRobot stacks them before it resizes them
            views = [internals.resize(self.network, view.flatten(0, 1)).unflatten(0, view.shape[:2]) for view in views]
        frames = torch.stack(views, dim=2)
        states = self.processors.normalise({STATE: encoded.states})[STATE]
        return Conditioning(internals.run_encoder(self.network, frames, states), encoded.anchor)

    def forward(self, context: Conditioning, x: Tensor, level: Tensor) -> Tensor:
        return internals.run_unet(self.network, context.vector, x, level)

    def features(self, context: Conditioning) -> Tensor:
        return context.vector.detach().clamp(-FEATURE_LIMIT, FEATURE_LIMIT)

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        """Without the normalisation, which only shifts and scales each colour."""
        images = zip(self._cameras, Frames.of([observation], self.conventions).images(), strict=True)
        return {key: internals.resize_and_crop(self.network, each[:, 0]) for key, each in images}

    def _write_small_files(self, folder: Path, manifest: Manifest, entries: dict[str, Any]) -> None:
        super()._write_small_files(folder, manifest, entries)
        if self._widths is not None:
            write_widths(folder, self._widths)
