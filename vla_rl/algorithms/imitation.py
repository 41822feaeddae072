"""The supervised loss of each kind of head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, Policy, TokenPolicy
from vla_rl.policy.frames import upload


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
