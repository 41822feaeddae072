"""Playing a policy as it would be deployed, without exploration."""

import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from vla_rl.contracts import Env, EnvSpec, Episode, InputError, Observation, derive_seed
from vla_rl.contracts.specs import joint_spec
from vla_rl.policy import Agent, Memory, Model, PolicyConfig
from vla_rl.rollout.play import EpisodeState, OnFinish, Outcome, Player, noop, play


def evaluate(
    env: Env,
    plan: Sequence[Episode],
    agent: Agent,
    seed: int,
    film: Collection[Episode] = (),
    instructions: Mapping[Episode, str] | None = None,
    on_finish: OnFinish = noop,
    finished: Mapping[Episode, int] | None = None,
) -> list[Outcome]:
    """Play the episodes of `plan` with `agent`, and return their outcomes.

    Args:
        seed: Decides the agent's noise in each episode.
        film: The episodes whose outcomes get a video.
        instructions: What the agent is told in each episode, in place of the task's instruction.
        on_finish: Called with each outcome as its episode ends.
        finished: The length in actions of each episode that an interrupted run has played already. These are not played
            or returned.
    """
    chunks = {episode: -(-steps // agent.chunk) for episode, steps in (finished or {}).items()}
    return play(env, plan, AgentPlayer(agent, instructions), seed, film, on_finish, chunks)


class AgentPlayer(Player):
    """Lets an `Agent` act in the episode loop. `instructions` replace the environment's own, by episode."""

    overlaps = True
    final_frames = False

    def __init__(self, agent: Agent, instructions: Mapping[Episode, str] | None = None) -> None:
        self._agent, self._instructions, self.history = agent, instructions, agent.history

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        if self._instructions is not None:
            instructions = tuple(self._instructions[each.episode] for each in playing)
            observation = replace(observation, instructions=instructions)
        return self._agent.act(observation, [Memory(each.rng, each.kept) for each in playing])


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `evaluate` without the environment and the agent, so that another process can play them."""

    plan: Sequence[Episode]
    seed: int
    film: Collection[Episode] = ()
    instructions: Mapping[Episode, str] | None = None
    finished: Mapping[Episode, int] = field(default_factory=dict)

    def play(self, env: Env, agent: Agent, on_finish: OnFinish = noop) -> list[Outcome]:
        return evaluate(env, self.plan, agent, self.seed, self.film, self.instructions, on_finish, self.finished)

    def part(self, number: int, parts: int) -> "EvalRequest":
        """Return part `number` of `parts` near-equal parts."""
        return replace(self, plan=self.plan[number::parts])

    def in_order(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Sort the outcomes of all the parts into the order of the plan."""
        positions = {episode: position for position, episode in enumerate(self.plan)}
        return sorted(outcomes, key=lambda outcome: positions[outcome.episode])


Evaluator = Callable[[EvalRequest, OnFinish], list[Outcome]]


def evaluator(env: Env, agent: Agent) -> Evaluator:
    return lambda request, on_finish: request.play(env, agent, on_finish)


def shuffled_instructions(spec: EnvSpec, plan: Sequence[Episode], seed: int) -> dict[Episode, str]:
    """Permute the instructions among the episodes, to test whether a policy reads them."""
    order = np.random.default_rng(derive_seed("shuffle", seed)).permutation(len(plan))
    return {episode: spec.task_of(plan[number]).instruction for episode, number in zip(plan, order, strict=True)}


class MultiSuitePolicy:
    """A policy for evaluating several suites, which is loaded only once if it can be.

    A checkpoint may keep action statistics for each suite, as OpenVLA's do. It then refuses the joint spec, and is
    loaded suite by suite: once beforehand, so that a misfit is refused before anything is played, and again in turn.
    """

    def __init__(self, config: PolicyConfig, specs: Sequence[EnvSpec], device: torch.device) -> None:
        self._config, self._device = config, device
        self._by_suite = {spec.suite: joint_spec([s for s in specs if s.suite == spec.suite]) for spec in specs}
        self._suite: str | None = None  # the suite that `model` is loaded for; None: all of them
        try:
            self.model = config.load(joint_spec(specs), device)
            self.caveats = self.model.caveats
            return
        except InputError:
            if config.path is None or len(self._by_suite) == 1:  # without a path, each load could differ
                raise
        caveats = [caveat for suite in reversed(self._by_suite) for caveat in self._load(suite).caveats]
        self.caveats = tuple(dict.fromkeys(caveats))

    def of(self, spec: EnvSpec) -> Model:
        """Return the model for one of the suites. Keep no reference to an earlier one: two may not fit in memory."""
        return self.model if self._suite in (None, spec.suite) else self._load(spec.suite)

    def _load(self, suite: str) -> Model:
        vars(self).pop("model", None)
        gc.collect()
        self.model, self._suite = self._config.load(self._by_suite[suite], self._device), suite
        return self.model
