"""π0 and π0.5 behind the policy contract."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import FlowPolicy
from vla_rl_policies.attention import TimeEmbedding, by_layer
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, Manifest
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.frames import Frames
from vla_rl_policies.lerobot.policy import FEATURE_LIMIT, LeRobotPolicy
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.context import PiContext, PiInputs
from vla_rl_policies.pi0.gemma import run_expert, run_prefix
from vla_rl_policies.pi0.openpi.checkpoint import OpenpiCheckpoint
from vla_rl_policies.pi0.openpi.inputs import fit_frames, tidy
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.pi0.weights import write_weights


class PiPolicy(LeRobotPolicy, FlowPolicy):
    """PaliGemma, and the action expert that attends to its keys and values."""

    capturable = shares_contexts = resizes_frames = True

    def __init__(
        self, network: Any, processors: Processors, plan: Plan, sizes: Sizes | None, arithmetic: torch.dtype
    ) -> None:
        """The backbone computes in `arithmetic`."""
        super().__init__(network, processors, plan)
        self._sizes, self._arithmetic = sizes, arithmetic
        self._openpi = isinstance(plan.checkpoint, OpenpiCheckpoint)
        self._trains_backbone = any(weight.requires_grad for weight in internals.backbone(network).parameters())
        self._in_model_order = [key for key in plan.checkpoint.cameras if key in self._cameras]

        self.label = f"{network.name}{'_tiny' if sizes else ''} ({plan.checkpoint.source or 'random weights'})"
        self.denoising_steps, self.width = plan.manifest.denoising_steps, network.config.max_action_dim
        periods = network.config.min_period, network.config.max_period
        self.embed_time = TimeEmbedding(network.model.action_in_proj.out_features, *periods)
        embedding = internals.token_embedding(network)
        self.feature_size = 2 * embedding.embedding_dim + plan.state_size
        self.reduced_precision = embedding.weight.dtype != torch.float32
        spec = plan.spec
        if self._openpi:
            spec = replace(spec, tasks=tuple(replace(task, instruction=tidy(task.instruction)) for task in spec.tasks))
        self.text_length, caveats = processors.fit_text(spec, plan.state_size, embedding.num_embeddings)
        self.caveats += caveats

    @torch.no_grad()
    def encode(self, observation: Observation) -> PiInputs | PiContext:
        inputs = self._inputs(observation)
        return inputs if self._trains_backbone else self._read(inputs)

    def condition(self, encoded: PiInputs | PiContext) -> PiContext:
        context = self._read(encoded) if isinstance(encoded, PiInputs) else encoded
        return replace(context, keys=by_layer(context.keys), values=by_layer(context.values))

    def forward(self, context: PiContext, x: Tensor, time: Tensor) -> Tensor:
        return run_expert(self.network.model, context, x, self.embed_time(time))

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        images = self._images(self._inputs(observation))
        return {key: (each + 1) / 2 for key, each in zip(self._in_model_order, images, strict=True)}

    def _inputs(self, observation: Observation) -> PiInputs:
        device, instructions = self.device, list(observation.instructions)
        frames = Frames.of([observation], self.conventions, device)
        if self._openpi:
            frames = frames.map(lambda pixels: fit_frames(pixels[:, 0])[:, None])
            instructions = [tidy(text) for text in instructions]
        return PiInputs(frames, **self._state_and_prompt(observation, instructions, self.text_length)).to(device)

    def _images(self, inputs: PiInputs) -> list[Tensor]:
        images = self._normalised([image[:, 0] for image in inputs.frames.images()])
        frames = {key: images[key] for key in self._in_model_order}
        return internals.prepare_images(self.network, frames, self._plan.manifest.old_lerobot)

    def _read(self, inputs: PiInputs) -> PiContext:
        backbone, length = internals.backbone(self.network), inputs.tokens.shape[1]
        images = self._images(inputs)
        outputs, mask, keys, values = run_prefix(backbone, images, inputs.tokens, inputs.mask, self._arithmetic)
        pooled = [_pool(outputs[:, part], mask[:, part]) for part in (slice(-length), slice(-length, None))]
        return PiContext(keys, values, mask, torch.cat(pooled, dim=1), inputs.state, inputs.anchor)

    def features(self, context: PiContext) -> Tensor:
        return torch.cat([context.summary, context.state.clamp(-FEATURE_LIMIT, FEATURE_LIMIT)], dim=1)

    def _write_weights(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        write_weights(folder / WEIGHTS, weights, self._openpi)

    def _unrounded(self, manifest: Manifest) -> tuple[Manifest, dict[str, Any]]:
        if self._openpi or self._plan.checkpoint.config.get("dtype") != "bfloat16":
            return manifest, {}
        return replace(manifest, rounded_rotary=True), {"dtype": "float32"}

    def _write_small_files(self, folder: Path, manifest: Manifest, entries: dict[str, Any]) -> None:
        """In the layout of the library that the checkpoint came from."""
        if self._openpi:
            self._plan.checkpoint.write_config(folder)
            self.processors.tokenizer.save_pretrained(folder / "tokenizer")
            manifest.write(folder, self.network.name)
        else:
            super()._write_small_files(folder, manifest, entries)
        if self._sizes is not None:
            self._sizes.write(folder)


def _pool(outputs: Tensor, mask: Tensor) -> Tensor:
    """The sum of `outputs` `[B, T, width]` over the tokens in `mask`, brought to unit scale."""
    total = (outputs.float() * mask[..., None]).sum(1)
    return functional.layer_norm(total, total.shape[1:])
