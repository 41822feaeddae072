"""Everything that depends on LeRobot 0.7.1's insides: module paths, private names and one scoped patch."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from lerobot.policies.common.vla_utils import make_att_2d_masks, prepare_attention_masks_4d
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0.modeling_pi0 import PI0Policy
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor, nn

from vla_rl_policies.pi0.sizes import Sizes


def build_on_meta(config: Any, sizes: Sizes | None) -> PI0Policy:
    """LeRobot's policy without its text heads. The weights are float32 and have no storage yet."""
    plain = copy.deepcopy(config)
    plain.device, plain.dtype, plain.rtc_config = "meta", torch.float32, None
    plain.compile_model = plain.gradient_checkpointing = False
    plain.freeze_vision_encoder = plain.train_expert_only = False
    with torch.device("meta"), _resized(sizes):
        network = PI0Policy(plain)
    both = network.model.paligemma_with_expert
    both.paligemma.lm_head = both.gemma_expert.lm_head = None
    language, expert = both.paligemma.model.language_model, both.gemma_expert.model

    # No checkpoint stores these buffers. LeRobot rounds the rotary frequencies to the config's dtype,
    # so a checkpoint was trained with them rounded, whatever precision it runs in now.
    for decoder in (language, expert):
        decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(config.dtype)
        decoder.config._attn_implementation = "eager"  # the one that takes LeRobot's additive masks
    language.embed_tokens.embed_scale = torch.tensor(language.embed_tokens.scalar_embed_scale)
    patches = both.paligemma.model.vision_tower.embeddings
    patches.position_ids = torch.arange(patches.num_positions)[None]
    return network.eval()


def backbone(network: PI0Policy) -> nn.Module:
    """The vision tower, its projector and the language model."""
    return network.model.paligemma_with_expert.paligemma


def token_embedding(network: PI0Policy) -> nn.Embedding:
    return network.model.paligemma_with_expert.paligemma.model.language_model.embed_tokens


def set_vision_autocast(network: PI0Policy, dtype: torch.dtype) -> None:
    """On CUDA, LeRobot runs the vision tower under autocast when this says bfloat16."""
    network.model.paligemma_with_expert.precision = dtype


def run_prefix(network: PI0Policy, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Outputs `[B, T, width]`, mask `[B, T]`, keys and values `[B, layers, heads, T, head size]`.

    The T tokens are the patches of the cameras in `batch`, then the text. LeRobot appends masked blanks
    for the other cameras; they take no attention and no position, so leaving them out changes nothing.
    """
    present = sum(key in batch for key in network.config.image_features)
    images, image_masks = (part[:present] for part in network._preprocess_images(batch))
    text = (batch[key].to(images[0].device) for key in (OBS_LANGUAGE_TOKENS, OBS_LANGUAGE_ATTENTION_MASK))
    embeddings, mask, blocks = network.model.embed_prefix(images, image_masks, *text)
    (outputs, _), cache = network.model.paligemma_with_expert(
        attention_mask=prepare_attention_masks_4d(make_att_2d_masks(mask, blocks)),
        position_ids=mask.cumsum(1) - 1,
        inputs_embeds=[embeddings, None],
        use_cache=True,
    )
    dtype = token_embedding(network).weight.dtype
    keys = torch.stack([layer.keys.to(dtype) for layer in cache.layers], dim=1)
    values = torch.stack([layer.values.to(dtype) for layer in cache.layers], dim=1)
    return outputs, mask, keys, values


def run_expert(
    network: PI0Policy, state: Tensor, mask: Tensor, keys: Tensor, values: Tensor, x: Tensor, time: Tensor
) -> Tensor:
    # `denoise_step` copies (keys, values, sliding window) triples into a cache of its own.
    layers = ((k.float(), v.float(), None) for k, v in zip(keys.unbind(1), values.unbind(1), strict=True))
    return network.model.denoise_step(state, mask, layers, x, time)


@contextmanager
def _resized(sizes: Sizes | None) -> Iterator[None]:
    """LeRobot writes its sizes into the constructors, so they are changed on the way to transformers."""
    if sizes is None:
        yield
        return
    make_backbone = modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma

    def decoder_sizes(variant: str) -> Any:
        width = sizes.language_width if variant == "gemma_2b" else sizes.expert_width
        # LeRobot's joint attention assumes 8 heads.
        return modeling_pi0.GemmaConfig(width, sizes.depth, 2 * width, 8, 1, sizes.head_size)

    def small_backbone(config: Any) -> Any:
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size = sizes.vision_width, 2 * sizes.vision_width
        vision.num_hidden_layers, vision.num_attention_heads = sizes.vision_depth, 2
        vision.projection_dim = sizes.language_width
        config.text_config.vocab_size = sizes.vocabulary
        return make_backbone(config=config)

    with mock.patch.multiple(
        modeling_pi0,
        get_gemma_config=decoder_sizes,
        PaliGemmaForConditionalGenerationWithPiGemma=small_backbone,
    ):
        yield
