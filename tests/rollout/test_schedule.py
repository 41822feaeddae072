import numpy as np
import pytest

from vla_rl.contracts import ActionSpec, EnvSpec, Episode, Task
from vla_rl.envs.schedule import SlotSchedule
from vla_rl.evaluation.plans import training_plan

SPEC = EnvSpec("toy", "suite", tuple(Task(index, "", "", 1) for index in range(90)), {}, {}, ActionSpec())


def played(plan, slots, rng):
    """The places that each slot gets, when episodes take random times."""
    schedule, given, left = SlotSchedule(plan, slots, SPEC), [[] for _ in range(slots)], np.zeros(slots, int)
    while schedule:
        for slot, number in schedule.assign(np.flatnonzero(left <= 0).tolist()):
            given[slot].append(number)
            left[slot] = rng.integers(10, 30)
        assert not schedule or (left > 0).all(), "no slot idles while an episode waits"
        left -= 1
    return given


def interleaved(tasks, each):
    return [Episode("suite", task, "train", index) for index in range(each) for task in range(tasks)]


@pytest.mark.parametrize("seed", range(20))
def test_every_episode_is_played_exactly_once(seed):
    rng = np.random.default_rng(seed)
    plan = interleaved(rng.integers(1, 7), rng.integers(1, 9))
    given = played(plan, int(rng.integers(1, 20)), rng)
    assert sorted(number for run in given for number in run) == list(range(len(plan)))


@pytest.mark.parametrize(("slots", "workers"), [(4, 2), (16, 4), (40, 5)])
def test_a_worker_meets_few_more_than_its_share_of_the_tasks_over_many_plans(slots, workers):
    plan, rng, met = interleaved(20, 4), np.random.default_rng(0), [set() for _ in range(workers)]
    for _ in range(10):
        for slot, run in enumerate(played(plan, slots, rng)):
            met[slot * workers // slots] |= {plan[number].task for number in run}
    assert np.mean([len(tasks) for tasks in met]) <= 20 / workers + 4, "two from each neighbour"


def test_a_short_plan_is_spread_over_all_workers():
    assert [slot for slot, _ in SlotSchedule(interleaved(1, 4), 16, SPEC).assign(range(16))] == [0, 4, 8, 12]


def test_tasks_that_take_turns_come_back_to_the_same_workers():
    """Each of 16 workers has 90 / 16 tasks as its share. One that got whatever came first would meet half of all."""
    met = [set() for _ in range(16)]
    for first in range(0, 45 * 32, 32):
        plan = training_plan(SPEC, 0, range(first, first + 32))
        for slot, number in SlotSchedule(plan, 64, SPEC).assign(range(64)):
            met[slot // 4].add(plan[number].task)
    assert np.median([len(tasks) for tasks in met]) == 6
