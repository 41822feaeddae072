"""Episode plans: which start states are played for evaluation, and which for training."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from vla_rl.contracts import EnvSpec, Episode, InputError, SimConfig

_MAX_PLANNED = 1_000_000
_INDICES_PER_SEED = 10**9  # the first block is left to demonstrations


@dataclass(frozen=True)
class SuitePlan:
    """The episodes to evaluate in one suite under one shift."""

    spec: EnvSpec
    shift: str | None = None
    episodes: Sequence[Episode] = ()

    @property
    def title(self) -> str:
        return self.spec.suite + (f", {self.shift} shift" if self.shift else "")

    def describe(self) -> dict[str, Any]:
        """Return its entry in a summary's `suites`."""
        spec = self.spec
        names = {"simulator": spec.simulator, "name": spec.suite, "shift": self.shift}
        return names | {"protocol": dict(spec.protocol), "tasks": [asdict(task) for task in spec.tasks]}


def plan_suites(sims: Sequence[SimConfig], split: str, per_task: int) -> list[SuitePlan]:
    """Return a plan of `per_task` episodes of `split` for each of `sims`, which hold one suite and shift each."""
    suites: list[SuitePlan] = []
    for sim in sims:
        spec, shift = sim.spec(), getattr(sim, "shift", None)
        if spec.group != sim.settings_group:  # else a robot's episodes would pass for repeatable ones
            raise InputError(f'{type(sim).__name__}.spec must return an EnvSpec with group="{sim.settings_group}".')
        suite = SuitePlan(spec, None if shift is None else str(shift), evaluation_plan(spec, split, per_task))
        if suite.title in [each.title for each in suites]:
            raise InputError(f"Two entries of sim.suite are both called {spec.suite}. Evaluate them separately.")
        suites.append(suite)
    return suites


def evaluation_plan(spec: EnvSpec, split: str, per_task: int) -> list[Episode]:
    """Return the first `per_task` episodes of every task in `split`. They are the same for every seed and policy."""
    if per_task * len(spec.tasks) > _MAX_PLANNED:
        raise InputError(
            f"{per_task:,} {split} episodes for each of {len(spec.tasks)} tasks are more than the {_MAX_PLANNED:,} "
            f"that one evaluation plays. Lower {'val' if split == 'val' else 'eval'}.episodes."
        )
    for task in spec.tasks:
        if split == "test" and task.test_states is not None and per_task > task.test_states:
            raise InputError(
                f"eval.episodes is {per_task}, but '{task.name}' has {task.test_states} test start states. "
                f"Set eval.episodes={task.test_states} or fewer."
            )
    return [spec.episode(task.index, split, index) for task in spec.tasks for index in range(per_task)]


def training_plan(spec: EnvSpec, seed: int, numbers: range, tasks: Sequence[int] | None = None) -> list[Episode]:
    """Return a `train` episode for each of `numbers`, with a start state that no other seed or number uses.

    `numbers` counts the episodes of the whole run, so give each iteration a new range. The tasks take turns, unless
    `tasks` gives each episode's position in `spec.tasks`.
    """
    turns = (divmod(n, len(spec.tasks)) for n in numbers) if tasks is None else zip(numbers, tasks, strict=True)
    first = (seed + 1) * _INDICES_PER_SEED
    return [spec.episode(spec.tasks[task].index, "train", first + index) for index, task in turns]
