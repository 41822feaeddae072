"""The π0 and π0.5 policy, and its loader."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, FlowPolicy
from vla_rl_policies.attention import TimeEmbedding, contiguous_by_layer
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, LeRobotManifest
from vla_rl_policies.lerobot.config import LeRobotPlan
from vla_rl_policies.lerobot.network import build_network
from vla_rl_policies.lerobot.policy import FEATURE_LIMIT, Frames, LeRobotPolicy
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.lora import attach_lora
from vla_rl_policies.pi0.checkpoint import PiSizes, write_weights
from vla_rl_policies.pi0.network import (
    CONFIGS,
    PiContext,
    build_on_meta,
    cast_inputs,
    get_backbone,
    prepare_images,
    run_expert,
    run_prefix,
    token_embedding,
    unused_modules,
)
from vla_rl_policies.pi0.openpi_checkpoint import OpenpiCheckpoint, clean_instruction, resize_with_pad
from vla_rl_policies.precision import choose_dtype, freeze, use_onednn_linear


@dataclass(frozen=True)
class PiInputs(Batch):
    """The backbone's inputs. They are cached in place of its outputs while the backbone is trained."""

    frames: Frames
    tokens: Tensor  # [B, text length]
    mask: Tensor  # likewise: false on padding
    state: Tensor  # [B, S], normalised
    anchor: Tensor  # [B, S], as observed: relative actions start from it


class PiPolicy(LeRobotPolicy, FlowPolicy):
    """PaliGemma, and the action expert that attends to its keys and values."""

    capturable = shares_contexts = resizes_frames = True

    def __init__(
        self, network: Any, processors: Processors, plan: LeRobotPlan, sizes: PiSizes | None, compute_dtype: torch.dtype
    ) -> None:
        super().__init__(network, processors, plan)
        self._sizes, self._arithmetic = sizes, compute_dtype
        self._openpi = isinstance(plan.checkpoint, OpenpiCheckpoint)
        self._trains_backbone = any(weight.requires_grad for weight in get_backbone(network).parameters())
        self._in_model_order = [key for key in plan.checkpoint.cameras if key in self._cameras]

        self.label = f"{network.name}{'_tiny' if sizes else ''} ({plan.checkpoint.source or 'random weights'})"
        self.denoising_steps, self.width = plan.manifest.denoising_steps, network.config.max_action_dim
        periods = network.config.min_period, network.config.max_period
        self.embed_time = TimeEmbedding(network.model.action_in_proj.out_features, *periods)
        embedding = token_embedding(network)
        self.feature_size = 2 * embedding.embedding_dim + plan.state_size
        self.reduced_precision = embedding.weight.dtype != torch.float32
        spec = plan.spec
        if self._openpi:
            spec = replace(
                spec, tasks=tuple(replace(task, instruction=clean_instruction(task.instruction)) for task in spec.tasks)
            )
        self.text_length, caveats = processors.fit_text(spec, plan.state_size, embedding.num_embeddings)
        self.caveats += caveats

    @torch.no_grad()
    def encode(self, observation: Observation) -> PiInputs | PiContext:
        inputs = self._inputs(observation)
        return inputs if self._trains_backbone else self._run_backbone(inputs)

    def condition(self, encoded: PiInputs | PiContext) -> PiContext:
        context = self._run_backbone(encoded) if isinstance(encoded, PiInputs) else encoded
        return replace(context, keys=contiguous_by_layer(context.keys), values=contiguous_by_layer(context.values))

    def forward(self, context: PiContext, x: Tensor, time: Tensor) -> Tensor:
        return run_expert(self.network.model, context, x, self.embed_time(time))

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        images = self._images(self._inputs(observation))
        return {key: (each + 1) / 2 for key, each in zip(self._in_model_order, images, strict=True)}

    def _inputs(self, observation: Observation) -> PiInputs:
        device, instructions = self.device, list(observation.instructions)
        frames = Frames.from_history([observation], self.conventions, device)
        if self._openpi:
            frames = frames.map(lambda pixels: resize_with_pad(pixels[:, 0])[:, None])
            instructions = [clean_instruction(text) for text in instructions]
        return PiInputs(frames, **self._state_and_prompt(observation, instructions, self.text_length)).to(device)

    def _images(self, inputs: PiInputs) -> list[Tensor]:
        images = self._normalise_images([image[:, 0] for image in inputs.frames.images()])
        frames = {key: images[key] for key in self._in_model_order}
        return prepare_images(self.network, frames, self._plan.manifest.old_lerobot)

    def _run_backbone(self, inputs: PiInputs) -> PiContext:
        backbone, length = get_backbone(self.network), inputs.tokens.shape[1]
        images = self._images(inputs)
        outputs, mask, keys, values = run_prefix(backbone, images, inputs.tokens, inputs.mask, self._arithmetic)
        pooled = [_pool(outputs[:, part], mask[:, part]) for part in (slice(-length), slice(-length, None))]
        return PiContext(keys, values, mask, torch.cat(pooled, dim=1), inputs.state, inputs.anchor)

    def features(self, context: PiContext) -> Tensor:
        return torch.cat([context.summary, context.state.clamp(-FEATURE_LIMIT, FEATURE_LIMIT)], dim=1)

    def _write_weights(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        write_weights(folder / WEIGHTS, weights, self._openpi)

    def _export_settings(self, manifest: LeRobotManifest) -> tuple[LeRobotManifest, dict[str, Any]]:
        if self._openpi or self._plan.checkpoint.config.get("dtype") != "bfloat16":
            return manifest, {}
        return replace(manifest, rounded_rotary=True), {"dtype": "float32"}

    def _write_small_files(self, folder: Path, manifest: LeRobotManifest, entries: dict[str, Any]) -> None:
        """Write all but the weights, in the layout of the library that the checkpoint came from."""
        if self._openpi:
            self._plan.checkpoint.write_config(folder)
            self.processors.tokenizer.save_pretrained(folder / "tokenizer")
            manifest.write(folder, self.network.name)
        else:
            super()._write_small_files(folder, manifest, entries)
        if self._sizes is not None:
            self._sizes.write(folder)


def load_policy(
    plan: LeRobotPlan, weights: WeightsFile | None, tokenizer: Path, device: torch.device, train: str, rank: int | None
) -> PiPolicy:
    """Build the policy on `device`. Without `weights` it stays on the meta device, with the same modules.

    LeRobot's own loader builds 15 GiB of float32 first, and returns random weights if the file is unreadable.
    """
    checkpoint, sizes = plan.checkpoint, PiSizes.read(plan.checkpoint.folder)
    config_class = CONFIGS[checkpoint.family.kind]
    network = build_network(checkpoint, config_class, lambda config: build_on_meta(config, sizes))
    processors = Processors(checkpoint, tokenizer)

    backbone = get_backbone(network)
    dtype = choose_dtype(plan.manifest.precision, backbone, device)
    compute_dtype = dtype if device.type == "cuda" else torch.float32
    if train != "full":
        freeze(backbone, dtype, device)
    use_onednn_linear(network.model.paligemma_with_expert.gemma_expert, device)
    if compute_dtype != torch.float32:
        cast_inputs(backbone, compute_dtype)
    for module in unused_modules(network):
        module.requires_grad_(False)
    if weights is not None:
        weights.load_into(network, device)
    attach_lora(network, _lora_targets(network), checkpoint.folder, train == "lora", rank)
    return PiPolicy(network, processors, plan, sizes, compute_dtype).to("meta" if weights is None else device).eval()


def _pool(outputs: Tensor, mask: Tensor) -> Tensor:
    """Sum `outputs` `[B, T, width]` over the tokens in `mask`, and normalise the sum to unit scale."""
    total = (outputs.float() * mask[..., None]).sum(1)
    return functional.layer_norm(total, total.shape[1:])


def _lora_targets(network: Any) -> str:
    """A regex for every linear layer of the backbone on which an action depends."""
    idle = {module for part in unused_modules(network) for module in part.modules()}
    chosen = {module for module in get_backbone(network).modules() if isinstance(module, nn.Linear)} - idle
    return "|".join(re.escape(name) for name, module in network.named_modules() if module in chosen)
