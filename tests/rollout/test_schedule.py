import numpy as np
import pytest

from vla_rl.contracts import Episode
from vla_rl.rollout.schedule import Schedule


def played(plan, slots, rng):
    """The places that each slot gets, when episodes take random times."""
    schedule, given, left = Schedule(plan, slots), [[] for _ in range(slots)], np.zeros(slots, int)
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
    assert [slot for slot, _ in Schedule(interleaved(1, 4), 16).assign(range(16))] == [0, 4, 8, 12]
