"""Everything that depends on the insides of LeRobot 0.7.1's SmolVLA: module paths and one scoped patch."""

import copy
import io
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from lerobot.policies.smolvla import smolvlm_with_expert
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache

from vla_rl_policies.lerobot.pipeline import STATE
from vla_rl_policies.lerobot.recompute import recompute, recomputed
from vla_rl_policies.smolvla.vlm import IMAGE_MARKS

_KEYS_AND_VALUES = ("input_layernorm", "self_attn.k_proj", "self_attn.v_proj")


def build_on_meta(config: Any, vlm: Path, tokenizer: Any) -> SmolVLAPolicy:
    """LeRobot's policy, all of it trainable. The weights are float32 and have no storage yet."""
    plain = copy.deepcopy(config)
    plain.vlm_model_name, plain.load_vlm_weights = str(vlm), False
    plain.rtc_config, plain.compile_model, plain.use_cache = None, False, True
    plain.train_expert_only, plain.prefix_length = True, 0  # the padding to a `prefix_length` is masked
    # LeRobot loads the VLM's whole processor for two token ids, and here they would end up on the meta device.
    processor = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=0, global_image_token_id=0))
    loader = SimpleNamespace(from_pretrained=lambda *_, **__: processor)
    with (
        torch.device("meta"),
        mock.patch.object(smolvlm_with_expert, "AutoProcessor", loader),
        redirect_stdout(io.StringIO()),
    ):
        network = SmolVLAPolicy(plain)
    if plain.add_image_special_tokens:
        marks = torch.tensor(tokenizer.convert_tokens_to_ids(list(IMAGE_MARKS.values())))
        network.model.global_image_start_token, network.model.image_end_token = marks, marks[:1]
    # LeRobot rotates by a function of its own, and no checkpoint stores these buffers.
    language(network).rotary_emb = network.model.vlm_with_expert.lm_expert.rotary_emb = None
    return network.float().requires_grad_(True).eval()


def backbone(network: SmolVLAPolicy) -> Any:
    """SmolVLM2: the vision tower, its connector, the language model and a text head that nothing reads."""
    return network.model.vlm_with_expert.vlm


def language(network: SmolVLAPolicy) -> Any:
    return backbone(network).model.text_model


def train_backbone(network: SmolVLAPolicy) -> None:
    """Unfreeze all of it that an action depends on."""
    vlm = backbone(network).model
    for module in (vlm.vision_model, vlm.connector, vlm.text_model.embed_tokens, *_heard(network).values()):
        module.requires_grad_(True)
    recompute(vlm.vision_model.encoder.layers)


def lora_targets(network: SmolVLAPolicy) -> str:
    """A regex for the language model's matrices that an action depends on."""
    names = (
        name
        for prefix, part in _heard(network).items()
        for name, module in part.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear)
    )
    return rf".*\.text_model\.layers\.({'|'.join(names)})"


def embed(network: SmolVLAPolicy, images: dict[str, Tensor], tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Embeddings `[B, T, width]` and their mask `[B, T]`: the cameras in `images`, then the text.

    LeRobot appends masked blanks for empty cameras. They take no attention and no position, so they are left
    out, unless the marks around each image, which it does not mask, have to be there.
    """
    pixels, pixel_masks = network.prepare_images(images)
    kept = None if network.config.add_image_special_tokens else len(images)
    no_state = pixels[0].new_zeros(len(tokens), network.config.max_state_dim)
    embeddings, mask, _ = network.model.embed_prefix(pixels[:kept], pixel_masks[:kept], tokens, mask, no_state)
    return embeddings[:, :-1].float(), mask[:, :-1]


def embed_state(network: SmolVLAPolicy, state: Tensor) -> Tensor:
    """The one token `[B, 1, width]` of a normalised state."""
    return network.model.state_proj(network.prepare_state({STATE: state}))[:, None]


def run_language(
    network: SmolVLAPolicy, hidden: Tensor, mask: Tensor, past: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs `[B, T, width]`, keys and values `[B, layers, heads, T, head size]` of T tokens that see each other.

    They also see the keys and values of `past`, which `mask` covers first. LeRobot's own loop over the layers
    can neither continue a prefix nor recompute activations.
    """
    positions = (mask.cumsum(1) - 1)[:, -hidden.shape[1] :]
    keys, values = [], []
    for index, layer in enumerate(language(network).layers):
        before = None if past is None else (past[0][:, index], past[1][:, index])
        hidden, key, value = recomputed(_run_layer, layer, hidden, positions, mask, before)
        keys.append(key)
        values.append(value)
    return language(network).norm(hidden), torch.stack(keys, dim=1), torch.stack(values, dim=1)


def run_expert(network: SmolVLAPolicy, mask: Tensor, keys: Tensor, values: Tensor, x: Tensor, time: Tensor) -> Tensor:
    # `denoise_step` writes into its cache and leaves its graph there, so each call gets a new one.
    cache = DynamicCache()
    for index, (key, value) in enumerate(zip(keys.unbind(1), values.unbind(1), strict=True)):
        cache.update(key, value, index)
    return network.model.denoise_step(mask, cache, x, time)


def _run_layer(
    layer: Any, hidden: Tensor, positions: Tensor, mask: Tensor, past: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor, Tensor]:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    query, key, value = (project(normed).unflatten(2, (-1, attention.head_dim)) for project in projections)
    query, key = (smolvlm_with_expert.apply_rope(each, positions) for each in (query, key))
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    keys, values = (key, value) if past is None else (torch.cat([past[0], key], 2), torch.cat([past[1], value], 2))
    heard = functional.scaled_dot_product_attention(query, keys, values, mask[:, None, None], enable_gqa=True)
    hidden = hidden + attention.o_proj(heard.transpose(1, 2).flatten(2))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden)), key, value


def _heard(network: SmolVLAPolicy) -> dict[str, nn.Module]:
    """By their names among the language model's layers, the parts that lead to keys and values of the expert's."""
    both, layers = network.model.vlm_with_expert, language(network).layers
    last = both.num_vlm_layers - both.num_vlm_layers // both.num_expert_layers
    names = [*map(str, range(last)), *(f"{last}.{part}" for part in _KEYS_AND_VALUES)]
    return {name: layers.get_submodule(name) for name in names}
