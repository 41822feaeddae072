"""Which slot plays which episode, where building a task takes seconds and a worker holds neighbouring slots."""

from collections import deque
from collections.abc import Sequence

from vla_rl.contracts import EnvSpec, Episode


class Schedule:
    """The plan, sorted by task, is cut into one run per slot. A slot that is through takes from its nearest.

    Neighbours therefore share tasks, and get the same ones in every plan of the same make-up. The workers
    play no part in this, so their number cannot change which episodes meet in a batch.
    """

    def __init__(self, plan: Sequence[Episode], slots: int, spec: EnvSpec) -> None:
        self._runs: list[deque[int]] = [deque() for _ in range(slots)]
        self._waiting = len(plan)
        positions = {task.index: position for position, task in enumerate(spec.tasks)}
        tasks = [positions[spec.task_of(episode).index] for episode in plan]
        seats = _seats(sorted(set(tasks)))
        for place, number in enumerate(sorted(range(len(plan)), key=lambda number: seats[tasks[number]])):
            self._runs[place * slots // len(plan)].append(number)

    def __len__(self) -> int:
        return self._waiting

    def assign(self, free: Sequence[int]) -> list[tuple[int, int]]:
        """(slot, place in the plan) for as many of the `free` slots as there are episodes left."""
        own = [slot for slot in free if self._runs[slot]]
        through = [slot for slot in free if not self._runs[slot]][: self._waiting - len(own)]
        assigned = [(slot, self._runs[slot].popleft()) for slot in own]
        for slot in through:
            nearest = min((abs(other - slot), other) for other, run in enumerate(self._runs) if run)[1]
            run = self._runs[nearest]
            assigned.append((slot, run.pop() if nearest < slot else run.popleft()))
        self._waiting -= len(assigned)
        return sorted(assigned)


def _seats(tasks: Sequence[int]) -> dict[int, int]:
    """A number below N for each of N tasks: its own modulo N, or a spare one if another has taken that.

    Where each plan takes the next N tasks of a large suite, a task so comes back to the same slots.
    """
    seated = {task % len(tasks): task for task in reversed(tasks)}
    spare = (seat for seat in range(len(tasks)) if seat not in seated)
    return {task: task % len(tasks) if seated[task % len(tasks)] == task else next(spare) for task in tasks}
