"""Playing a policy as it would be deployed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vla_rl.contracts import Env, EnvSpec, Episode, Observation
from vla_rl.contracts.episode import derive_seed
from vla_rl.policy import Agent, Memory
from vla_rl.rollout.play import Actor, OnFinish, Outcome, Playing, play, unheeded


class Deployed(Actor):
    overlaps = True
    final_frames = False

    def __init__(self, agent: Agent, instructions: Mapping[Episode, str] | None = None) -> None:
        self._agent, self._instructions, self.history = agent, instructions, agent.history

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        if self._instructions is not None:
            told = tuple(self._instructions[each.episode] for each in playing)
            observation = replace(observation, instructions=told)
        return self._agent.act(observation, [Memory(each.rng, each.kept) for each in playing])


def evaluate(
    env: Env,
    plan: Sequence[Episode],
    agent: Agent,
    seed: int,
    film: Collection[Episode] = (),
    instructions: Mapping[Episode, str] | None = None,
    on_finish: OnFinish = unheeded,
    finished: Mapping[Episode, int] | None = None,
) -> list[Outcome]:
    """The outcomes of the episodes that are not `finished`, which gives the actions that each of those took."""
    chunks = {episode: -(-steps // agent.chunk) for episode, steps in (finished or {}).items()}
    return play(env, plan, Deployed(agent, instructions), seed, film, on_finish, chunks)


@dataclass(frozen=True)
class Trial:
    """What to `evaluate`, apart from who plays it."""

    plan: Sequence[Episode]
    seed: int
    film: Collection[Episode] = ()
    instructions: Mapping[Episode, str] | None = None
    finished: Mapping[Episode, int] = field(default_factory=dict)

    def play(self, env: Env, agent: Agent, on_finish: OnFinish = unheeded) -> list[Outcome]:
        return evaluate(env, self.plan, agent, self.seed, self.film, self.instructions, on_finish, self.finished)

    def part(self, number: int, parts: int) -> "Trial":
        return replace(self, plan=self.plan[number::parts])

    def in_order(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Those of its parts, as `play` would give them."""
        places = {episode: place for place, episode in enumerate(self.plan)}
        return sorted(outcomes, key=lambda outcome: places[outcome.episode])


Player = Callable[[Trial, OnFinish], list[Outcome]]


def player(env: Env, agent: Agent) -> Player:
    return lambda trial, on_finish: trial.play(env, agent, on_finish)


def shuffled_instructions(spec: EnvSpec, plan: Sequence[Episode], seed: int) -> dict[Episode, str]:
    order = np.random.default_rng(derive_seed("shuffle", seed)).permutation(len(plan))
    return {episode: spec.task_of(plan[number]).instruction for episode, number in zip(plan, order, strict=True)}
