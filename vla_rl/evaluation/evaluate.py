"""Playing a policy as it would be deployed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from vla_rl.contracts import Env, Episode, Observation
from vla_rl.contracts.episode import derive_seed
from vla_rl.policy import Agent, Memory
from vla_rl.rollout.play import Actor, Outcome, Playing, play


class Deployed(Actor):
    def __init__(self, agent: Agent, instructions: list[str] | None = None) -> None:
        self._agent, self._instructions, self.history = agent, instructions, agent.history

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        if self._instructions is not None:
            told = tuple(self._instructions[each.number] for each in playing)
            observation = replace(observation, instructions=told)
        return self._agent.act(observation, [Memory(each.rng, each.kept) for each in playing])


def evaluate(
    env: Env,
    plan: Sequence[Episode],
    agent: Agent,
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
    return play(env, plan, Deployed(agent, instructions), seed, film, on_finish)
