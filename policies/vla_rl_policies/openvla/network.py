"""OpenVLA's modules under their published names: two vision towers, a projector, Llama, and OFT's L1 head."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from vla_rl.contracts import InputError
from vla_rl.storage import check_shapes, damaged, read_tensors, replacing, write_tensors
from vla_rl_policies.attention import AttentionBias, attend_to_prefix
from vla_rl_policies.openvla.checkpoint import TOWERS, OpenVLAArchitecture

LORA_TARGETS = r"language_model\.model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"

_CHECKPOINTING_FROM = 10_000_000  # with fewer weights, gradient checkpointing costs time and saves little memory

ATTENTION = "vla_rl"
"""The name under which `_attend` is registered as Llama's `attn_implementation`."""

KVCache = list[tuple[Tensor, Tensor]]
"""By layer, the keys and values `[B, heads, T, head size]` of a run of tokens."""


class OpenVLANetwork(nn.Module):
    """The backbone. With `half_precision`, matrix products run in bfloat16 on CUDA; residual streams stay float32."""

    half_precision = False
    colour_statistics: Tensor  # [towers, 2, 3, 1, 1]: the mean and deviation that each tower expects

    def __init__(self, architecture: OpenVLAArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        sizes: dict[str, Any] = {"img_size": architecture.image_size, **architecture.tower_sizes}
        self.towers: list[Any] = [timm.create_model(name, num_classes=0, **sizes) for name in TOWERS]
        self.vision_backbone = nn.ModuleDict(dict(zip(("featurizer", "fused_featurizer"), self.towers, strict=True)))
        # Run-time choices that a training script left in the config say nothing about the weights.
        text = {key: value for key, value in architecture.text.items() if "attn_implementation" not in key}
        config = LlamaConfig(**text, attn_implementation=ATTENTION)
        seen, self.width = sum(tower.embed_dim for tower in self.towers), config.hidden_size
        self.projector = mlp(seen, 4 * seen, self.width, self.width)
        self.language_model = LlamaForCausalLM(config)
        # Whether the layers use gradient checkpointing.
        self.thrifty = sum(weight.numel() for weight in self.parameters()) >= _CHECKPOINTING_FROM

    def unused_modules(self) -> list[nn.Module]:
        """The stored modules on which no action depends. The head has its own copy of `lm_head`'s action rows."""
        ends = [part for tower in self.towers for part in (tower.blocks[-1], tower.norm, tower.attn_pool)]
        return [part for part in (*ends, self.language_model.lm_head) if part is not None]

    def restore_buffers(self, device: torch.device) -> None:
        """Compute the buffers that no checkpoint stores, after building on the meta device."""
        llama = self.language_model.model
        llama.rotary_emb = type(llama.rotary_emb)(llama.config).to(device)
        statistics = torch.from_numpy(np.stack([self.architecture.mean, self.architecture.std], axis=1))
        self.register_buffer("colour_statistics", statistics[..., None, None].to(device), persistent=False)

    def encode_images(self, frames: Tensor) -> Tensor:
        """Encode uint8 `frames` `[B, cameras, 3, S, S]` as Llama's inputs `[B, cameras × patches, D]`."""
        pixels, features = frames.flatten(0, 1) / 255, []
        with self._autocast():
            for tower, (mean, std) in zip(self.towers, self.colour_statistics, strict=True):
                tower.set_grad_checkpointing(self.thrifty and torch.is_grad_enabled())
                features += tower.forward_intermediates(
                    (pixels - mean) / std,
                    indices=[len(tower.blocks) - 2],
                    stop_early=True,
                    output_fmt="NLC",
                    intermediates_only=True,
                )
            return self.projector(torch.cat(features, dim=2)).reshape(len(frames), -1, self.width)

    def embed(self, ids: Tensor) -> Tensor:
        return self.language_model.model.embed_tokens(ids).float()

    def forward(
        self,
        embeddings: Tensor,
        valid: Tensor,
        prefix: KVCache | None = None,
        causal: bool = True,
        return_cache: bool = False,
    ) -> tuple[Tensor, KVCache]:
        """See `run_llama`."""
        llama = self.language_model.model
        with self._autocast():
            return run_llama(
                llama,
                embeddings,
                valid,
                prefix,
                causal=causal,
                return_cache=return_cache,
                gradient_checkpointing=self.thrifty,
            )

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.half_precision)


def run_llama(
    llama: Any,
    embeddings: Tensor,
    valid: Tensor,
    prefix: KVCache | None,
    *,
    causal: bool,
    return_cache: bool,
    gradient_checkpointing: bool,
) -> tuple[Tensor, KVCache]:
    """Run `embeddings` `[B, T, D]` after an optional `prefix`. Returns the outputs, and their cache if asked.

    `valid` `[B, prefix + T]` is false on padding, which takes no position and gets no attention. Nothing after a prefix
    may be padding. `LlamaModel.forward` is not used, because it has gradient checkpointing only in training mode, where
    it drops the cache, and because it copies the whole cache to add a token.
    """
    count, config = embeddings.shape[1], llama.config
    rotation = llama.rotary_emb(embeddings, valid.cumsum(1)[:, -count:] - 1)
    own = valid.new_ones(count, count).tril() if causal else valid.new_ones(count, count)
    mask: Tensor | AttentionBias
    if prefix is None:
        mask = valid[:, None, None, :] & own
    else:
        mask = AttentionBias.from_masks(valid[:, :-count], own, config.num_attention_heads, config.num_key_value_heads)
    hidden, cache = embeddings, []
    for index, layer in enumerate(llama.layers):
        inputs = (layer, hidden, mask, rotation, prefix[index] if prefix else None)
        recompute = gradient_checkpointing and torch.is_grad_enabled()
        hidden, keys, values = (
            checkpoint(_run_layer, *inputs, use_reentrant=False) if recompute else _run_layer(*inputs)
        )
        if return_cache:
            cache.append((keys, values))
    return llama.norm(hidden), cache


class L1Head(nn.Module):
    """Regresses one action from the concatenated outputs of its coordinates' tokens. The names are OFT's."""

    def __init__(self, width: int, action_size: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(action_size * width)
        self.fc1 = nn.Linear(action_size * width, width)
        self.mlp_resnet_blocks = nn.ModuleList(_Residual(width) for _ in range(2))
        self.layer_norm2 = nn.LayerNorm(width)
        self.fc2 = nn.Linear(width, action_size)

    def forward(self, outputs: Tensor) -> Tensor:
        hidden = self.fc1(self.layer_norm1(outputs)).relu()
        for block in self.mlp_resnet_blocks:
            hidden = block(hidden)
        return self.fc2(self.layer_norm2(hidden))


def l1_head(width: int, action_size: int) -> nn.Module:
    head = nn.Sequential()
    head.add_module("model", L1Head(width, action_size))
    return head


def mlp(*widths: int) -> nn.Module:
    """Linear layers fc1, fc2, ... with GELU between them."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index in range(1, len(widths)):
        layers[f"fc{index}"], layers[f"gelu{index}"] = nn.Linear(widths[index - 1], widths[index]), nn.GELU()
    layers.popitem()
    return nn.Sequential(layers)


def load_part(part: nn.Module, path: Path, device: torch.device, or_init: bool = False) -> None:
    """Load OFT's head or state projector from its file. With `or_init`, other sizes there mean random weights."""
    stored = read_tensors(path) if path.suffix == ".safetensors" else _read_torch(path)
    tensors = {name.removeprefix("module."): tensor for name, tensor in stored.items()}  # DDP's wrapper
    if any(name.startswith("noise_predictor.") for name in tensors):
        raise InputError(f"{path} is a diffusion head, which cannot be loaded. Use a checkpoint with the L1 head.")
    found, expected = ({name: tuple(t.shape) for name, t in each.items()} for each in (tensors, part.state_dict()))
    if or_init and found.keys() == expected.keys() and found != expected:
        init_part(part, device)
        return
    check_shapes(path, found, expected)
    part.load_state_dict({name: t.to(device, torch.float32, copy=True) for name, t in tensors.items()}, assign=True)


def init_part(part: nn.Module, device: torch.device) -> None:
    """Give `part`, which is on the meta device, the same random weights on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for module in part.to_empty(device="cpu").modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                module.reset_parameters()
    part.to(device)


def write_part(part: nn.Module, folder: Path, name: str, for_oft: bool) -> None:
    """Write `part` as safetensors or, `for_oft`, in the format and under the file name that OFT's loader needs."""
    if not for_oft:
        write_tensors(folder / f"{name}.safetensors", part.state_dict())
        return
    with replacing(folder / f"{name}--0_checkpoint.pt") as aside, aside.open("wb") as file:
        torch.save({key: tensor.cpu() for key, tensor in part.state_dict().items()}, file)


def _run_layer(
    layer: Any,
    hidden: Tensor,
    mask: Tensor | AttentionBias,
    rotation: tuple[Tensor, Tensor],
    prefix: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    own: list[Tensor] = []
    hidden = layer(hidden, attention_mask=mask, position_embeddings=rotation, prefix=prefix, own=own)
    return hidden, own[0], own[1]


def _attend(
    module: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    prefix: tuple[Tensor, Tensor] | None,
    own: list[Tensor],
    **options: Any,
) -> tuple[Tensor, None]:
    """Llama's attention function, for heads `[B, heads, T, head size]`. It appends the new keys and values to `own`."""
    keys = keys.to(values.dtype)  # under autocast, rotating the keys widens them
    own += keys, values
    if prefix is None:
        return AttentionInterface()["sdpa"](module, query, keys, values, mask, **options)
    return attend_to_prefix(query.transpose(1, 2), prefix, (keys.transpose(1, 2), values.transpose(1, 2)), mask), None


AttentionInterface.register(ATTENTION, _attend)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.ffn(hidden)


def _read_torch(path: Path) -> Mapping[str, Tensor]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # whatever a broken archive or the restricted unpickler raises
        raise damaged(path, "it cannot be read as tensors alone") from error
    if not isinstance(stored, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()):
        raise damaged(path, "it does not hold tensors by name")
    return stored
