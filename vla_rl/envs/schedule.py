"""Decide which slot plays which episode, so that a worker seldom has to build another task."""

from collections import deque
from collections.abc import Sequence

from vla_rl.contracts import EnvSpec, Episode


class SlotSchedule:
    """Sorts the plan by task and cuts it into one queue per slot. An idle slot takes from the nearest queue.

    Neighbouring slots, which share a worker, therefore share tasks, and get the same ones in every similar plan. The
    workers play no part in this, so their number cannot change which episodes meet in a batch.
    """

    def __init__(self, plan: Sequence[Episode], slots: int, spec: EnvSpec) -> None:
        self._queues: list[deque[int]] = [deque() for _ in range(slots)]
        self._waiting = len(plan)
        positions = {task.index: position for position, task in enumerate(spec.tasks)}
        tasks = [positions[spec.task_of(episode).index] for episode in plan]
        seats = _task_positions(sorted(set(tasks)))
        for place, number in enumerate(sorted(range(len(plan)), key=lambda number: seats[tasks[number]])):
            self._queues[place * slots // len(plan)].append(number)

    def __len__(self) -> int:
        return self._waiting

    def assign(self, free: Sequence[int]) -> list[tuple[int, int]]:
        """Return (slot, index in the plan) for as many of the `free` slots as there are episodes left."""
        own = [slot for slot in free if self._queues[slot]]
        idle = [slot for slot in free if not self._queues[slot]][: self._waiting - len(own)]
        assigned = [(slot, self._queues[slot].popleft()) for slot in own]
        for slot in idle:
            nearest = min((abs(other - slot), other) for other, queue in enumerate(self._queues) if queue)[1]
            queue = self._queues[nearest]
            assigned.append((slot, queue.pop() if nearest < slot else queue.popleft()))
        self._waiting -= len(assigned)
        return sorted(assigned)


def _task_positions(tasks: Sequence[int]) -> dict[int, int]:
    """Return a position below N for each of N tasks: its number modulo N, or a spare one if that is taken.

    Where each plan takes the next N tasks of a large suite, a task thus comes back to the same slots.
    """
    seated = {task % len(tasks): task for task in reversed(tasks)}
    spare = (seat for seat in range(len(tasks)) if seat not in seated)
    return {task: task % len(tasks) if seated[task % len(tasks)] == task else next(spare) for task in tasks}
