"""π0's two transformers on LeRobot 0.7.1's modules: PaliGemma over the prefix, and the expert over the actions.

LeRobot's own loops copy and expand the keys and values in every denoising step, and return none under gradient
checkpointing, so they are replaced here. This module holds π0's uses of LeRobot's private names, and one scoped patch.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.policy import Batch
from vla_rl_policies.attention import AttentionBias, RotaryEmbedding, attend, attend_to_prefix, repeat_rows
from vla_rl_policies.lerobot.network import checkpointed
from vla_rl_policies.pi0.checkpoint import PiSizes

CONFIGS = {"pi0": PI0Config, "pi05": PI05Config}

_OLD_BORDER = -3.0  # around a frame that is not square, up to LeRobot 0.4.4; since then it is black, or -1
_NETWORKS = {"pi0": (modeling_pi0, modeling_pi0.PI0Policy), "pi05": (modeling_pi05, modeling_pi05.PI05Policy)}


@dataclass(frozen=True)
class PiContext(Batch):
    """The backbone's output for a prefix of T tokens: the patches of each camera that has frames, then the text."""

    keys: Tensor  # [B, layers, heads, T, head size], kept in the backbone's dtype, and float32 for the expert
    values: Tensor  # likewise
    mask: Tensor  # [B, T]: false on text padding
    summary: Tensor  # [B, 2 * backbone width]: the mean output over the patches, and over the text
    state: Tensor
    anchor: Tensor


def build_on_meta(config: Any, sizes: PiSizes | None) -> Any:
    """Build LeRobot's policy without its text heads, in float32 on the meta device. `sizes` shrinks it."""
    plain = copy.deepcopy(config)
    plain.device, plain.dtype, plain.rtc_config = "meta", torch.float32, None
    plain.compile_model = plain.gradient_checkpointing = False
    plain.freeze_vision_encoder = plain.train_expert_only = False
    module, network_class = _NETWORKS[config.type]
    with torch.device("meta"), patched_sizes(module, sizes):
        network = network_class(plain)
    both = network.model.paligemma_with_expert
    both.paligemma.lm_head = both.gemma_expert.lm_head = None
    language, expert = both.paligemma.model.language_model, both.gemma_expert.model

    # No checkpoint stores these buffers. LeRobot rounds the rotary frequencies to the config's dtype,
    # so a checkpoint was trained with them rounded, whatever precision it runs in now.
    for decoder in (language, expert):
        decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(config.dtype)
    language.embed_tokens.embed_scale = torch.tensor(language.embed_tokens.scalar_embed_scale)
    patches = both.paligemma.model.vision_tower.embeddings
    patches.position_ids = torch.arange(patches.num_positions)[None]
    return network.eval()


def run_prefix(
    backbone: Any, images: list[Tensor], tokens: Tensor, text_mask: Tensor, compute_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return PaliGemma's outputs `[B, T, width]`, mask `[B, T]`, keys and values `[B, layers, heads, T, head size]`.

    The T tokens are the patches of each of the `images`, then the text. All of them attend to each other.
    """
    tower, language = backbone.vision_tower, backbone.language_model
    patches = tower.embeddings(torch.cat(images))
    for layer in tower.encoder.layers:
        patches = checkpointed(layer, patches, None)
    patches = backbone.multi_modal_projector(tower.post_layernorm(patches))
    parts = (*patches.chunk(len(images)), language.embed_tokens(tokens))
    hidden = torch.cat([part.to(compute_dtype) for part in parts], dim=1)

    mask = torch.cat([text_mask.new_ones(len(hidden), hidden.shape[1] - tokens.shape[1]), text_mask], dim=1)
    rotation = _rotation(language, mask.cumsum(1) - 1, compute_dtype)
    cache_dtype = language.embed_tokens.weight.dtype
    keys, values = [], []
    for layer in language.layers:
        hidden, key, value = checkpointed(_prefix_layer, layer, hidden, mask, rotation)
        keys.append(key.to(cache_dtype))
        values.append(value.to(cache_dtype))
    return _norm(language.norm, hidden.detach())[0], mask, torch.stack(keys, dim=1), torch.stack(values, dim=1)


def run_expert(model: Any, context: PiContext, x: Tensor, time: Tensor) -> Tensor:
    """Return the velocity at `x` `[N, H, W]` and the embedded `time` `[N, width]`, for N / B samples per context."""
    expert, samples = model.paligemma_with_expert.gemma_expert.model, len(x) // len(context)
    hidden, condition = _embed_suffix(model, repeat_rows(context.state, samples), x, time)
    positions = torch.arange(hidden.shape[1], device=x.device)
    rotation = _rotation(expert, repeat_rows(context.mask.sum(1, keepdim=True), samples) + positions)
    is_action = positions >= hidden.shape[1] - x.shape[1]  # π0's first token is the state, which sees no action
    heads = expert.config.num_attention_heads, expert.config.num_key_value_heads
    bias = AttentionBias.from_masks(context.mask, is_action[:, None] >= is_action, *heads)

    for layer, keys, values in zip(expert.layers, context.keys.unbind(1), context.values.unbind(1), strict=True):
        normed, gate = _norm(layer.input_layernorm, hidden, condition)
        query, key, value = _project(layer.self_attn, normed, rotation)
        attended = attend_to_prefix(query, (keys.float(), values.float()), (key, value), bias)
        hidden = _add(hidden, layer.self_attn.o_proj(attended), gate)
        normed, gate = _norm(layer.post_attention_layernorm, hidden, condition)
        hidden = _add(hidden, layer.mlp(normed), gate)
    return model.action_out_proj(_norm(expert.norm, hidden[:, -x.shape[1] :], condition)[0])


def prepare_images(network: Any, frames: dict[str, Tensor], old_lerobot: bool) -> list[Tensor]:
    """Resize each camera's frames `[B, 3, H, W]`, and scale them from [0, 1] to [-1, 1].

    LeRobot appends masked blank images for cameras without frames. Those get no attention and take no position, so
    leaving them out changes nothing.
    """
    images = network._preprocess_images(frames)[0][: len(frames)]
    if not old_lerobot:
        return images
    white = network._preprocess_images({key: torch.ones_like(each[:1]) for key, each in frames.items()})[0]
    return [image.masked_fill(frame < 0, _OLD_BORDER) for image, frame in zip(images, white, strict=False)]


def get_backbone(network: Any) -> Any:
    """PaliGemma, with its `vision_tower`, `multi_modal_projector` and `language_model`."""
    return network.model.paligemma_with_expert.paligemma.model


def token_embedding(network: Any) -> nn.Embedding:
    return get_backbone(network).language_model.embed_tokens


def unused_modules(network: Any) -> list[nn.Module]:
    """The modules after the last layer's keys and values. No action depends on them, so they get no gradient."""
    language = get_backbone(network).language_model
    last = language.layers[-1]
    return [last.self_attn.q_proj, last.self_attn.o_proj, last.post_attention_layernorm, last.mlp, language.norm]


def cast_inputs(backbone: Any, dtype: torch.dtype) -> None:
    """Let the vision tower's 16-bit matrices take its float32 activations, as LeRobot's autocast does."""
    for part in (backbone.vision_tower, backbone.multi_modal_projector):
        for module in part.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype),))


@contextmanager
def patched_sizes(module: Any, sizes: PiSizes | None) -> Iterator[None]:
    """Patch LeRobot's `module` to build a model of these `sizes`, since its constructors hard-code the full ones."""
    if sizes is None:
        yield
        return
    real_sizes, make_backbone = module.get_gemma_config, module.PaliGemmaForConditionalGenerationWithPiGemma

    def decoder_sizes(variant: str) -> Any:
        decoder = real_sizes(variant)  # its 8 heads stay: LeRobot's joint attention assumes them
        decoder.depth, decoder.head_dim = sizes.depth, sizes.head_size
        if width := sizes.language_width if variant == "gemma_2b" else sizes.expert_width:
            decoder.width, decoder.mlp_dim = width, 2 * width
        return decoder

    def small_backbone(config: Any) -> Any:
        vision = config.vision_config
        vision.num_hidden_layers, vision.projection_dim = sizes.vision_depth, config.text_config.hidden_size
        if width := sizes.vision_width:
            vision.hidden_size, vision.intermediate_size, vision.num_attention_heads = width, 2 * width, 2
        config.text_config.vocab_size = sizes.vocabulary
        return make_backbone(config=config)

    with mock.patch.multiple(
        module, get_gemma_config=decoder_sizes, PaliGemmaForConditionalGenerationWithPiGemma=small_backbone
    ):
        yield


def _prefix_layer(layer: Any, hidden: Tensor, mask: Tensor, rotation: RotaryEmbedding) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _project(layer.self_attn, _norm(layer.input_layernorm, hidden)[0], rotation)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    hidden = hidden + layer.self_attn.o_proj(attend(query, key, value, mask))
    normed, mlp = _norm(layer.post_attention_layernorm, hidden)[0], layer.mlp
    if torch.is_grad_enabled() or any(weight.requires_grad for weight in mlp.parameters()):  # FSDP may hook its call
        return hidden + mlp(normed), key, value
    # These are the largest activations of all, so in-place operations use two buffers, not four.
    gate = torch.ops.aten.gelu_(mlp.gate_proj(normed), approximate="tanh")
    return hidden + mlp.down_proj(gate.mul_(mlp.up_proj(normed))), key, value


def _embed_suffix(model: Any, state: Tensor, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the expert's tokens and its norms' condition. π0.5 gives the time to the norms, and π0 to each action."""
    actions = model.action_in_proj(x)
    if hasattr(model, "time_mlp_in"):
        return actions, functional.silu(model.time_mlp_out(functional.silu(model.time_mlp_in(time))))
    actions = torch.cat([actions, time[:, None].expand_as(actions)], dim=2)
    actions = model.action_time_mlp_out(functional.silu(model.action_time_mlp_in(actions)))
    state = model.state_proj(functional.pad(state.float(), (0, model.state_proj.in_features - state.shape[1])))
    return torch.cat([state[:, None], actions], dim=1), None


def _rotation(decoder: Any, positions: Tensor, dtype: torch.dtype = torch.float32) -> RotaryEmbedding:
    return RotaryEmbedding.from_angles(positions[..., None] * decoder.rotary_emb.inv_freq.float(), dtype)


def _project(attention: Any, normed: Tensor, rotation: RotaryEmbedding) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated queries and keys, and the values, each `[B, T, heads, head size]`."""
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (project(normed).unflatten(2, (-1, attention.head_dim)) for project in projections)
    return rotation.rotate(query), rotation.rotate(key), value


def _norm(norm: Any, hidden: Tensor, condition: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Gemma's RMS norm, in float32. With a `condition` it is adaptive, and also gives the residual's gate."""
    width = hidden.shape[2:]
    if condition is None:
        return functional.rms_norm(hidden.float(), width, 1 + norm.weight, norm.eps).to(hidden.dtype), None
    scale, shift, gate = norm.dense(condition)[:, None].chunk(3, dim=2)
    return torch.addcmul(shift, functional.rms_norm(hidden, width, eps=norm.eps), 1 + scale), gate


def _add(hidden: Tensor, change: Tensor, gate: Tensor | None) -> Tensor:
    return hidden + change if gate is None else torch.addcmul(hidden, change, gate)
