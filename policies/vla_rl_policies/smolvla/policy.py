"""The SmolVLA policy, and its loader.

An observation passes through three steps: the vision tower, the language model, and the state's token. `encode` takes
the steps that are frozen, and `condition` the rest. The last is always trained. The state's token attends to the images
and text, and they do not attend to it, so their keys and values can be cached while its projection learns.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, FlowPolicy
from vla_rl_policies.attention import TimeEmbedding
from vla_rl_policies.lerobot.checkpoint import LeRobotManifest
from vla_rl_policies.lerobot.config import LeRobotPlan
from vla_rl_policies.lerobot.network import build_network, fill_seeded
from vla_rl_policies.lerobot.policy import FEATURE_LIMIT, Frames, LeRobotPolicy
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.lerobot.weights import WeightsFile
from vla_rl_policies.lora import attach_lora
from vla_rl_policies.precision import choose_dtype, freeze, use_onednn_linear
from vla_rl_policies.smolvla.checkpoint import COPY, VLMFiles
from vla_rl_policies.smolvla.network import (
    build_on_meta,
    embed_prefix,
    embed_state,
    expert_cache,
    get_backbone,
    get_language_model,
    lora_targets,
    run_expert,
    run_language,
    train_backbone,
)


@dataclass(frozen=True)
class _Stage(Batch):
    state: Tensor  # [B, S], normalised
    anchor: Tensor  # [B, S], as observed
    mask: Tensor  # [B, T] over the tokens so far: false on text padding


@dataclass(frozen=True)
class SmolVLAInputs(_Stage):
    tokens: Tensor  # [B, T]: the text, padded to the longest instruction
    frames: Frames


@dataclass(frozen=True)
class SmolVLAEmbeddings(_Stage):
    embeddings: Tensor  # [B, T, width]: the patches of each camera that has frames, then the text
    text_mask: Tensor  # [B, text length]: the end of `mask`


@dataclass(frozen=True)
class SmolVLAPrefix(_Stage):
    keys: Tensor  # [B, layers, heads, T, head size], in the backbone's dtype
    values: Tensor  # likewise
    summary: Tensor  # [B, 2 * width]: the mean output over the patches, and over the text


@dataclass(frozen=True)
class SmolVLAContext(SmolVLAPrefix):
    """A prefix whose last token is the state, with the float32 keys and values of each of the expert's layers."""


class SmolVLAPolicy(LeRobotPolicy, FlowPolicy):
    """The first layers of a SmolVLM2, and the action expert that attends to their keys and values."""

    capturable = shares_contexts = resizes_frames = True

    def __init__(
        self, network: Any, processors: Processors, plan: LeRobotPlan, vlm: VLMFiles, text_length: int, train: str
    ) -> None:
        super().__init__(network, processors, plan)
        self._vlm, self._text_length, self._train = vlm, text_length, train
        source, base = plan.checkpoint.source, plan.checkpoint.config.get("vlm_model_name")
        if base == COPY:
            self.label = f"smolvla_tiny ({source or 'random weights'})"
        else:
            self.label = f"smolvla ({source or f'a fresh expert on {base}'})"
        self.width, self.denoising_steps = network.config.max_action_dim, plan.manifest.denoising_steps
        periods = network.config.min_period, network.config.max_period
        self.embed_time = TimeEmbedding(network.model.action_in_proj.out_features, *periods)
        embedding = get_language_model(network).embed_tokens
        self._dtype = embedding.weight.dtype
        self.feature_size = 2 * embedding.embedding_dim + plan.state_size
        self.reduced_precision = self._dtype != torch.float32

    @torch.no_grad()
    def encode(self, observation: Observation) -> SmolVLAInputs | SmolVLAEmbeddings | SmolVLAPrefix:
        inputs = self._inputs(observation)
        if self._train == "full":
            return inputs
        embedded = self._embed(inputs)
        return embedded if self._train == "lora" else self._run_language(embedded)

    def condition(self, encoded: SmolVLAInputs | SmolVLAEmbeddings | SmolVLAPrefix) -> SmolVLAContext:
        if isinstance(encoded, SmolVLAInputs):
            encoded = self._embed(encoded)
        prefix = self._run_language(encoded) if isinstance(encoded, SmolVLAEmbeddings) else encoded
        token = embed_state(self.network, prefix.state)
        mask = functional.pad(prefix.mask, (0, 1), value=True)
        with self._autocast():
            _, caches = run_language(self.network, token, mask, (prefix.keys, prefix.values))
        return SmolVLAContext(prefix.state, prefix.anchor, mask, *expert_cache(self.network, caches), prefix.summary)

    def forward(self, context: SmolVLAContext, x: Tensor, time: Tensor) -> Tensor:
        return run_expert(self.network, context.mask, context.keys, context.values, x, self.embed_time(time))

    def features(self, context: SmolVLAContext) -> Tensor:
        return torch.cat([context.summary, context.state.clamp(-FEATURE_LIMIT, FEATURE_LIMIT)], dim=1)

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        images = self._normalise_images(
            [image[:, 0] for image in Frames.from_history([observation], self.conventions).images()]
        )
        keys = [key for key in self._plan.checkpoint.cameras if key in images]
        return {key: (each + 1) / 2 for key, each in zip(keys, self.network.prepare_images(images)[0], strict=False)}

    def _inputs(self, observation: Observation) -> SmolVLAInputs:
        frames = Frames.from_history([observation], self.conventions, self.device)
        words = self._state_and_prompt(observation, observation.instructions, self._text_length)
        return SmolVLAInputs(frames=frames, **words).to(self.device)

    def _embed(self, inputs: SmolVLAInputs) -> SmolVLAEmbeddings:
        images = self._normalise_images([image[:, 0] for image in inputs.frames.images()])
        with self._autocast():
            embeddings, mask = embed_prefix(self.network, images, inputs.tokens, inputs.mask)
        return SmolVLAEmbeddings(inputs.state, inputs.anchor, mask, embeddings.to(self._dtype), inputs.mask)

    def _run_language(self, embedded: SmolVLAEmbeddings) -> SmolVLAPrefix:
        mask = embedded.mask
        with self._autocast():
            outputs, caches = run_language(self.network, embedded.embeddings.float(), mask)
        keys, values = (torch.stack(part, dim=1).to(self._dtype) for part in zip(*caches, strict=True))
        masked = outputs.detach().float() * mask[..., None]
        totals = (part.sum(1) for part in masked.tensor_split([-embedded.text_mask.shape[1]], dim=1))
        summary = torch.cat([functional.layer_norm(total, total.shape[1:]) for total in totals], dim=1)
        return SmolVLAPrefix(embedded.state, embedded.anchor, mask, keys, values, summary)

    def _autocast(self) -> torch.autocast:
        """Autocast on CUDA only. On a CPU, `UpcastLinear` handles the 16-bit matrices."""
        return torch.autocast(self.device.type, torch.bfloat16, self.reduced_precision and self.device.type == "cuda")

    def _write_small_files(self, folder: Path, manifest: LeRobotManifest, entries: dict[str, Any]) -> None:
        super()._write_small_files(folder, manifest, entries)
        self._vlm.save(folder, self.processors.tokenizer)


@dataclass(frozen=True)
class ModelFiles:
    """The files from which a policy is built. A weight that neither file holds is random."""

    vlm: VLMFiles
    tokenizer: Path
    weights: WeightsFile | None
    vlm_weights: WeightsFile | None


def load_policy(
    plan: LeRobotPlan, sources: ModelFiles, train: str, lora_rank: int | None, device: torch.device
) -> SmolVLAPolicy:
    """Build the policy. LeRobot's own loader would fetch the whole VLM first, and build the expert in bfloat16."""
    checkpoint = plan.checkpoint
    processors = Processors(checkpoint, sources.tokenizer)
    network = build_network(
        checkpoint,
        SmolVLAConfig,
        lambda config: build_on_meta(config, sources.vlm.folder, processors.tokenizer),
    )
    vocabulary = get_language_model(network).embed_tokens.num_embeddings
    text_length, caveats = processors.fit_text(plan.spec, plan.state_size, vocabulary)

    backbone = get_backbone(network)
    freeze(backbone, choose_dtype(plan.manifest.precision, backbone, device), device)
    use_onednn_linear(network.model.vlm_with_expert.lm_expert, device)
    if train == "full":
        train_backbone(network)
    if sources.vlm_weights is not None:
        sources.vlm_weights.load_into(backbone, device)
    if sources.weights is None:
        fill_seeded(network, device)
    else:
        sources.weights.load_into(network, device)
    attach_lora(network, lora_targets(network), checkpoint.folder, train == "lora", lora_rank)

    plan = replace(plan, caveats=plan.caveats + caveats)
    return SmolVLAPolicy(network, processors, plan, sources.vlm, text_length, train).to(device).eval()
