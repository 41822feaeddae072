"""π0 behind the policy contract."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, FlowPolicy
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, Checkpoint, Manifest
from vla_rl_policies.lerobot.pipeline import STATE
from vla_rl_policies.lerobot.processors import Processors, lerobot_inputs
from vla_rl_policies.pi0 import internals
from vla_rl_policies.pi0.sizes import Sizes
from vla_rl_policies.pi0.weights import write_weights

_FEATURE_LIMIT = 10.0  # a coordinate that was constant in the demonstrations normalises to almost anything


@dataclass(frozen=True)
class Pi0Context(Batch):
    """The frozen prefix of T tokens: the patches of each camera that has frames, then the padded text."""

    keys: Tensor  # [B, layers, heads, T, head size], in the backbone's dtype
    values: Tensor  # likewise
    mask: Tensor  # [B, T]: false on text padding
    summary: Tensor  # [B, 2 * backbone width]: the mean output over the patches, and over the text
    state: Tensor  # [B, S], normalised
    anchor: Tensor  # [B, S], as observed: relative actions start from it


class Pi0Policy(FlowPolicy):
    """A frozen PaliGemma, and the action expert that attends to its keys and values."""

    def __init__(
        self,
        network: Any,
        processors: Processors,
        checkpoint: Checkpoint,
        manifest: Manifest,
        state_size: int,
        caveats: tuple[str, ...],
    ) -> None:
        super().__init__()
        self.network = network
        self.processors = processors
        self._checkpoint, self._manifest = checkpoint, manifest
        self._sizes = Sizes.read(checkpoint.folder)

        name = "pi0" if self._sizes is None else "pi0_tiny"
        self.label = f"{name} ({checkpoint.source or 'random weights'})"
        self.conventions = manifest.conventions
        self.chunk, self.denoising_steps = manifest.chunk, manifest.denoising_steps
        self.horizon, self.width = network.config.chunk_size, network.config.max_action_dim
        self.caveats = (*manifest.caveats, *caveats)
        embedding = internals.token_embedding(network)
        self.feature_size = 2 * embedding.embedding_dim + state_size
        self.reduced_precision = embedding.weight.dtype != torch.float32

    @torch.no_grad()
    def encode(self, observation: Observation) -> Pi0Context:
        inputs = lerobot_inputs(observation, self.conventions)
        batch = self.processors.preprocess(inputs)
        outputs, mask, keys, values = internals.run_prefix(self.network, batch)
        patches, text = (
            slice(-self.network.config.tokenizer_max_length),
            slice(-self.network.config.tokenizer_max_length, None),
        )
        summary = torch.cat([_pool(outputs[:, part], mask[:, part]) for part in (patches, text)], dim=1)
        state, anchor = batch[STATE].to(self.device), inputs[STATE].to(self.device)
        return Pi0Context(keys, values, mask, summary, state, anchor)

    def forward(self, context: Pi0Context, x: Tensor, time: Tensor) -> Tensor:
        state = self.network.prepare_state({STATE: context.state})
        return internals.run_expert(self.network, state, context.mask, context.keys, context.values, x, time)

    def features(self, context: Pi0Context) -> Tensor:
        return torch.cat([context.summary, context.state.clamp(-_FEATURE_LIMIT, _FEATURE_LIMIT)], dim=1)

    def to_env(self, actions: Tensor, context: Pi0Context) -> Tensor:
        return self.processors.to_env(actions[..., : self.conventions.action.size], context.anchor)

    def from_env(self, actions: Tensor, context: Pi0Context) -> Tensor:
        normalised = self.processors.from_env(actions, context.anchor)
        return functional.pad(normalised, (0, self.width - normalised.shape[-1]))

    def save(self, folder: Path) -> None:
        self._checkpoint.write_config(folder)
        write_weights(folder / WEIGHTS, self.network.state_dict())
        self.processors.save(folder)
        if self._sizes is not None:
            self._sizes.write(folder)
        self._manifest.write(folder, "pi0")


def _pool(outputs: Tensor, mask: Tensor) -> Tensor:
    """The sum of `outputs` `[B, T, width]` over the tokens in `mask`, brought to unit scale."""
    total = (outputs.float() * mask[..., None]).sum(1)
    return functional.layer_norm(total, total.shape[1:])
