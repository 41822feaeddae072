"""Playing a policy as it would be deployed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from vla_rl.contracts import Env, Episode, Observation
from vla_rl.contracts.episode import derive_seed
from vla_rl.rollout.play import Actor, Outcome, Playing, play
from vla_rl.sampling.base import Sampler


class Deployed(Actor):
    def __init__(self, sampler: Sampler, instructions: list[str] | None = None) -> None:
        self._sampler, self._instructions = sampler, instructions
        self.history = sampler.policy.history

    @torch.no_grad()
    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        policy = self._sampler.policy
        if self._instructions is not None:
            told = tuple(self._instructions[each.number] for each in playing)
            observation = replace(observation, instructions=told)
        context = policy.condition(policy.encode(observation))
        actions = self._sampler.act(context, [each.rng for each in playing])
        return policy.to_env(actions, context)[:, policy.executed].cpu().numpy()


def evaluate(
    env: Env,
    plan: Sequence[Episode],
    sampler: Sampler,
    seed: int,
    videos: int = 0,
    shuffle_instructions: bool = False,
    on_finish: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """Films the `videos` episodes of lowest index, so the choice cannot depend on how they went."""
    instructions = None
    if shuffle_instructions:
        order = np.random.default_rng(derive_seed("shuffle", seed)).permutation(len(plan))
        instructions = [env.spec.task(plan[number].task).instruction for number in order]
    film = set(sorted(plan, key=lambda episode: episode.index)[:videos])
    return play(env, plan, Deployed(sampler, instructions), seed, film, on_finish)
