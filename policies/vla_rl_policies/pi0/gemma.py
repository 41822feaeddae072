"""π0's two transformers, run on LeRobot's modules: PaliGemma over the prefix, and the expert over the actions.

LeRobot's own loops copy and expand the keys and values in every denoising step, and return none where activations
are recomputed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl_policies.attention import Rotation, Visibility, attend, attend_to_prefix, repeat_rows
from vla_rl_policies.lerobot.recompute import recomputed
from vla_rl_policies.pi0.context import PiContext


def run_prefix(
    backbone: Any, images: list[Tensor], tokens: Tensor, text_mask: Tensor, arithmetic: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Outputs `[B, T, width]`, mask `[B, T]`, keys and values `[B, layers, heads, T, head size]`.

    The T tokens are the patches of each of the `images`, then the text. All of them see each other.
    """
    tower, language = backbone.vision_tower, backbone.language_model
    patches = tower.embeddings(torch.cat(images))
    for layer in tower.encoder.layers:
        patches = recomputed(layer, patches, None)
    patches = backbone.multi_modal_projector(tower.post_layernorm(patches))
    parts = (*patches.chunk(len(images)), language.embed_tokens(tokens))
    hidden = torch.cat([part.to(arithmetic) for part in parts], dim=1)

    mask = torch.cat([text_mask.new_ones(len(hidden), hidden.shape[1] - tokens.shape[1]), text_mask], dim=1)
    rotation = _rotation(language, mask.cumsum(1) - 1, arithmetic)
    stored, keys, values = language.embed_tokens.weight.dtype, [], []
    for layer in language.layers:
        hidden, key, value = recomputed(_prefix_layer, layer, hidden, mask, rotation)
        keys.append(key.to(stored))
        values.append(value.to(stored))
    return _norm(language.norm, hidden.detach())[0], mask, torch.stack(keys, dim=1), torch.stack(values, dim=1)


def run_expert(model: Any, context: PiContext, x: Tensor, time: Tensor) -> Tensor:
    """The velocity at `x` `[N, H, W]` and the embedded `time` `[N, width]`, for N / B samples of each context."""
    expert, samples = model.paligemma_with_expert.gemma_expert.model, len(x) // len(context)
    hidden, condition = _embed_suffix(model, repeat_rows(context.state, samples), x, time)
    places = torch.arange(hidden.shape[1], device=x.device)
    rotation = _rotation(expert, repeat_rows(context.mask.sum(1, keepdim=True), samples) + places)
    is_action = places >= hidden.shape[1] - x.shape[1]  # π0's first token is the state, which sees no action
    heads = expert.config.num_attention_heads, expert.config.num_key_value_heads
    visible = Visibility.of(context.mask, is_action[:, None] >= is_action, *heads)

    for layer, keys, values in zip(expert.layers, context.keys.unbind(1), context.values.unbind(1), strict=True):
        normed, gate = _norm(layer.input_layernorm, hidden, condition)
        query, key, value = _project(layer.self_attn, normed, rotation)
        heard = attend_to_prefix(query, (keys.float(), values.float()), (key, value), visible)
        hidden = _add(hidden, layer.self_attn.o_proj(heard), gate)
        normed, gate = _norm(layer.post_attention_layernorm, hidden, condition)
        hidden = _add(hidden, layer.mlp(normed), gate)
    return model.action_out_proj(_norm(expert.norm, hidden[:, -x.shape[1] :], condition)[0])


def cast_inputs(backbone: Any, dtype: torch.dtype) -> None:
    """Let the vision tower's 16-bit matrices take its float32 activations, as LeRobot's autocast does."""
    for part in (backbone.vision_tower, backbone.multi_modal_projector):
        for module in part.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype),))


def _prefix_layer(layer: Any, hidden: Tensor, mask: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = _project(layer.self_attn, _norm(layer.input_layernorm, hidden)[0], rotation)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    hidden = hidden + layer.self_attn.o_proj(attend(query, key, value, mask))
    normed, mlp = _norm(layer.post_attention_layernorm, hidden)[0], layer.mlp
    if torch.is_grad_enabled() or any(weight.requires_grad for weight in mlp.parameters()):  # FSDP may hook its call
        return hidden + mlp(normed), key, value
    # These are the largest activations of all, so two buffers stand in for four.
    gate = torch.ops.aten.gelu_(mlp.gate_proj(normed), approximate="tanh")
    return hidden + mlp.down_proj(gate.mul_(mlp.up_proj(normed))), key, value


def _embed_suffix(model: Any, state: Tensor, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor | None]:
    """The expert's tokens, and what modulates its norms. π0.5 tells the time to the norms, and π0 to each action."""
    actions = model.action_in_proj(x)
    if hasattr(model, "time_mlp_in"):
        return actions, functional.silu(model.time_mlp_out(functional.silu(model.time_mlp_in(time))))
    actions = torch.cat([actions, time[:, None].expand_as(actions)], dim=2)
    actions = model.action_time_mlp_out(functional.silu(model.action_time_mlp_in(actions)))
    state = model.state_proj(functional.pad(state.float(), (0, model.state_proj.in_features - state.shape[1])))
    return torch.cat([state[:, None], actions], dim=1), None


def _rotation(decoder: Any, positions: Tensor, dtype: torch.dtype = torch.float32) -> Rotation:
    return Rotation.by(positions[..., None] * decoder.rotary_emb.inv_freq.float(), dtype)


def _project(attention: Any, normed: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values `[B, T, heads, head size]`."""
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
