"""Fingerprints of policies and classifiers, by which a resumed run knows that they are the same."""

import hashlib
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from vla_rl.policy import DiffusionPolicy
from vla_rl.policy.base import Model
from vla_rl.success.classifier import Classifier
from vla_rl.success.config import RewardConfig


def hash_policy(policy: Model) -> str:
    """Of the weights that it starts from, and of how it acts."""
    return hash_weights(policy.given(), how_it_acts(policy))


def hash_checkpoint(policy: Model) -> str | None:
    """SHA-256 of all its tensors as they are loaded, with their names. None if it has none, as behind a server."""
    weights = dict(sorted(policy.state_dict().items()))
    return hash_weights(weights, None) if weights else None


def hash_reward(reward: RewardConfig) -> str | None:
    if reward.path is None:
        return None
    classifier = Classifier.load(reward.path, torch.device("cpu"), reward.threshold)
    return hash_weights(classifier.network.state_dict(), classifier.threshold)


def how_it_acts(policy: Model) -> list[object]:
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
