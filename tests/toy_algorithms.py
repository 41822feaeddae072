"""Driving an algorithm by hand, without a run around it."""

from pathlib import Path

import torch

from tests.toy_sims import LineConfig
from vla_rl.algorithms.base import Setup, flatten_state
from vla_rl.algorithms.sft import FineTuning


def build(config, sampler, seed=0, spec=None, **setup):
    """The on-policy algorithm of `config`, for a sampler that exists already."""
    cpu = torch.device("cpu")
    return config.build(sampler, Setup(spec or LineConfig().spec(), None, None, None, seed, cpu, Path(), **setup))


def flat_state(algorithm):
    return flatten_state(algorithm.state_dict())


def fit(policy, supply, config, seed):
    """Each step's loss."""
    tuning = FineTuning(policy, supply, config, seed)
    return (tuning.update(None, step)["loss"] for step in range(config.steps))
