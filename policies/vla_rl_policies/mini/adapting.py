"""Making a `mini` over for demonstrations with other words, cameras, state or actions."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vla_rl.contracts import Camera, Conventions, EnvSpec
from vla_rl.policy import Motion
from vla_rl_policies.fine_tuning import ONLY_IF_NAMED, demonstrated_conventions, resized, unread_state
from vla_rl_policies.mini.backbone import Eye
from vla_rl_policies.mini.heads import seeded_policy
from vla_rl_policies.mini.policy import MiniPolicy
from vla_rl_policies.mini.words import UNKNOWN

_EMBEDDING, _WORDS, _READOUT = "backbone.embedding.weight", "head.words", "backbone.readout.0.weight"


def with_words(policy: MiniPolicy, words: Sequence[str]) -> MiniPolicy:
    """The same actions, from a head that can learn `words` too. To the frozen backbone they stay unknown."""
    if not words:
        return policy
    architecture = replace(policy.architecture, words=[*policy.architecture.words, *words])
    other, weights = seeded_policy(policy.kind, architecture, policy.conventions), policy.state_dict()
    weights[_EMBEDDING] = torch.cat([weights[_EMBEDDING], weights[_EMBEDDING][[UNKNOWN] * len(words)]])
    weights[_WORDS] = resized(weights[_WORDS], other.head.words.shape)
    other.load_state_dict(weights)
    return other


def for_new_robot(policy: MiniPolicy, spec: EnvSpec, motions: Sequence[Motion]) -> MiniPolicy:
    """The backbone of `policy`, for those of its cameras that `spec` has, under a new head without statistics."""
    old, shown = policy.conventions, demonstrated_conventions(spec, motions)
    cameras = {role: camera for role, camera in old.cameras.items() if role in spec.cameras}
    keeps_state = not replace(old, action=spec.action, cameras={}).misfits(spec) and not unread_state(old.state, spec)
    keeps_state = keeps_state and not set(ONLY_IF_NAMED) & set(shown.state) - set(old.state)
    keeps_state = keeps_state and old.state_size(spec) == policy.architecture.state_size
    conventions = Conventions(spec.action, cameras, old.state if keeps_state else shown.state, old.axis_angle)
    sizes = {role: list(spec.cameras[role]) for role in cameras}
    architecture = replace(policy.architecture, image_sizes=sizes, state_size=conventions.state_size(spec))
    other = seeded_policy(policy.kind, architecture, conventions)

    weights = {name: each for name, each in policy.state_dict().items() if name.startswith("backbone.")}
    weights = {name: each for name, each in weights.items() if ".eyes." not in name}
    weights[_READOUT] = _readout(policy, cameras, None if keeps_state else architecture.state_size)
    if keeps_state:  # the frozen backbone has learnt to read it so
        weights |= {"state_mean": policy.state_mean, "state_scale": policy.state_scale}
    other.load_state_dict(weights, strict=False)
    for eye, role in zip(other.backbone.eyes, cameras, strict=True):
        eye.load_state_dict(policy.backbone.eyes[list(old.cameras).index(role)].state_dict())
    if keeps_state:
        other.widen_state_statistics(motions, spec)
    else:
        other.fit_state_statistics(motion.observation for motion in motions)
    return other


def _readout(policy: MiniPolicy, cameras: dict[str, Camera], new_state_size: int | None) -> Tensor:
    """The backbone's layer that joins eyes, state and words, for fewer eyes. It ignores a state that is new."""
    weight, roles = policy.get_parameter(_READOUT), list(policy.conventions.cameras)
    sizes = [*[Eye.size] * len(roles), policy.architecture.state_size]
    *eyes, state, words = weight.split([*sizes, weight.shape[1] - sum(sizes)], dim=1)
    if new_state_size is not None:
        state = weight.new_zeros(len(weight), new_state_size)
    return torch.cat([*(eyes[roles.index(role)] for role in cameras), state, words], dim=1)
