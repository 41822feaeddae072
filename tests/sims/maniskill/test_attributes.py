"""What a GPU batch does around a task's `_initialize_episode`. A CPU scene has one slot, and never needs it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vla_rl.contracts import InputError
from vla_rl_sims.maniskill.isolation import changing_only


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list, tuple])
@pytest.mark.parametrize(("slots", "expected"), [([2], [0, 1, 7.5, 3]), ([0, 3], [7.5, 1, 2, 8])])
def test_rows_that_are_assigned_for_some_slots_go_to_those_slots(kind, slots, expected):
    old, new = kind([0, 1, 2, 3]), kind([7.5, 8][: len(slots)])
    task = SimpleNamespace(goal=old, table={"goal": old}, pair=("name", old))
    with changing_only(task, slots, 4):
        task.goal, task.table["goal"], task.pair = new, new, ("name", new)
    for found in (task.goal, task.table["goal"], task.pair[1]):
        assert type(found) is type(old) and list(found) == expected
    assert list(old) == [0, 1, 2, 3]


def test_a_count_that_is_cleared_for_every_slot_goes_on_in_the_others():
    task = SimpleNamespace(held=torch.tensor([4, 5, 6]))
    with changing_only(task, [1], 3):
        task.held = torch.zeros(3, dtype=torch.long)
    assert task.held.tolist() == [4, 0, 6]


def test_what_is_indexed_or_has_no_row_for_each_slot_is_left_as_the_task_wrote_it():
    goal, offset = torch.zeros(3, 2), torch.ones(1, 7)
    task = SimpleNamespace(goal=goal, offset=torch.zeros(1, 7), step=5)
    with changing_only(task, [1], 3):
        task.goal[[1]], task.offset, task.step = 1.0, offset, 0
    assert task.goal is goal and task.offset is offset and task.step == 0


def test_rows_that_do_not_fit_are_refused():
    task = SimpleNamespace(path=torch.zeros(3, 5))
    with pytest.raises(InputError, match=r"\[3, 5\] to \[1, 6\].*self.path\[env_idx\] ="), changing_only(task, [1], 3):
        task.path = torch.zeros(1, 6)
