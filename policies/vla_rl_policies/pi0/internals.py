"""Building LeRobot 0.7.1's networks: module paths, private names and one scoped patch."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from torch import Tensor, nn

from vla_rl_policies.pi0.sizes import Sizes

CONFIGS = {"pi0": PI0Config, "pi05": PI05Config}

_OLD_BORDER = -3.0  # around a frame that is not square, up to LeRobot 0.4.4; since then it is black, or -1
_NETWORKS = {"pi0": (modeling_pi0, modeling_pi0.PI0Policy), "pi05": (modeling_pi05, modeling_pi05.PI05Policy)}


def build_on_meta(config: Any, sizes: Sizes | None) -> Any:
    """LeRobot's policy without its text heads. The weights are float32 and have no storage yet."""
    plain = copy.deepcopy(config)
    plain.device, plain.dtype, plain.rtc_config = "meta", torch.float32, None
    plain.compile_model = plain.gradient_checkpointing = False
    plain.freeze_vision_encoder = plain.train_expert_only = False
    module, network_class = _NETWORKS[config.type]
    with torch.device("meta"), _resized(module, sizes):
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


def backbone(network: Any) -> Any:
    """The `vision_tower`, its `multi_modal_projector` and the `language_model`."""
    return network.model.paligemma_with_expert.paligemma.model


def token_embedding(network: Any) -> nn.Embedding:
    return backbone(network).language_model.embed_tokens


def beyond_the_cache(network: Any) -> list[nn.Module]:
    """What comes after the last keys and values. No action depends on it, so it can get no gradient."""
    language = backbone(network).language_model
    last = language.layers[-1]
    return [last.self_attn.q_proj, last.self_attn.o_proj, last.post_attention_layernorm, last.mlp, language.norm]


def prepare_images(network: Any, frames: dict[str, Tensor], old_lerobot: bool) -> list[Tensor]:
    """Resized and in [-1, 1]. LeRobot appends masked blanks for the cameras without frames.

    Those take no attention and no position, so leaving them out changes nothing.
    """
    images = network._preprocess_images(frames)[0][: len(frames)]
    if not old_lerobot:
        return images
    white = network._preprocess_images({key: torch.ones_like(each[:1]) for key, each in frames.items()})[0]
    return [image.masked_fill(frame < 0, _OLD_BORDER) for image, frame in zip(images, white, strict=False)]


@contextmanager
def _resized(module: Any, sizes: Sizes | None) -> Iterator[None]:
    """LeRobot writes its sizes into the constructors, so they are changed on the way to transformers."""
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
