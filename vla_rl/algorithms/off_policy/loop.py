"""An off-policy iteration: play a few episodes into replay, then update in proportion to their steps."""

import math
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, Iteration, Setup
from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.buffers import ReplayBuffers
from vla_rl.algorithms.off_policy.experience import Experience
from vla_rl.algorithms.off_policy.exploring import Explorer
from vla_rl.algorithms.off_policy.guard import Directive, Guard
from vla_rl.algorithms.off_policy.intake import Intake
from vla_rl.algorithms.off_policy.learner import Learner
from vla_rl.algorithms.off_policy.schedule import Tally, UpdateSchedule, held_episodes
from vla_rl.algorithms.parts import Parts, join_parts, split_parts
from vla_rl.contracts import Env
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require
from vla_rl.evaluation.plans import training_plan
from vla_rl.rollout.play import Outcome, Playing, play

_RETURNED = (
    "Exploring fell clearly below the base policy, so the run returned to the base and began to learn anew. "
    "`returns_to_base` in metrics.jsonl counts how often."
)
_UNPROVEN = "its search for a change that beats the base policy"


class OffPolicy(Algorithm):
    """Acting and learning take turns. `Concurrent` overrides the private methods, so that they overlap."""

    agent: OffPolicyAgent

    def __init__(self, agent: OffPolicyAgent, learner: Learner, setup: Setup, remark: str, guard: Guard | None) -> None:
        self.policy = self.agent = agent
        self.guard = guard
        self.learner, self.config, self._seed, self._remark = learner, learner.config, setup.seed, remark
        step_limit = max(task.max_steps for task in setup.spec.tasks)
        self.config.resolve_gamma(math.ceil(step_limit / agent.chunk))
        self._longest = self.config.episodes * step_limit
        expected = f"at least the {self._longest} actions that algo.episodes={self.config.episodes} episodes may take"
        require(self.config.max_actions >= self._longest, "algo.max_actions", self.config.max_actions, expected)
        self.buffers = ReplayBuffers(self.config, setup.replay, agent.learns_from_people)
        self._intake, self._schedule = (
            Intake(self.config, agent, setup, self.buffers),
            UpdateSchedule(learner, self.buffers),
        )
        self._iterations = self._played = 0  # those that are complete, and their actions

    def prepare(self, env: Env) -> tuple[str, ...]:
        seeing = "the policy's frozen features" if self.agent.blueprint.senses.frozen else "an encoder of its own"
        learning = f"It learns on {seeing}, with a discount of {self.config.discount:.4g} per step."
        return f"{learning} {self._remark}".strip(), *self._intake.plan

    def iterate(self, env: Env, number: int, on_finish: Callable[[Outcome], None]) -> Iteration:
        config, replay, started = self.config, self.buffers.online, time.perf_counter()
        numbers = range(number * config.episodes, (number + 1) * config.episodes)
        plan = dict(zip(numbers, training_plan(env.spec, self._seed, numbers), strict=True))
        replay.discard_damaged(numbers)
        # What an interrupted run had finished is not played again.
        missing = [each for each in numbers if not replay.path(each).exists()]

        def keep(playing: Playing, episode: Experience) -> None:
            replay.store(missing[playing.number], episode)
            self._offer(numbers.stop)

        returns = self.guard.returns if self.guard else 0
        self._intake.store_demonstrations()
        self._begin()
        self._offer(numbers.stop)
        explorer = Explorer(self.agent, keep, self._refresh, self.guard)
        fresh = play(env, [plan[each] for each in missing], explorer, self._seed, on_finish=on_finish)
        by_number = dict(zip(missing, fresh, strict=True))

        outcomes, steps, guided, assisted = [], 0, 0, 0
        for each, episode in plan.items():
            stored = Experience.read(replay.path(each))
            outcomes.append(by_number.get(each) or Outcome(episode, stored.unaided, stored.actions))
            steps, guided = steps + len(stored), guided + int(stored.intervened.sum())
            assisted += stored.success and not stored.unaided
        played = time.perf_counter()

        metrics = self._learn(number, numbers.stop)
        self._iterations, self._played = number + 1, self._played + sum(each.steps for each in outcomes)
        if guided:
            metrics |= {"intervened": guided / steps, "assisted_success": assisted / len(outcomes)}
        if self.guard is not None:
            self.guard.deploy()
            metrics |= self.guard.metrics()
        inference_s = explorer.inference_s
        seconds = {
            "simulate": played - started - inference_s,
            "infer": inference_s,
            "update": time.perf_counter() - played,
        }
        caveat = _RETURNED if self.guard and self.guard.returns > returns else None
        return Iteration(outcomes, sum(each.success for each in outcomes), metrics, seconds, caveat)

    def iterations_left(self) -> int:
        room = self.config.max_actions - self._played - self._longest
        pace = self._played / self._iterations if self._iterations else self._longest
        return 0 if room < 0 else 1 + int(room / pace)

    def warming_up(self, done: int) -> str | None:
        if self.agent.changed:
            return None
        if self.guard and (self.guard.has_searched or self._played >= self.config.warmup_actions):
            return _UNPROVEN
        return "algo.warmup_actions"

    def describe_change(self) -> str | None:
        return self.guard.describe_change() if self.guard else None

    def checkpointed(self) -> None:
        self.buffers.online.prune()

    def state(self) -> dict[str, Tensor]:
        parts = self._snapshot()
        counts = {"iterations": torch.tensor(self._iterations), "played": torch.tensor(self._played)}
        guard = {"guard": self.guard.state()} if self.guard else {}
        return join_parts(parts | {"counts": parts["counts"] | counts} | guard)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        parts = split_parts(state)
        counts = parts["counts"]
        self._iterations, self._played = int(counts["iterations"]), int(counts.get("played", counts["actions"]))
        if self.guard is not None:
            self.guard.load_state(parts.pop("guard"))
        self._schedule.load_parts(parts)
        self._restore(parts)

    def missing(self, state: Mapping[str, Tensor]) -> tuple[list[str], int]:
        held = range(*held_episodes(split_parts(state)))
        return self.buffers.online.faults(held), len(held)

    def _review(self, stop: int) -> Directive | None:
        """Show the guard the episodes before number `stop`."""
        if (guard := self.guard) is None:
            return None
        if guard.episodes < stop:
            for number in range(guard.episodes, stop):
                guard.record(Experience.read(self.buffers.online.path(number)))
            guard.review()
            guard.deploy()
        return guard.directive()

    def _begin(self) -> None:
        """Be ready to learn. The demonstrations are stored."""
        self.buffers.admit_demonstrations()

    def _offer(self, stop: int) -> None:
        """More of the episodes before number `stop` may have been stored."""

    def _refresh(self) -> None:
        """An episode begins, so the agent's weights may change."""

    def _learn(self, number: int, stop: int) -> dict[str, float]:
        """Iteration `number` has stored all the episodes before number `stop`. Returns metrics."""
        schedule, tally = self._schedule, Tally()
        if (directive := self._review(stop)) is not None:
            self.learner.follow(directive)
        schedule.admit(stop)
        generator = torch.Generator().manual_seed(derive_seed("updates", self._seed, number))
        for _ in range(schedule.due):
            tally.note(schedule.update(generator))
        return tally.means() | {"updates": self._updates(), "replay_steps": self.buffers.online.steps}

    def _updates(self) -> int:
        return self.learner.updates

    def _snapshot(self) -> Parts:
        return self._schedule.parts()

    def _restore(self, parts: Parts) -> None:
        self.buffers.online.restore(*held_episodes(parts))
