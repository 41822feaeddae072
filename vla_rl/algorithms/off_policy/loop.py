"""An off-policy iteration: play a few episodes into replay, then update in proportion to their steps."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean

import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, Iteration, Setup
from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.exploring import Explorer
from vla_rl.algorithms.off_policy.learner import Learner
from vla_rl.algorithms.off_policy.stores import Stores
from vla_rl.algorithms.optimizer import not_finite
from vla_rl.algorithms.parts import join_parts, split_parts
from vla_rl.contracts import Env
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require
from vla_rl.evaluation.plans import training_plan
from vla_rl.rollout.play import Outcome, play


@dataclass
class _Counts:
    iterations: int = 0
    actions: int = 0
    steps: int = 0  # since the warm-up


class OffPolicy(Algorithm):
    agent: OffPolicyAgent

    def __init__(self, agent: OffPolicyAgent, learner: Learner, setup: Setup, remark: str) -> None:
        self.policy = self.agent = agent
        self.learner, self.config, self._seed, self._remark = learner, learner.config, setup.seed, remark
        self._longest = self.config.episodes * max(task.max_steps for task in setup.spec.tasks)
        expected = f"at least the {self._longest} actions that algo.episodes={self.config.episodes} episodes may take"
        require(self.config.max_actions >= self._longest, "algo.max_actions", self.config.max_actions, expected)
        self.stores, self._counts = Stores(self.config, agent, setup), _Counts()

    def prepare(self, env: Env) -> tuple[str, ...]:
        seeing = "the policy's frozen features" if self.agent.blueprint.senses.frozen else "an encoder of its own"
        return f"It learns on {seeing}. {self._remark}".strip(), *self.stores.plan

    def iterate(self, env: Env, number: int, on_finish: Callable[[Outcome], None]) -> Iteration:
        config, counts, replay, started = self.config, self._counts, self.stores.online, time.perf_counter()
        self.stores.take_in_demonstrations()
        numbers = range(number * config.episodes, (number + 1) * config.episodes)
        plan = dict(zip(numbers, training_plan(env.spec, self._seed, numbers), strict=True))
        # What an interrupted run had finished is not played again.
        missing = [each for each in numbers if not replay.path(each).exists()]
        explorer = Explorer(self.agent, lambda playing, episode: replay.store(missing[playing.number], episode))
        play(env, [plan[each] for each in missing], explorer, self._seed, on_finish=on_finish)

        outcomes, steps, guided = [], 0, 0
        for episode in plan.values():
            stored = replay.admit()
            outcomes.append(Outcome(episode, stored.success, stored.actions))
            steps, guided = steps + len(stored), guided + int(stored.intervened.sum())
        counts.iterations, counts.actions = number + 1, counts.actions + sum(each.steps for each in outcomes)
        played = time.perf_counter()

        metrics = self._learn(steps, number) | {"updates": self.learner.updates, "replay_steps": replay.steps}
        if guided:
            metrics["intervened"] = guided / steps
        inference_s = explorer.inference_s
        seconds = {
            "simulate": played - started - inference_s,
            "infer": inference_s,
            "update": time.perf_counter() - played,
        }
        return Iteration(outcomes, sum(each.success for each in outcomes), metrics, seconds)

    def _learn(self, steps: int, number: int) -> dict[str, float]:
        config, counts, learner = self.config, self._counts, self.learner
        if counts.actions < config.warmup_actions:
            return {}
        if not counts.steps:
            learner.network.encoder.fit(*self.stores.numbers())
        counts.steps += steps
        due = config.critic_only_updates + math.floor(config.update_ratio * counts.steps) - learner.updates
        generator = torch.Generator().manual_seed(derive_seed("updates", self._seed, number))
        found = defaultdict(list)
        for _ in range(due):
            for name, value in learner.update(self.stores.draw(config.batch_size, generator), generator).items():
                found[name].append(value)
        if due and "value_loss" not in found:
            raise not_finite("critic")
        return {name: fmean(values) for name, values in found.items()}

    def iterations_left(self) -> int:
        counts = self._counts
        room = self.config.max_actions - counts.actions - self._longest
        pace = counts.actions / counts.iterations if counts.iterations else self._longest
        return 0 if room < 0 else 1 + int(room / pace)

    def warming_up(self, done: int) -> str | None:
        return None if self.learner.updates > self.config.critic_only_updates else "algo.warmup_actions"

    def checkpointed(self) -> None:
        self.stores.online.prune()

    def state(self) -> dict[str, Tensor]:
        replay = self.stores.online
        counts = {name: torch.tensor(value) for name, value in asdict(self._counts).items()}
        held = {"episodes": torch.tensor([replay.oldest, replay.next])}
        return join_parts(self.learner.parts() | {"counts": counts, "replay": held})

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        parts = split_parts(state)
        self.learner.load_parts(parts)
        self._counts = _Counts(**{name: int(parts["counts"][name]) for name in asdict(self._counts)})
        self.stores.online.restore(*parts["replay"]["episodes"].tolist())
