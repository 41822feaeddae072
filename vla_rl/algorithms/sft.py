"""Supervised fine-tuning of any head on demonstrations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from vla_rl.algorithms.imitation import draw_noise, imitation_errors
from vla_rl.algorithms.losses import masked_share
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.algorithms.parts import Parts
from vla_rl.contracts import RunError
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.ranges import MAX_BATCH, MAX_GIB, bounded
from vla_rl.data.examples import Examples, Supply
from vla_rl.policy import Policy
from vla_rl.policy.frames import upload

_WARM_UP = 0.03  # of the steps


@dataclass
class SFTConfig:
    """The `sft.*` settings."""

    steps: int = bounded(3000, ge=1, le=100_000_000)
    batch_size: int = bounded(256, ge=1, le=MAX_BATCH)
    # Examples per forward pass, which changes memory only; null: the whole batch.
    micro_batch: int | None = bounded(None, ge=1, le=MAX_BATCH)
    learning_rate: float = bounded(2e-3, gt=0)
    weight_decay: float = bounded(0.1, ge=0)
    token_spread: float = bounded(0.0, ge=0)  # how far a token head's targets spread over the neighbouring bins
    host_cache_gib: float = bounded(2.0, gt=0, le=MAX_GIB)  # for the encoded examples, or else for pictures


class FineTuning:
    """Trains what the policy lets train. The rate warms up, then decays as a cosine."""

    def __init__(self, policy: Policy, supply: Supply, config: SFTConfig, seed: int) -> None:
        self._policy, self._supply, self._config = policy, supply, config
        self._generator = torch.Generator().manual_seed(derive_seed("sft", seed))
        # A stream's buffer follows from all earlier draws. With a generator of their own, they can be made again.
        own = torch.Generator().manual_seed(derive_seed("sft order", seed))
        self._order = own if supply.streams else self._generator
        self._optimizer = GuardedAdam(policy.trainable(), max_grad_norm=1.0, weight_decay=config.weight_decay)

    def step(self, number: int) -> float:
        """Returns the loss. The first step is number 0."""
        policy, config, generator = self._policy, self._config, self._generator
        micro_batch, device = config.micro_batch or config.batch_size, policy.device
        # Everything random is drawn for the whole batch, so that how it is split cannot matter.
        batch = _augmented(policy, self._supply.draw(config.batch_size, self._order), generator)
        draws, count = draw_noise(policy, config.batch_size, generator).to(device), int(batch.demonstrated.sum())
        targets, demonstrated, shares = upload(batch.actions, device), upload(batch.demonstrated, device), []
        for start in range(0, config.batch_size, micro_batch):
            rows = slice(start, start + micro_batch)
            context = policy.condition(batch.encoded(rows).to(device))
            with torch.no_grad():
                actions = policy.from_env(targets[rows], context)
            errors = imitation_errors(policy, context, actions, draws[rows], config.token_spread)
            share = masked_share(errors, demonstrated[rows], count)
            share.backward()
            shares.append(share.detach())
        loss = sum(torch.stack(shares).tolist())  # the host waits here, and for no micro-batch
        progress = (number + 0.5) / config.steps
        rate = config.learning_rate * min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        if self._optimizer.step(loss, rate) is None:
            raise RunError(f"The loss of step {number} is not finite. Start a new run, with a lower sft.learning_rate.")
        return loss

    def state(self) -> Parts:
        random = {"generator": self._generator.get_state()}
        return {"weights": dict(self._policy.trainable()), "optimizer": self._optimizer.state(), "random": random}

    @torch.no_grad()
    def load_state(self, state: Parts, done: int) -> None:
        for name, weight in self._policy.trainable().items():
            weight.copy_(state["weights"][name])
        self._optimizer.load_state(state["optimizer"])
        self._generator.set_state(state["random"]["generator"].clone())
        if self._order is not self._generator and done < self._config.steps:
            for _ in range(done):
                self._supply.draw(self._config.batch_size, self._order)


def fit(policy: Policy, supply: Supply, config: SFTConfig, seed: int) -> Iterator[float]:
    """Each step's loss, with no checkpoint."""
    return map(FineTuning(policy, supply, config, seed).step, range(config.steps))


def _augmented(policy: Policy, batch: Examples, generator: torch.Generator) -> Examples:
    """`augment` takes the whole batch on the host. A policy that has none is spared that detour."""
    if type(policy).augment is Policy.augment:
        return batch
    encoded = policy.augment(batch.encoded(slice(None)).to(torch.device("cpu")), generator)
    return replace(batch, encoded=lambda rows: encoded[rows])
