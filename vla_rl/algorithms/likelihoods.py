"""The check that the learner and the rollout mean the same distribution."""

from vla_rl.contracts import RunError
from vla_rl.policy import Policy

# Mean nats per coordinate. A coordinate whose mean moves by e standard deviations changes by about 0.8·e.
# float32 rounding gives e near 1e-5; bf16's 8 bits, against the last step's small noise, up to about 0.1.
# On a GPU, float32 products are rounded to TF32, which has three bits more.
_FLOAT32_GAP, _TF32_GAP, _BF16_GAP = 0.01, 0.025, 0.2


def check_gap(gap: float, policy: Policy, limit: float | None) -> None:
    """`gap` is their mean difference per coordinate. Stops the run if rounding cannot explain it."""
    float32 = _TF32_GAP if policy.device.type == "cuda" else _FLOAT32_GAP
    limit = limit or (_BF16_GAP if policy.reduced_precision else float32)
    if not gap <= limit:
        raise RunError(
            f"With unchanged weights, the learner scores the rollout's actions {gap:.3g} nats per coordinate "
            f"away from the policy that took them (the limit is {limit:g}), so the ratios would be wrong. "
            "Check for dropout, batch statistics, or a context that `forward` changes. If the cause is only "
            "rounding at very low sampler.noise, raise algo.max_likelihood_gap."
        )
