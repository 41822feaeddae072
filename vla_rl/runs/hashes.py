"""Fingerprints of policies and classifiers, by which a resumed run knows that they are the same."""

import hashlib
import json
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from vla_rl.contracts import Conventions
from vla_rl.policy import DiffusionPolicy, Model
from vla_rl.rewards.classifier import Classifier
from vla_rl.rewards.config import RewardConfig

_HALF = 32  # hexadecimal digits
# What version 0.1 hashed of a policy's conventions. Its runs resume by this much.
_CORE_KEYS = ("cameras", "state", "axis_angle")
_CORE_WORDS = ("size", "space", "frame", "mode", "rotation")
_CORE_NUMBERS = ("rate_hz", "gripper_close", "gripper_open", "radians_per_unit", "metres_per_unit")


def hash_policy(policy: Model) -> str:
    """Hash the weights that it starts from, its normalisation statistics, and how it acts."""
    acting = how_it_acts(policy)
    return _extended(hash_weights(policy.given(), _core(acting)), [acting, _processing(policy)])


def hash_checkpoint(policy: Model) -> str | None:
    """Hash all its tensors as they are loaded, and its statistics. None if it has no tensors, as behind a server."""
    weights = dict(sorted(policy.state_dict().items()))
    return _extended(hash_weights(weights, None), _processing(policy)) if weights else None


def same_hash(stored: str | None, now: str | None) -> bool:
    """Whether both are of one policy. A run of version 0.1 stored a hash without the statistics."""
    return stored == now or (stored is not None and now is not None and stored[:_HALF] == now[_HALF:])


def began_with(stored: str, policy: Model) -> bool:
    """Try a `hash_policy` that `same_hash` denies again: version 0.1 hashed `rate_hz: 10` unlike `rate_hz: 10.0`."""
    acting = how_it_acts(policy)
    spellings = (keys for count in range(1, len(_CORE_NUMBERS) + 1) for keys in combinations(_CORE_NUMBERS, count))
    candidates = {json.dumps(facts := _core(acting, keys)): facts for keys in spellings}
    return any(hash_weights(policy.given(), facts) == stored for facts in candidates.values())


def same_acting(stored: list[object], now: list[object]) -> bool:
    """Whether two results of `how_it_acts` that went through JSON mean the same."""

    def parsed(acting: list[object]) -> list[object]:
        return [Conventions.from_dict(each, "The run") if isinstance(each, dict) else each for each in acting]

    return parsed(stored) == parsed(now)


def hash_reward(reward: RewardConfig) -> str | None:
    if reward.path is None:
        return None
    classifier = Classifier.load(reward.path, torch.device("cpu"), reward.threshold)
    return hash_weights(classifier.network.state_dict(), classifier.threshold)


def how_it_acts(policy: Model) -> list[object]:
    """Return, for each model in `policy`, its chunk, denoising steps, conventions and noise schedule."""
    acting: list[object] = []
    for part in policy.modules():
        if isinstance(part, Model):
            acting += [part.chunk, getattr(part, "denoising_steps", None), part.conventions.to_dict()]
        if isinstance(part, DiffusionPolicy):
            acting.append([part.schedule.levels, part.schedule.solver, part.schedule.clip])
    return acting


def hash_weights(weights: Mapping[str, Tensor], facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for name, tensor in weights.items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _processing(policy: Model) -> list[Mapping[str, object]]:
    return [facts for part in policy.modules() if isinstance(part, Model) and (facts := part.processing())]


def _extended(digest: str, facts: list[Any]) -> str:
    """The first half covers `digest` and `facts`. The second is the start of `digest`, for `same_hash`."""
    return hash_weights({}, [digest, facts])[:_HALF] + digest[:_HALF] if facts else digest


def _core(acting: list[object], whole: tuple[str, ...] = ()) -> list[object]:
    """Return `acting` with the core of its conventions. The numbers named in `whole` are integers, if they can be."""

    def core(conventions: dict[str, Any]) -> dict[str, Any]:
        action = {key: conventions["action"][key] for key in _CORE_WORDS + _CORE_NUMBERS}
        action |= {key: int(action[key]) for key in whole if action[key] == int(action[key])}
        return {"action": action} | {key: conventions[key] for key in _CORE_KEYS}

    return [core(each) if isinstance(each, dict) else each for each in acting]
