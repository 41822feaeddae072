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

from vla_rl_policies.lerobot.pipeline import STATE
from vla_rl_policies.lerobot.recompute import recompute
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


def _heard(network: SmolVLAPolicy) -> dict[str, nn.Module]:
    """By their names among the language model's layers, the parts that lead to keys and values of the expert's."""
    both, layers = network.model.vlm_with_expert, language(network).layers
    last = both.num_vlm_layers - both.num_vlm_layers // both.num_expert_layers
    names = [*map(str, range(last)), *(f"{last}.{part}" for part in _KEYS_AND_VALUES)]
    return {name: layers.get_submodule(name) for name in names}
