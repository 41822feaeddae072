from collections import Counter

import pytest
import torch

from tests.toy_sims import LineConfig
from vla_rl.algorithms.curriculum import Curriculum, task_probabilities
from vla_rl.contracts import Episode
from vla_rl.rollout.play import Outcome


@pytest.mark.parametrize(
    ("name", "expected"),
    [("exponential", (0.506, 0.307, 0.186)), ("failure", (2 / 3, 1 / 3, 0)), ("frontier", (0, 1, 0))],
)
def test_the_weights_of_an_unsolved_a_half_solved_and_a_solved_task(name, expected):
    assert task_probabilities(torch.tensor([0, 0.5, 1]), name, 1.0).tolist() == pytest.approx(expected, abs=1e-3)


def test_episodes_go_to_the_failing_task_and_follow_when_that_changes():
    spec, curriculum = LineConfig().spec(), Curriculum("failure", 1.0, seed=0)
    assert Counter(episode.task for episode in curriculum.plan(spec, range(100))) == {0: 50, 1: 50}
    starts = set()
    for solved in (0, 1):
        curriculum.observe([Outcome(Episode("line", task, "train", 0), task == solved, 1) for task in (0, 1) * 200])
        plan = curriculum.plan(spec, range(100 * solved, 100 * solved + 100))
        assert 2 <= sum(episode.task == solved for episode in plan) <= 4, "about 1 in 34, and never none"
        starts |= {episode.start_seed for episode in plan}
    assert len(starts) == 200
