"""An off-policy iteration: play a few episodes into replay, then update in proportion to their steps."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, Iteration, Setup, StateDict, flatten_state, unflatten_state
from vla_rl.algorithms.off_policy.agent import AgentInput, EncodedObservation, OffPolicyAgent
from vla_rl.algorithms.off_policy.demonstrations import DemoLoader
from vla_rl.algorithms.off_policy.guard import Assignment, Directive, Guard, Role
from vla_rl.algorithms.off_policy.learner import ActorCritic, UpdateMetrics, UpdateSchedule, held_episodes
from vla_rl.algorithms.off_policy.replay import Experience, ReplayBuffers
from vla_rl.contracts import Env, Observation, RunError, Step, derive_seed, require
from vla_rl.evaluation.plans import training_plan
from vla_rl.policy import Memory, concatenate
from vla_rl.rollout.play import EpisodeState, Outcome, Player, play

_HOST = torch.device("cpu")


@dataclass
class _Notes:
    rng: np.random.Generator  # of exploration, apart from the base's noise
    assignment: Assignment
    observations: list[EncodedObservation] = field(default_factory=list)
    steps: list[tuple[Tensor, ...]] = field(default_factory=list)  # choice, executed, intervened, the agent's choice


class Explorer(Player):
    queues_actions = False  # its notes lie among the agents' in an episode's memory, and outlast a takeover

    def __init__(
        self,
        agent: OffPolicyAgent,
        keep: Callable[[EpisodeState, Experience], None],
        on_start: Callable[[], None],
        guard: Guard | None = None,
    ) -> None:
        self._guard = guard
        self._agent, self._keep, self._on_start, self.history = agent, keep, on_start, agent.history
        self.inference_s = 0.0

    @torch.no_grad()
    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        agent, started = self._agent, time.perf_counter()
        agent.require_fit_to_act()
        for each in playing:
            if not each.chunks:
                self._on_start()
                rng = each.rng.spawn(1)[0]
                each.kept[self] = _Notes(rng, self._guard.assign(rng.spawn(1)[0]) if self._guard else Assignment())
        look, notes = self._look(observation, playing), [each.kept[self] for each in playing]
        noise = np.stack(
            [each.assignment.noise * each.rng.standard_normal(agent.choices, np.float32) for each in notes]
        )
        by_actor = torch.tensor([each.assignment.role == Role.ACTOR for each in notes], device=agent.device)
        self._choice = agent.choose(look.encoded, torch.from_numpy(noise).to(agent.device), by_actor)
        self._chunk = chunk = agent.execute(look, self._choice)
        self._note(look.encoded, playing)
        self.inference_s += time.perf_counter() - started
        return chunk

    def on_step(self, step: Step, playing: Sequence[EpisodeState]) -> None:
        rewards, executed = (torch.as_tensor(part).cpu() for part in (step.rewards, step.actions))
        if not torch.equal(rewards.sum(dim=1).float(), torch.as_tensor(step.success).cpu().float()):
            raise RunError(
                "Off-policy RL takes one reward of 1, at a success, and this environment gave another. "
                "Make its reward sparse, or use algo=ppo."
            )
        by_person = torch.zeros(rewards.shape, dtype=torch.bool) if step.intervened is None else step.intervened
        choice, own = (
            self._agent.chosen(self._choice.cpu(), each) for each in (executed, torch.as_tensor(self._chunk))
        )
        parts = choice, executed, torch.as_tensor(by_person).cpu().any(dim=1), own
        for row, each in enumerate(playing):
            each.kept[self].steps.append(tuple(part[row].clone() for part in parts))

        if not (ended := [row for row in range(len(playing)) if step.terminated[row] or step.truncated[row]]):
            return
        # The base is asked now, while its queue is this episode's: the critics' targets need its next action.
        over = [playing[row] for row in ended]
        last = self._look(step.observation.take(ended), over)
        self._note(last.encoded, over)
        for row, each in zip(ended, over, strict=True):
            notes: _Notes = each.kept[self]
            choices, done, intervened, own = (torch.stack(part) for part in zip(*notes.steps, strict=True))
            facts = each.steps + int(step.steps[row]), bool(step.success[row]), bool(step.terminated[row])
            episode = Experience(concatenate(notes.observations), choices, done, intervened, *facts)
            if intervened.any():
                episode = replace(episode, proposed=own)
            if self._guard is not None:
                assigned = notes.assignment
                affine = torch.tensor(assigned.affine) if assigned.affine else None
                episode = replace(episode, role=int(assigned.role), affine=affine)
            self._keep(each, episode)

    def _look(self, observation: Observation, playing: Sequence[EpisodeState]) -> AgentInput:
        affine = torch.tensor([each.kept[self].assignment.affine for each in playing])
        memories = [Memory(each.rng, each.kept) for each in playing]
        return self._agent.look(observation, memories, affine.to(self._agent.device))

    def _note(self, encoded: EncodedObservation, playing: Sequence[EpisodeState]) -> None:
        encoded = encoded.to(_HOST)
        for row, each in enumerate(playing):
            each.kept[self].observations.append(encoded[row : row + 1].map(torch.clone))


_RETURNED = (
    "Exploring fell clearly below the base policy, so the run returned to the base and began to learn anew. "
    "`returns_to_base` in metrics.jsonl counts how often."
)
_UNPROVEN = "its search for a change that beats the base policy"


class OffPolicy(Algorithm):
    """Acting and learning take turns. `Concurrent` overrides the private methods, so that they overlap."""

    agent: OffPolicyAgent

    def __init__(
        self, agent: OffPolicyAgent, learner: ActorCritic, setup: Setup, remark: str, guard: Guard | None
    ) -> None:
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
            DemoLoader(self.config, agent, setup, self.buffers),
            UpdateSchedule(learner, self.buffers),
        )
        self._iterations = self._played = 0  # those that are complete, and their actions

    def prepare(self, env: Env) -> tuple[str, ...]:
        seeing = "the policy's frozen features" if self.agent.agent_spec.senses.frozen else "an encoder of its own"
        learning = f"It learns on {seeing}, with a discount of {self.config.discount:.4g} per step."
        return f"{learning} {self._remark}".strip(), *self._intake.plan

    def iterate(self, env: Env, number: int, on_finish: Callable[[Outcome], None]) -> Iteration:
        config, replay, started = self.config, self.buffers.online, time.perf_counter()
        numbers = range(number * config.episodes, (number + 1) * config.episodes)
        plan = dict(zip(numbers, training_plan(env.spec, self._seed, numbers), strict=True))
        replay.discard_damaged(numbers)
        # What an interrupted run had finished is not played again.
        missing = [each for each in numbers if not replay.path(each).exists()]

        def keep(playing: EpisodeState, episode: Experience) -> None:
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
        return flatten_state(parts | {"counts": parts["counts"] | counts} | guard)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        parts = unflatten_state(state)
        counts = parts["counts"]
        self._iterations, self._played = int(counts["iterations"]), int(counts.get("played", counts["actions"]))
        if self.guard is not None:
            self.guard.load_state(parts.pop("guard"))
        self._schedule.load_parts(parts)
        self._restore(parts)

    def missing(self, state: Mapping[str, Tensor]) -> tuple[list[str], int]:
        held = range(*held_episodes(unflatten_state(state)))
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
        schedule, tally = self._schedule, UpdateMetrics()
        if (directive := self._review(stop)) is not None:
            self.learner.follow(directive)
        schedule.admit(stop)
        generator = torch.Generator().manual_seed(derive_seed("updates", self._seed, number))
        for _ in range(schedule.due):
            tally.note(schedule.update(generator))
        return tally.means() | {"updates": self._updates(), "replay_steps": self.buffers.online.steps}

    def _updates(self) -> int:
        return self.learner.updates

    def _snapshot(self) -> StateDict:
        return self._schedule.parts()

    def _restore(self, parts: StateDict) -> None:
        self.buffers.online.restore(*held_episodes(parts))
