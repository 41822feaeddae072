"""Supervised fine-tuning of any head on demonstrations."""

import math
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.algorithms.base import Algorithm, StateDict
from vla_rl.algorithms.losses import masked_share
from vla_rl.algorithms.optimizer import PolicyOptimizer
from vla_rl.contracts import InputError, RunError, bounded, derive_seed, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.examples import Examples, Supply
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.distributed.shards import own_rows
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, Policy, TokenPolicy, upload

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
    weights: str | None = None  # the import path of a function that weights a demonstration's examples
    host_cache_gib: float = bounded(2.0, gt=0, le=MAX_GIB)  # for the encoded examples, or else for pictures


@dataclass(frozen=True)
class Draws(Batch):
    """The random numbers of an imitation loss. They are drawn for a whole batch, however it is split."""

    noise: Tensor  # [B, H, W], standard normal
    position: Tensor  # [B], uniform on [0, 1): how noisy the example is made


def draw_noise(policy: Policy, count: int, generator: torch.Generator) -> Draws:
    """Return the `Draws` of `count` examples, on the host."""
    noise = torch.randn((count, policy.horizon, policy.width), generator=generator)
    return Draws(noise, torch.rand(count, generator=generator))


def imitation_errors(policy: Policy, context: Batch, actions: Tensor, draws: Draws, token_spread: float) -> Tensor:
    """Return the loss `[B, H]` of each of the demonstrated `actions` `[B, H, W]`, which are in the head's units."""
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


class _Imitation(nn.Module):
    """All that is trained, behind the one `forward` that DDP and FSDP need."""

    def __init__(self, policy: Policy, token_spread: float) -> None:
        super().__init__()
        self.policy, self._token_spread = policy, token_spread

    def forward(self, encoded: Batch, actions: Tensor, draws: Draws) -> tuple[Tensor]:
        context = self.policy.condition(encoded)
        with torch.no_grad():
            targets = self.policy.from_env(actions, context)
        return (imitation_errors(self.policy, context, targets, draws, self._token_spread),)


class FineTuning(Algorithm):
    """The algorithm that collects nothing: an iteration is one step. The rate warms up, then decays as a cosine.

    Every rank draws the same batch and learns from its own rows, so the number of ranks changes only the rounding.
    `example_weights` `[examples]` multiply the examples' losses, and have a mean of 1.
    """

    policy: Policy
    sharded_part: ClassVar[str | None] = "policy_optimizer"

    def __init__(
        self,
        policy: Policy,
        supply: Supply,
        config: SFTConfig,
        seed: int,
        ranks: LearnerGroup = SINGLE_RANK,
        example_weights: Tensor | None = None,
    ) -> None:
        self.policy, self._supply, self._config, self._ranks = policy, supply, config, ranks
        self._example_weights, self._steps = example_weights, 0
        self._generator = torch.Generator().manual_seed(derive_seed("sft", seed))
        # A stream's buffer follows from all earlier draws. With a generator of their own, they can be made again.
        own = torch.Generator().manual_seed(derive_seed("sft order", seed))
        self._order = own if supply.streams else self._generator
        module = _Imitation(policy, config.token_spread)
        self._optimizer = PolicyOptimizer(
            module, policy.trainable(), ranks, self._example_inputs, max_grad_norm=1.0, weight_decay=config.weight_decay
        )

    def update(self, data: None, iteration: int) -> dict[str, float]:
        policy, config, device = self.policy, self._config, self.policy.device
        # Everything random is drawn for the whole batch, so that how it is split cannot matter.
        batch = _augmented(policy, self._supply.draw(config.batch_size, self._order), self._generator)
        draws, count = draw_noise(policy, config.batch_size, self._generator).to(device), int(batch.demonstrated.sum())
        actions, demonstrated = upload(batch.actions, device), upload(batch.demonstrated, device)
        weights = None if self._example_weights is None else upload(self._example_weights[batch.numbers], device)

        def terms(rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            part = slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0)
            (errors,) = self._optimizer.forward(
                rows, lambda _: (batch.encoded(part).to(device), actions[part], draws[part])
            )
            if weights is not None:
                errors = errors * weights[part, None]
            return masked_share(errors, demonstrated[part], count), {}

        own = own_rows(config.batch_size, self._ranks.rank, self._ranks.size)
        progress = (iteration + 0.5) / config.steps
        rate = config.learning_rate * min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        with self._optimizer.updating():
            rows = torch.arange(config.batch_size)[own.start : own.stop]
            loss, _ = self._optimizer.accumulate(rows, config.micro_batch or config.batch_size, terms)
            norm = self._optimizer.step(loss, rate)
        if norm is None:
            raise RunError(
                f"The loss of step {iteration} is not finite. Start a new run, with a lower sft.learning_rate."
            )
        self._steps = iteration + 1
        return {"loss": loss}

    def state_dict(self) -> StateDict:
        draws = {"generator": self._generator.get_state(), "steps": torch.tensor(self._steps)}
        return {"policy_optimizer": self._optimizer.state_dict(), "draws": draws}

    def load_state_dict(self, state: StateDict) -> None:
        self._optimizer.load_state_dict(state["policy_optimizer"])
        self._generator.set_state(state["draws"]["generator"].clone())
        self._steps = int(state["draws"]["steps"])
        if self._order is not self._generator and self._steps < self._config.steps:
            for _ in range(self._steps):
                self._supply.draw(self._config.batch_size, self._order)

    def _example_inputs(self) -> tuple[Batch, Tensor, Draws]:
        example, device = self._supply.first(), self.policy.device
        draws = draw_noise(self.policy, 1, torch.Generator().manual_seed(0))
        return example.encoded(slice(1)).to(device), example.actions.to(device), draws.to(device)


def example_weights(function: str, demonstrations: Sequence[Demonstration]) -> Tensor:
    """Return one weight for each action of `demonstrations`, with a mean of 1, from the `function` of `sft.weights`."""
    try:
        weigh = pkgutil.resolve_name(function)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"sft.weights={function} cannot be imported ({error}). Is it on PYTHONPATH?") from error
    require(callable(weigh), "sft.weights", function, "the import path of a function, such as my_module.weigh")
    parts = []
    for each in demonstrations:
        found = np.asarray(weigh(each), np.float64)
        if found.shape not in ((), (len(each),)) or not (np.isfinite(found) & (found >= 0)).all():
            raise InputError(
                f"sft.weights={function} must return one finite weight of at least 0, or one for each of the "
                f"{len(each)} actions. For {each.name} it returned {np.array2string(found, threshold=6)}."
            )
        parts.append(np.broadcast_to(found, len(each)))
    weights = np.concatenate(parts)
    if not weights.any():
        raise InputError(f"sft.weights={function} gives every example a weight of 0, so there is nothing to learn.")
    return torch.from_numpy(weights / weights.mean()).float()


def _augmented(policy: Policy, batch: Examples, generator: torch.Generator) -> Examples:
    """`augment` takes the whole batch on the host. A policy that has none is spared that detour."""
    if type(policy).augment is Policy.augment:
        return batch
    encoded = policy.augment(batch.encoded(slice(None)).to(torch.device("cpu")), generator)
    return replace(batch, encoded=lambda rows: encoded[rows])
