"""Checks of a policy's weights and statistics. They need no demonstration, and draw no random number."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np
import torch

from vla_rl.contracts import Conventions, EnvSpec, Observation
from vla_rl.contracts.conventions import AXIS_ANGLE
from vla_rl.diagnosis.findings import Finding
from vla_rl.policy import Policy
from vla_rl.policy.base import Model

RETRAIN = "Or fine-tune it on this simulator's own demonstrations, with `vla-rl collect` and `vla-rl sft`."

_FAR = 6.0  # normalised units, in which the training data lies within about ±1 (bounds) or ±3 (deviations)
_FAINT = 0.1  # normalised units, over which a whole task's motion is spread at least
_MOVED = 0.05  # metres or radians
_MOST_FIELDS = 5  # whose orders are tried


def open_policy(model: Model) -> Policy | None:
    """The policy that `model` is, drives or stands on."""
    return next((module for module in model.modules() if isinstance(module, Policy)), None)


def check_weights(model: Model) -> Finding:
    """A buffer may be infinite, as a mask is."""
    weights = {name for name, _ in model.named_parameters()}
    tensors = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.numel()}
    bad = []
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            ends = torch.stack(torch.aminmax(tensor.detach()))
            bad += [name] * bool(ends.isnan().any() or (name in weights and ends.isinf().any()))
    if bad:
        text = f"{model.label} has numbers that are not finite in {', '.join(bad[:3])}{' and others' * (len(bad) > 3)}."
        return Finding("checkpoint", "fault", text, "Use a checkpoint from before its training diverged.")
    if not tensors:
        return Finding("checkpoint", "unknown", f"The weights of {model.label} are not in this process.")
    return Finding("checkpoint", "ok", f"{model.label} loads, and its {len(tensors)} tensors are finite.")


def check_state(policy: Policy, spec: EnvSpec, starts: Observation) -> tuple[Finding, Conventions | None]:
    """Whether first observations lie within the policy's statistics. If not, any conventions under which they do."""
    own = policy.conventions
    if not own.state or (far := _distances(policy, own, starts)) is None:
        return Finding("state statistics", "unknown", "The policy shows no statistics of a state."), None
    if far.max() <= _FAR:
        return Finding("state statistics", "ok", f"Live states normalise to at most ±{far.max():.1f}."), None
    names = [f"{name}[{n}]" for name in own.state for n in range(3 if name == AXIS_ANGLE else spec.state[name])]
    worst = [f"{names[n]} to {far[n]:.3g}" for n in np.argsort(-far)[:3] if not far[n] <= _FAR]
    text = f"The statistics normalise the live {', '.join(worst)}, where training data stays within about 3."
    fitting = [
        each for each in _alternatives(own) if (d := _distances(policy, each, starts)) is not None and d.max() <= _FAR
    ]
    if not fitting:
        fix = (
            f"Give the checkpoint the statistics of the data that it learnt from, if those are of this robot. {RETRAIN}"
        )
        return Finding("state statistics", "fault", text, fix), None
    better = fitting[0]
    changed = [f"`state: [{', '.join(better.state)}]`"] * (better.state != own.state)
    changed += [f"`axis_angle: {better.axis_angle}`"] * (better.axis_angle != own.axis_angle)
    fix = f"They fit with {' and '.join(changed)} in its conventions."
    return Finding("state layout", "fault", text, fix), better


def check_spread(policy: Policy, spec: EnvSpec, seen: Observation) -> Finding | None:
    """A warning if statistics are so wide that the arm's motion in `seen` hardly changes what the policy reads."""
    own = policy.conventions
    vectors = own.state_vector(seen) if own.state else None
    if vectors is None or (normalised := policy.normalise_state(torch.from_numpy(vectors))) is None:
        return None
    fields = np.repeat(own.state, [3 if name == AXIS_ANGLE else spec.state[name] for name in own.state])
    for name in ("eef_pos", "joint_pos"):
        columns = np.flatnonzero(fields == name)
        moved, spread = (np.ptp(each[:, columns], axis=0).max(initial=0) for each in (vectors, normalised.numpy()))
        if moved > _MOVED and spread < _FAINT:
            text = f"They are too wide: {name} varies by {moved:.2g}, and by only {spread:.2g} once it is normalised."
            fix = f"Give the checkpoint the statistics of the data that it learnt from. {RETRAIN}"
            return Finding("state statistics", "warning", text, fix)
    return None


def _distances(policy: Policy, conventions: Conventions, starts: Observation) -> np.ndarray | None:
    """`[S]`: how far out each normalised coordinate lies in at least a quarter of the `starts`."""
    normalised = policy.normalise_state(torch.from_numpy(conventions.state_vector(starts)))
    return None if normalised is None else np.quantile(normalised.abs().nan_to_num(1e30).numpy(), 0.75, axis=0)


def _alternatives(own: Conventions) -> Iterator[Conventions]:
    orders = permutations(own.state) if len(own.state) <= _MOST_FIELDS else [own.state]
    for state in orders:
        for branch in (own.axis_angle, "keep_sign", "positive_x", "shortest"):
            yield replace(own, state=state, axis_angle=branch)
