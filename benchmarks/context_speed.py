"""A four-epoch PPO update at π0's real widths: kept contexts against encoding LeRobot's padded prefix each time.

python benchmarks/context_speed.py [--cut 9] [--chunks 4]

All three sides have the same random weights, depth and chunks, and take the same optimiser steps.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lerobot.policies.common.vla_utils import make_att_2d_masks, prepare_attention_masks_4d
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS

from benchmarks.pi0_stand_ins import lerobot_inputs, write_cut_checkpoint
from vla_rl.config.settings import load_settings
from vla_rl.policy.checks import probe_observation
from vla_rl.rollout.collector import Chunks, Rollout
from vla_rl.rollout.contexts import Capacity, ContextCache
from vla_rl.training.settings import TrainSettings

_STEPS = "algo.epochs=4", "algo.minibatches=4"


class PaddedPrefix:
    """In a cache's place: LeRobot's own prefix, with its masked third camera and its padded text."""

    def __init__(self, policy: torch.nn.Module, observation: object, kept: object) -> None:
        self.policy, self.observation, self.kept = policy, observation, kept
        policy.network.model.paligemma_with_expert.paligemma.model.language_model.config._attn_implementation = "eager"

    def announce(self, batches: object) -> None:
        pass

    def fill(self, rows: torch.Tensor) -> float:
        return 0.0

    @torch.no_grad()
    def get(self, rows: torch.Tensor) -> object:
        policy, network = self.policy, self.policy.network
        batch = policy.processors.preprocess(lerobot_inputs(self.observation.take(rows.tolist()), policy.conventions))
        text = batch[OBS_LANGUAGE_TOKENS], batch[OBS_LANGUAGE_ATTENTION_MASK]
        embeddings, mask, blocks = network.model.embed_prefix(*network._preprocess_images(batch), *text)
        _, cache = network.model.paligemma_with_expert(
            attention_mask=prepare_attention_masks_4d(make_att_2d_masks(mask, blocks)),
            position_ids=mask.cumsum(1) - 1,
            inputs_embeds=[embeddings, None],
            use_cache=True,
        )
        self.tokens = mask.shape[1]
        keys, values = (torch.stack([getattr(each, part) for each in cache.layers], 1) for part in ("keys", "values"))
        return replace(self.kept[rows], keys=keys, values=values, mask=mask)


def gradient(sampler: object, rollout: Rollout) -> torch.Tensor:
    log_probs = sampler.score(
        sampler.policy.condition(rollout.contexts.get(torch.tensor([0]))), rollout.chunks.trace[:1]
    ).log_probs
    parts = torch.autograd.grad(log_probs.sum(), list(sampler.trainable().values()), allow_unused=True)
    return torch.cat([part.flatten() for part in parts if part is not None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cut", type=int, default=9, help="divides the depth of every tower")
    parser.add_argument("--chunks", type=int, default=4, help="in four minibatches")
    options = parser.parse_args()
    count, rows = options.chunks, torch.arange(options.chunks)
    with tempfile.TemporaryDirectory() as folder:
        write_cut_checkpoint(Path(folder), cut=options.cut, dtype=torch.float32)
        arguments = ["sim=libero", f"policy.path={folder}", "policy.precision=float32", "algo.target_kl=null"]
        settings = load_settings(TrainSettings, [*arguments, "policy.denoising_steps=4", *_STEPS])
        policy = settings.policy.load(settings.sim.spec(), torch.device("cpu"))
    sampler, observation = settings.sampler.build(policy), probe_observation(settings.sim.spec(), count)
    kept = policy.encode(observation)
    sample = sampler.explore(kept, [np.random.default_rng(row) for row in range(count)], 0.0)
    zeros, advantages = torch.zeros(count), torch.linspace(-1, 1, count)
    start = {name: weight.detach().clone() for name, weight in sampler.trainable().items()}
    setup = settings.setup(settings.sim.spec(), policy.device, Path())
    chunks = Chunks(sample.trace, sample.log_probs, zeros, zeros, zeros, zeros + policy.chunk, zeros, zeros, zeros)

    def cached(room: int) -> Rollout:
        cache = ContextCache(policy, count, Capacity(0, room))
        for row in range(count):
            cache.put([row], kept[row : row + 1], observation.take([row]))
        return Rollout(chunks, rows, rows, cache, [], zeros.bool())

    def timed(rollout: Rollout) -> float:
        policy.load_state_dict(start, strict=False)
        ppo, began = settings.algo.build(sampler, setup), time.process_time()
        if isinstance(rollout.contexts, PaddedPrefix):  # it trusts the rollout's likelihoods, which saves it a pass
            ppo.rescore = lambda *_: sample.log_probs
        steps = ppo.update_policy(rollout, 0, advantages)["policy_steps"]
        assert steps == 16, steps
        return time.process_time() - began

    padded = Rollout(chunks, rows, rows, PaddedPrefix(policy, observation, kept), [], zeros.bool())
    ours, theirs = gradient(sampler, cached(count)), gradient(sampler, padded)
    print(f"Prefix: {kept.mask.shape[1]} tokens, or {padded.contexts.tokens} padded")
    print(f"The gradients differ by {(ours - theirs).norm() / theirs.norm():.1e} of their norm")
    print(f"Padded prefix for each minibatch: {(baseline := timed(padded)):.1f} CPU s")
    for name, room in (("Every context kept", count), ("Room for half of them", count // 2)):
        print(f"{name}: {(seconds := timed(cached(room))):.1f} CPU s, {baseline / seconds:.1f}× faster")


if __name__ == "__main__":
    main()
