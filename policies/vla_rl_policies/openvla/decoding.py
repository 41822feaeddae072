"""The three ways to actions: token by token, all tokens at once, and by regression."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.policy import RegressionPolicy, TokenPolicy
from vla_rl_policies.openvla.actions import from_bins, to_bins
from vla_rl_policies.openvla.checkpoint import PROPRIO
from vla_rl_policies.openvla.language import Memory
from vla_rl_policies.openvla.manifest import CAUSAL
from vla_rl_policies.openvla.network import Network
from vla_rl_policies.openvla.plan import Plan
from vla_rl_policies.openvla.policy import Context, Inputs, OpenVLABase


@dataclass(frozen=True)
class Prefix(Context):
    keys: Tensor  # [B, heads, layers, T, head size]: so a layer's batch and heads merge without a copy
    values: Tensor  # likewise
    real: Tensor  # [B, T]: false on padding

    @property
    def memory(self) -> Memory:
        return list(zip(self.keys.unbind(2), self.values.unbind(2), strict=True))


class _Tokens(OpenVLABase, TokenPolicy):
    """Tokens rise with the action, so they run against the vocabulary. `head` has one row of `lm_head` for each."""

    def __init__(self, network: Network, head: nn.Module, proprio: nn.Module | None, plan: Plan) -> None:
        super().__init__(network, head, proprio, plan)
        self._ids = network.architecture.action_ids
        self.bins = len(self._ids)

    def to_tokens(self, actions: Tensor) -> Tensor:
        return to_bins(actions, self.bins)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        return from_bins(tokens, self.bins)

    def _lm_head(self, stored: Tensor) -> Tensor:
        rows = stored.to("cpu", torch.float32, copy=True)
        rows[self._ids.start : self._ids.stop] = self.head.state_dict()["weight"].flip(0)
        return rows

    def _parts(self) -> dict[str, nn.Module | None]:
        return {PROPRIO: self.proprio}


class _Parallel(OpenVLABase):
    """OFT appends an empty embedding for each coordinate, and a stop token."""

    def _read(self, inputs: Inputs) -> Context:
        prefix, real = self._prefix(inputs)
        length, count = prefix.shape[1], self.horizon * self.width
        stop = self.network.embed(torch.full_like(inputs.text[:, :1], self.plan.prompts.stop))
        embeddings = torch.cat([functional.pad(prefix, (0, 0, 0, count)), stop], dim=1)
        causal = self.plan.manifest.attention == CAUSAL
        hidden, _ = self.network(embeddings, functional.pad(real, (0, count + 1), value=True), causal=causal)
        # As in next-token prediction, a coordinate is read one place before its own.
        outputs = hidden[:, length - 1 : length - 1 + count].clone()
        return Context(outputs, self._summarise(hidden[:, :length], real, outputs, inputs.state))


class SequentialPolicy(_Tokens):
    """OpenVLA: one action, each of whose tokens follows from those before it."""

    def _read(self, inputs: Inputs) -> Prefix:
        prefix, real = self._prefix(inputs)
        hidden, memory = self.network(prefix, real, keep=True)
        keys, values = (torch.stack(layers, dim=2) for layers in zip(*memory, strict=True))
        outputs = hidden[:, -1:].clone()
        return Prefix(outputs, self._summarise(hidden, real, outputs, inputs.state), keys, values, real)

    def forward(self, context: Prefix, tokens: Tensor) -> Tensor:
        outputs = self._follow(context, tokens[:, 0, :-1])
        return self.head(torch.cat([context.outputs, outputs], dim=1))[:, None]

    def generate(self, context: Prefix, noise: Tensor) -> tuple[Tensor, Tensor]:
        outputs = context.outputs
        tokens: list[Tensor] = []
        logits: list[Tensor] = []
        for index in range(self.width):
            if tokens:  # so few tokens take as long as one, so all are read again and the memory never grows
                outputs = self._follow(context, torch.cat(tokens, dim=1))[:, -1:]
            logits.append(self.head(outputs))
            tokens.append((logits[-1] + noise[:, :, index]).argmax(dim=2))
        return torch.stack(tokens, dim=2), torch.stack(logits, dim=2)

    def _follow(self, context: Prefix, tokens: Tensor) -> Tensor:
        """Llama's outputs for the first `tokens` `[B, n]` of an action."""
        real = functional.pad(context.real, (0, tokens.shape[1]), value=True)
        return self.network(self.network.embed(self._ids[-1] - tokens), real, context.memory)[0]


class ParallelPolicy(_Parallel, _Tokens):
    """OpenVLA-OFT with the discrete head."""

    def forward(self, context: Context, tokens: Tensor) -> Tensor:
        return self.head(context.outputs).unflatten(1, (self.horizon, self.width))


class L1Policy(_Parallel, RegressionPolicy):
    """OpenVLA-OFT with the L1 head."""

    def forward(self, context: Context) -> Tensor:
        return self.head(context.outputs.reshape(len(context), self.horizon, -1))
