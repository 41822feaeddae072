"""SmolVLA behind the policy contract.

    Inputs -vision tower-> Embedded -language model-> Prefix -the state's token-> Context

`encode` takes the steps that are frozen, and `condition` the rest. The last is always trained: the state's token
sees pictures and text, and they do not see it, so their keys and values can be kept while its projection learns.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, FlowPolicy
from vla_rl_policies.attention import TimeEmbedding
from vla_rl_policies.lerobot.checkpoint import Manifest
from vla_rl_policies.lerobot.config import Plan
from vla_rl_policies.lerobot.frames import Frames
from vla_rl_policies.lerobot.policy import FEATURE_LIMIT, LeRobotPolicy
from vla_rl_policies.lerobot.processors import Processors
from vla_rl_policies.smolvla import internals
from vla_rl_policies.smolvla.transformer import expert_cache, run_expert, run_language
from vla_rl_policies.smolvla.vlm import COPY, VLM


@dataclass(frozen=True)
class Seen(Batch):
    state: Tensor  # [B, S], normalised
    anchor: Tensor  # [B, S], as observed
    mask: Tensor  # [B, T] over the tokens so far: false on text padding


@dataclass(frozen=True)
class Inputs(Seen):
    tokens: Tensor  # [B, T]: the text, padded to the longest instruction
    frames: Frames


@dataclass(frozen=True)
class Embedded(Seen):
    embeddings: Tensor  # [B, T, width]: the patches of each camera that has frames, then the text
    text_mask: Tensor  # [B, text length]: the end of `mask`


@dataclass(frozen=True)
class Prefix(Seen):
    keys: Tensor  # [B, layers, heads, T, head size], in the backbone's dtype
    values: Tensor  # likewise
    summary: Tensor  # [B, 2 * width]: the mean output over the patches, and over the text


@dataclass(frozen=True)
class Context(Prefix):
    """A `Prefix` whose last token is the state, with the float32 keys and values of each of the expert's layers."""


class SmolVLAPolicy(LeRobotPolicy, FlowPolicy):
    """The first layers of a SmolVLM2, and the action expert that attends to their keys and values."""

    capturable = shares_contexts = resizes_frames = True

    def __init__(
        self, network: Any, processors: Processors, plan: Plan, vlm: VLM, text_length: int, train: str
    ) -> None:
        super().__init__(network, processors, plan)
        self._vlm, self._text_length, self._train = vlm, text_length, train
        source, base = plan.checkpoint.source, plan.checkpoint.config.get("vlm_model_name")
        tiny = base == COPY
        self.label = (
            f"smolvla{'_tiny' * tiny} ({source or ('random weights' if tiny else f'a fresh expert on {base}')})"
        )
        self.width, self.denoising_steps = network.config.max_action_dim, plan.manifest.denoising_steps
        periods = network.config.min_period, network.config.max_period
        self.embed_time = TimeEmbedding(network.model.action_in_proj.out_features, *periods)
        embedding = internals.language(network).embed_tokens
        self._dtype = embedding.weight.dtype
        self.feature_size = 2 * embedding.embedding_dim + plan.state_size
        self.reduced_precision = self._dtype != torch.float32

    @torch.no_grad()
    def encode(self, observation: Observation) -> Inputs | Embedded | Prefix:
        inputs = self._inputs(observation)
        if self._train == "full":
            return inputs
        embedded = self._embed(inputs)
        return embedded if self._train == "lora" else self._read(embedded)

    def condition(self, encoded: Inputs | Embedded | Prefix) -> Context:
        if isinstance(encoded, Inputs):
            encoded = self._embed(encoded)
        prefix = self._read(encoded) if isinstance(encoded, Embedded) else encoded
        token, mask = internals.embed_state(self.network, prefix.state), functional.pad(prefix.mask, (0, 1), value=True)
        with self._autocast():
            _, by_layer = run_language(self.network, token, mask, (prefix.keys, prefix.values))
        return Context(prefix.state, prefix.anchor, mask, *expert_cache(self.network, by_layer), prefix.summary)

    def forward(self, context: Context, x: Tensor, time: Tensor) -> Tensor:
        return run_expert(self.network, context.mask, context.keys, context.values, x, self.embed_time(time))

    def features(self, context: Context) -> Tensor:
        return torch.cat([context.summary, context.state.clamp(-FEATURE_LIMIT, FEATURE_LIMIT)], dim=1)

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        images = self._normalised([image[:, 0] for image in Frames.of([observation], self.conventions).images()])
        keys = [key for key in self._plan.checkpoint.cameras if key in images]
        return {key: (each + 1) / 2 for key, each in zip(keys, self.network.prepare_images(images)[0], strict=False)}

    def _inputs(self, observation: Observation) -> Inputs:
        frames = Frames.of([observation], self.conventions, self.device)
        words = self._state_and_prompt(observation, observation.instructions, self._text_length)
        return Inputs(frames=frames, **words).to(self.device)

    def _embed(self, inputs: Inputs) -> Embedded:
        images = self._normalised([image[:, 0] for image in inputs.frames.images()])
        with self._autocast():
            embeddings, mask = internals.embed(self.network, images, inputs.tokens, inputs.mask)
        return Embedded(inputs.state, inputs.anchor, mask, embeddings.to(self._dtype), inputs.mask)

    def _read(self, embedded: Embedded) -> Prefix:
        mask = embedded.mask
        with self._autocast():
            outputs, by_layer = run_language(self.network, embedded.embeddings.float(), mask)
        keys, values = (torch.stack(part, dim=1).to(self._dtype) for part in zip(*by_layer, strict=True))
        heard = outputs.detach().float() * mask[..., None]
        totals = (part.sum(1) for part in heard.tensor_split([-embedded.text_mask.shape[1]], dim=1))
        summary = torch.cat([functional.layer_norm(total, total.shape[1:]) for total in totals], dim=1)
        return Prefix(embedded.state, embedded.anchor, mask, keys, values, summary)

    def _autocast(self) -> torch.autocast:
        """On a CPU, 16-bit matrices upcast themselves instead."""
        return torch.autocast(self.device.type, torch.bfloat16, self.reduced_precision and self.device.type == "cuda")

    def _write_small_files(self, folder: Path, manifest: Manifest, entries: dict[str, Any]) -> None:
        super()._write_small_files(folder, manifest, entries)
        self._vlm.save(folder, self.processors.tokenizer)
