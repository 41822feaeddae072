"""PaliGemma over the frames and the prompt, one layer at a time.

The libraries' own gradient checkpointing needs training mode, and then returns no keys and values.
"""

from typing import Any

import torch
from lerobot.policies.common.vla_utils import prepare_attention_masks_4d
from torch import Tensor, nn

from vla_rl_policies.lerobot.recompute import recomputed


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
    attention = prepare_attention_masks_4d(mask[:, None, :])
    rotation = language.rotary_emb(hidden, mask.cumsum(1) - 1)
    stored, keys, values = language.embed_tokens.weight.dtype, [], []
    for layer in language.layers:
        hidden, key, value = recomputed(_decoder_layer, layer, hidden, attention, rotation)
        keys.append(key.to(stored))
        values.append(value.to(stored))
    return language.norm(hidden.detach())[0], mask, torch.stack(keys, dim=1), torch.stack(values, dim=1)


def cast_inputs(backbone: Any, dtype: torch.dtype) -> None:
    """Let the vision tower's 16-bit matrices take its float32 activations, as LeRobot's autocast does."""
    for part in (backbone.vision_tower, backbone.multi_modal_projector):
        for module in part.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype),))


class _Recorder:
    """Stands in for a cache. A real one would grow a second time when its layer is recomputed."""

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        self.seen = keys, values
        return self.seen


def _decoder_layer(layer: nn.Module, hidden: Tensor, attention: Tensor, rotation: Any) -> tuple[Tensor, ...]:
    cache = _Recorder()
    hidden = layer(hidden, attention_mask=attention, past_key_values=cache, position_embeddings=rotation)
    return hidden, *cache.seen
