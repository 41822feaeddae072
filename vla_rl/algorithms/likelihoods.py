"""Scoring a rollout's chunks again, under the present weights or earlier ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from vla_rl.contracts import RunError
from vla_rl.policy import Policy
from vla_rl.rollout.collector import Rollout
from vla_rl.sampling.base import Sampler, Scores

# Mean nats per coordinate. A coordinate whose mean moves by e standard deviations changes by about 0.8·e.
# float32 rounding gives e near 1e-5; bf16's 8 bits, against the last step's small noise, up to about 0.1.
_FLOAT32_GAP, _BF16_GAP = 0.01, 0.2


def score_chunks(sampler: Sampler, rollout: Rollout, index: Tensor) -> Scores:
    context = sampler.policy.condition(rollout.contexts.get(rollout.rows[index]))
    return sampler.score(context, rollout.chunks.trace[index].to(sampler.policy.device))


@torch.no_grad()
def rescore(sampler: Sampler, rollout: Rollout, block: Tensor, micro_batch: int) -> Tensor:
    """The log-likelihoods `[N, S, C, D]` of the chunks `block` as the learner computes them, on the host."""
    return torch.cat([score_chunks(sampler, rollout, index).log_probs.cpu() for index in block.split(micro_batch)])


def checked_gap(acted: Tensor, rescored: Tensor, policy: Policy, limit: float | None) -> float:
    """The mean difference per coordinate. Stops the run if rounding cannot explain it."""
    gap = float((acted - rescored).abs().mean())
    limit = limit or (_BF16_GAP if policy.reduced_precision else _FLOAT32_GAP)
    if not gap <= limit:
        raise RunError(
            f"With unchanged weights, the learner scores the rollout's actions {gap:.3g} nats per coordinate "
            f"away from the policy that took them (the limit is {limit:g}), so the ratios would be wrong. "
            "Check for dropout, batch statistics, or a context that `forward` changes. If the cause is only "
            "rounding at very low sampler.noise, raise algo.max_likelihood_gap."
        )
    return gap


def copy_weights(sampler: Sampler) -> dict[str, Tensor]:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in sampler.trainable().items()}


@contextmanager
def borrowed_weights(sampler: Sampler, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Run with other trainable weights, sharing the frozen ones. With none, run as it is."""
    trainable = sampler.trainable() if weights else {}
    own = {name: weight.data for name, weight in trainable.items()}
    try:
        for name, weight in trainable.items():
            weight.data = weights[name].to(weight.device)
        yield
    finally:
        for name, weight in trainable.items():
            weight.data = own[name]
