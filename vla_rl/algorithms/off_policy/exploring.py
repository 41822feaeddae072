"""Playing exploratory episodes, and handing each over as soon as it ends."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.agent import Look, OffPolicyAgent
from vla_rl.algorithms.off_policy.experience import Experience
from vla_rl.algorithms.off_policy.guard import Assignment, Guard, Role
from vla_rl.algorithms.off_policy.inputs import Percept
from vla_rl.contracts import Observation, RunError, Step
from vla_rl.policy import Memory
from vla_rl.policy.batch import concatenate
from vla_rl.rollout.play import Actor, Playing

_HOST = torch.device("cpu")


@dataclass
class _Notes:
    rng: np.random.Generator  # of exploration, apart from the base's noise
    assignment: Assignment
    percepts: list[Percept] = field(default_factory=list)
    steps: list[tuple[Tensor, ...]] = field(default_factory=list)  # choice, executed, intervened, the agent's choice


class Explorer(Actor):
    queues_actions = False  # its notes lie among the agents' in an episode's memory, and outlast a takeover

    def __init__(
        self,
        agent: OffPolicyAgent,
        keep: Callable[[Playing, Experience], None],
        on_start: Callable[[], None],
        guard: Guard | None = None,
    ) -> None:
        self._guard = guard
        self._agent, self._keep, self._on_start, self.history = agent, keep, on_start, agent.history
        self.inference_s = 0.0

    @torch.no_grad()
    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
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
        self._choice = agent.choose(look.percept, torch.from_numpy(noise).to(agent.device), by_actor)
        self._chunk = chunk = agent.execute(look, self._choice)
        self._note(look.percept, playing)
        self.inference_s += time.perf_counter() - started
        return chunk

    def witness(self, step: Step, playing: Sequence[Playing]) -> None:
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
        self._note(last.percept, over)
        for row, each in zip(ended, over, strict=True):
            notes: _Notes = each.kept[self]
            choices, done, intervened, own = (torch.stack(part) for part in zip(*notes.steps, strict=True))
            facts = each.steps + int(step.steps[row]), bool(step.success[row]), bool(step.terminated[row])
            episode = Experience(concatenate(notes.percepts), choices, done, intervened, *facts)
            if intervened.any():
                episode = replace(episode, proposed=own)
            if self._guard is not None:
                assigned = notes.assignment
                affine = torch.tensor(assigned.affine) if assigned.affine else None
                episode = replace(episode, role=int(assigned.role), affine=affine)
            self._keep(each, episode)

    def _look(self, observation: Observation, playing: Sequence[Playing]) -> Look:
        affine = torch.tensor([each.kept[self].assignment.affine for each in playing])
        memories = [Memory(each.rng, each.kept) for each in playing]
        return self._agent.look(observation, memories, affine.to(self._agent.device))

    def _note(self, percept: Percept, playing: Sequence[Playing]) -> None:
        percept = percept.to(_HOST)
        for row, each in enumerate(playing):
            each.kept[self].percepts.append(percept[row : row + 1].map(torch.clone))
