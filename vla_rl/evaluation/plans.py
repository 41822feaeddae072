"""Which episodes to play."""

from collections.abc import Sequence

from vla_rl.contracts import EnvSpec, Episode, InputError

_INDICES_PER_SEED = 10**9  # the first block is left to demonstrations


def evaluation_plan(spec: EnvSpec, split: str, per_task: int) -> list[Episode]:
    """The first `per_task` start states of every task: the same for every seed and policy."""
    for task in spec.tasks:
        if split == "test" and task.test_states is not None and per_task > task.test_states:
            raise InputError(
                f"eval.episodes is {per_task}, but '{task.name}' has {task.test_states} test start states. "
                f"Set eval.episodes={task.test_states} or fewer."
            )
    return [Episode(spec.suite, task.index, split, index) for task in spec.tasks for index in range(per_task)]


def training_plan(spec: EnvSpec, seed: int, numbers: range, tasks: Sequence[int] | None = None) -> list[Episode]:
    """Start states that no other seed or number uses. The tasks take turns, unless `tasks` gives their places."""
    turns = (divmod(n, len(spec.tasks)) for n in numbers) if tasks is None else zip(numbers, tasks, strict=True)
    first = (seed + 1) * _INDICES_PER_SEED
    return [Episode(spec.suite, spec.tasks[task].index, "train", first + index) for index, task in turns]
