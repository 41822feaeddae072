"""Supervised fine-tuning of a flow head on demonstrations (Lipman et al., 2023)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.losses import masked_share
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.contracts import RunError
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require
from vla_rl.data.demonstrations import Demonstration
from vla_rl.policy import Batch, FlowPolicy

_ENCODE_BATCH = 16


@dataclass
class SFTConfig:
    """The `sft.*` settings."""

    steps: int = 3000
    batch_size: int = 256
    learning_rate: float = 2e-3
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        for key in ("steps", "batch_size", "learning_rate"):
            require(getattr(self, key) > 0, f"sft.{key}", getattr(self, key), "positive")
        require(self.weight_decay >= 0, "sft.weight_decay", self.weight_decay, "0 or more")


@dataclass(frozen=True)
class Examples(Batch):
    context: Batch
    actions: Tensor  # [N, H, W]: those that followed the observation, in the head's units
    demonstrated: Tensor  # [N, H]: false past the episode's end, where the last action is repeated


def encode_examples(policy: FlowPolicy, demonstrations: Sequence[Demonstration]) -> Examples:
    """One example per demonstrated action. The frozen backbone runs once on each."""
    total = sum(len(each.actions) for each in demonstrations)
    store, filled = None, 0
    for each in demonstrations:
        length = len(each.actions)
        for times in np.array_split(np.arange(length), math.ceil(length / _ENCODE_BATCH)):
            context = policy.encode(each.observation.take(times.tolist()))
            ahead = times[:, None] + np.arange(policy.horizon)
            actions = torch.from_numpy(each.actions[ahead.clip(max=length - 1)]).to(policy.device)
            part = Examples(context, policy.from_env(actions, context), torch.from_numpy(ahead < length))
            store = part.allocate(total) if store is None else store
            store[filled : filled + len(part)] = part
            filled += len(part)
    assert store is not None, "there were no demonstrations"
    return store


def fit(policy: FlowPolicy, examples: Examples, config: SFTConfig, seed: int) -> Iterator[float]:
    """Train the head, yielding each step's loss. The rate warms up, then decays as a cosine."""
    generator = torch.Generator().manual_seed(derive_seed("sft", seed))
    optimizer = GuardedAdam(policy.trainable(), max_grad_norm=1.0, weight_decay=config.weight_decay)
    for step in range(config.steps):
        drawn = examples[torch.randint(len(examples), (config.batch_size,), generator=generator)]
        batch, context = drawn.to(policy.device), policy.augment(drawn.context, generator).to(policy.device)
        noise = torch.randn(batch.actions.shape, generator=generator).to(policy.device)
        # As in pi0, times are Beta(1.5, 1): the noisy end matters most.
        time = (0.001 + 0.999 * torch.rand(len(batch), generator=generator) ** (1 / 1.5)).to(policy.device)
        x = torch.lerp(batch.actions, noise, time[:, None, None])
        errors = (policy(context, x, time) - (noise - batch.actions)).square().mean(dim=2)
        loss = masked_share(errors, batch.demonstrated, int(batch.demonstrated.sum()))
        loss.backward()
        progress = (step + 0.5) / config.steps
        rate = config.learning_rate * min(progress / 0.03, (1 + math.cos(math.pi * progress)) / 2)
        if optimizer.step(loss.item(), rate) is None:
            raise RunError(f"The loss of step {step} is not finite. Lower sft.learning_rate.")
        yield loss.item()
