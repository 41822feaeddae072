"""Supervised fine-tuning of any head on demonstrations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vla_rl.algorithms.base import StateDict
from vla_rl.algorithms.losses import masked_share
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.contracts import RunError, bounded, derive_seed
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB
from vla_rl.data.examples import Examples, Supply
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, Policy, TokenPolicy, upload


@dataclass(frozen=True)
class Draws(Batch):
    """Drawn for a whole batch at once, so that splitting it changes nothing."""

    noise: Tensor  # [B, H, W], standard normal
    position: Tensor  # [B], uniform on [0, 1): how noisy the example is made


def draw_noise(policy: Policy, count: int, generator: torch.Generator) -> Draws:
    noise = torch.randn((count, policy.horizon, policy.width), generator=generator)
    return Draws(noise, torch.rand(count, generator=generator))


def imitation_errors(policy: Policy, context: Batch, actions: Tensor, draws: Draws, token_spread: float) -> Tensor:
    """The loss `[B, H]` of each of the demonstrated `actions` `[B, H, W]`, which are in the head's units."""
    draws = draws.to(actions.device)
    if isinstance(policy, FlowPolicy):
        errors = _flow_matching(policy, context, actions, draws)
    elif isinstance(policy, DiffusionPolicy):
        errors = _denoising(policy, context, actions, draws)
    elif isinstance(policy, TokenPolicy):
        errors = _cross_entropy(policy, context, actions, token_spread)
    else:
        errors = (policy(context) - actions).abs()
    return errors.mean(dim=2)


def _flow_matching(policy: FlowPolicy, context: Batch, actions: Tensor, draws: Draws) -> Tensor:
    """Lipman et al., 2023. As in π0, times are Beta(1.5, 1): the noisy end matters most."""
    time = 0.001 + 0.999 * draws.position ** (1 / 1.5)
    x = torch.lerp(actions, draws.noise, time[:, None, None])
    return (policy(context, x, time) - (draws.noise - actions)).square()


def _denoising(policy: DiffusionPolicy, context: Batch, actions: Tensor, draws: Draws) -> Tensor:
    """Ho et al., 2020, with every level as likely."""
    alpha_bars = upload(torch.tensor(policy.schedule.alpha_bars), actions.device)
    level = (draws.position * len(alpha_bars)).long().clamp(max=len(alpha_bars) - 1)
    signal, spread = alpha_bars[level, None, None].sqrt(), (1 - alpha_bars[level, None, None]).sqrt()
    targets = {"epsilon": draws.noise, "sample": actions, "v_prediction": signal * draws.noise - spread * actions}
    output = policy(context, signal * actions + spread * draws.noise, level)
    return (output - targets[policy.schedule.prediction]).square()


def _cross_entropy(policy: TokenPolicy, context: Batch, actions: Tensor, spread: float) -> Tensor:
    """A `spread` of so many bins shares each label with its neighbours, which tells the head their order."""
    tokens = policy.to_tokens(actions)
    log_probs = policy(context, tokens).log_softmax(dim=3)
    if not spread:
        return -log_probs.gather(3, tokens[..., None])[..., 0]
    distances = (torch.arange(policy.bins, device=tokens.device) - tokens[..., None]) / spread
    return -((-0.5 * distances**2).softmax(dim=3) * log_probs).sum(dim=3)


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

    def state(self) -> StateDict:
        random = {"generator": self._generator.get_state()}
        return {"weights": dict(self._policy.trainable()), "optimizer": self._optimizer.state(), "random": random}

    @torch.no_grad()
    def load_state(self, state: StateDict, done: int) -> None:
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
