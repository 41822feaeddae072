"""Two vision towers, a projector and Llama, under the published names."""

from collections import OrderedDict
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from vla_rl_policies.openvla.architecture import TOWERS, Architecture
from vla_rl_policies.openvla.language import ATTENTION, Memory, run_llama

LORA_TARGETS = r"language_model\.model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"

_THRIFTY_FROM = 10_000_000  # weights: below this, recomputing costs time and saves no memory that matters


class Network(nn.Module):
    """`half_precision` runs the matrix products in bfloat16, on CUDA. The residual streams stay float32."""

    half_precision = False
    colour_statistics: Tensor  # [towers, 2, 3, 1, 1]: the mean and deviation that each tower expects

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        sizes: dict[str, Any] = {"img_size": architecture.image_size, **architecture.tower_sizes}
        self.towers: list[Any] = [timm.create_model(name, num_classes=0, **sizes) for name in TOWERS]
        self.vision_backbone = nn.ModuleDict(dict(zip(("featurizer", "fused_featurizer"), self.towers, strict=True)))
        # Run-time choices that a training script left in the config say nothing about the weights.
        text = {key: value for key, value in architecture.text.items() if "attn_implementation" not in key}
        config = LlamaConfig(**text, attn_implementation=ATTENTION)
        seen, self.width = sum(tower.embed_dim for tower in self.towers), config.hidden_size
        self.projector = perceptron(seen, 4 * seen, self.width, self.width)
        self.language_model = LlamaForCausalLM(config)
        self.thrifty = sum(weight.numel() for weight in self.parameters()) >= _THRIFTY_FROM

    def unread(self) -> list[nn.Module]:
        """What a checkpoint holds and no action depends on. The head has its own copy of `lm_head`'s action rows."""
        ends = [part for tower in self.towers for part in (tower.blocks[-1], tower.norm, tower.attn_pool)]
        return [part for part in (*ends, self.language_model.lm_head) if part is not None]

    def restore_buffers(self, device: torch.device) -> None:
        """Compute what no checkpoint stores, after building on the meta device."""
        llama = self.language_model.model
        llama.rotary_emb = type(llama.rotary_emb)(llama.config).to(device)
        statistics = torch.from_numpy(np.stack([self.architecture.mean, self.architecture.std], axis=1))
        self.register_buffer("colour_statistics", statistics[..., None, None].to(device), persistent=False)

    def see(self, frames: Tensor) -> Tensor:
        """uint8 `[B, cameras, 3, S, S]` as Llama's inputs `[B, cameras × patches, D]`."""
        pixels, features = frames.flatten(0, 1) / 255, []
        with self._arithmetic():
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
        self, embeddings: Tensor, real: Tensor, prefix: Memory | None = None, causal: bool = True, keep: bool = False
    ) -> tuple[Tensor, Memory]:
        """See `run_llama`."""
        llama = self.language_model.model
        with self._arithmetic():
            return run_llama(llama, embeddings, real, prefix, causal=causal, keep=keep, thrifty=self.thrifty)

    def _arithmetic(self) -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.half_precision)


def perceptron(*widths: int) -> nn.Module:
    """Linear layers fc1, fc2, ... with GELU between them."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index in range(1, len(widths)):
        layers[f"fc{index}"], layers[f"gelu{index}"] = nn.Linear(widths[index - 1], widths[index]), nn.GELU()
    layers.popitem()
    return nn.Sequential(layers)
