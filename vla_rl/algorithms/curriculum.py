"""Choosing training tasks by their recent success rates (VLA-RL)."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import EnvSpec, Episode, derive_seed
from vla_rl.evaluation.plans import training_plan
from vla_rl.rollout.play import Outcome

CURRICULA: dict[str, Callable[[Tensor], Tensor]] = {
    "exponential": lambda success: 0.5 - success,  # the paper's formula
    "failure": lambda success: (1 - success).log(),  # its code's
    "frontier": lambda success: (success * (1 - success)).log(),  # the only one that peaks at 50%
}
"""Each task's log-weight, at temperature 1."""

_MEMORY = 32  # episodes of a task, roughly, that its success rate covers


def task_probabilities(success: Tensor, curriculum: str, temperature: float) -> Tensor:
    return (CURRICULA[curriculum](success) / temperature).softmax(dim=0)


class Curriculum:
    """Plans training episodes, and weights their tasks by the rule `name`. With none, the tasks take turns."""

    def __init__(self, name: str | None, temperature: float, seed: int) -> None:
        self._name, self._temperature, self._seed = name, temperature, seed
        self._counts: dict[int, tuple[float, float]] = {}  # by task: fading successes and episodes
        self._spec: EnvSpec | None = None  # of the latest plan, which numbers the tasks of several suites

    def plan(self, spec: EnvSpec, numbers: range) -> list[Episode]:
        """Return the training episodes with these numbers."""
        self._spec = spec
        if self._name is None:
            return training_plan(spec, self._seed, numbers)
        edges = self._probabilities(spec).cumsum(dim=0)[:-1].numpy()
        # Evenly spaced points give each task its share to within one episode.
        offset = np.random.default_rng(derive_seed("curriculum", self._seed, numbers.start)).random()
        tasks = np.searchsorted(edges, (np.arange(len(numbers)) + offset) / len(numbers), side="right")
        return training_plan(spec, self._seed, numbers, tasks.tolist())

    def draw(self, spec: EnvSpec, numbers: range) -> list[Episode]:
        """As `plan`, but each task is drawn on its own, so that any part of the plan is a fair sample."""
        rng = np.random.default_rng(derive_seed("tasks", self._seed, numbers.start))
        tasks = rng.choice(len(spec.tasks), len(numbers), p=self._probabilities(spec).numpy())
        return training_plan(spec, self._seed, numbers, tasks.tolist())

    def observe(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes if self._name else ():
            task = self._spec.task_of(outcome.episode).index if self._spec else outcome.episode.task
            wins, total = (count * (1 - 1 / _MEMORY) for count in self._counts.get(task, (0.0, 0.0)))
            self._counts[task] = (wins + outcome.success, total + 1)

    def state_dict(self) -> dict[str, Tensor]:
        return {str(task): torch.tensor(counts, dtype=torch.float64) for task, counts in self._counts.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._counts = {int(task): (float(wins), float(total)) for task, (wins, total) in state.items()}

    def _probabilities(self, spec: EnvSpec) -> Tensor:
        counts = torch.tensor([self._counts.get(task.index, (0.0, 0.0)) for task in spec.tasks], dtype=torch.float64)
        # Laplace's estimate is never 0 or 1, so no task is dropped for good.
        success = (counts[:, 0] + 1) / (counts[:, 1] + 2)
        if self._name is None:
            return torch.full_like(success, 1 / len(success))
        return task_probabilities(success, self._name, self._temperature)
