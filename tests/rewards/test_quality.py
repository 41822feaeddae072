import math

import numpy as np
import pytest
from scipy.special import expit

from tests.rewards.made import beyond, labelled
from vla_rl.rewards.quality import best_threshold, other_task_rate, rates


def f_half(accepted, success):
    return 1.25 * (accepted & success).sum() / (accepted.sum() + 0.25 * success.sum())


@pytest.mark.parametrize("seed", range(5))
def test_no_cut_has_a_better_f_score_than_the_chosen_one(seed):
    rng = np.random.default_rng(seed)
    success = rng.random(200) < 0.2
    probabilities = expit(np.round(rng.normal(2.0 * success), 1))  # with ties
    best = max(f_half(probabilities >= cut, success) for cut in probabilities)
    assert f_half(probabilities > best_threshold(probabilities, success), success) == pytest.approx(best)


def test_separated_classes_are_cut_halfway_in_logits():
    success = np.array([False, False, True, True])
    assert best_threshold(expit(np.array([-9.0, -2.0, 6.0, 7.0])), success) == pytest.approx(expit(2.0))
    assert best_threshold(success.astype(float), success) == pytest.approx(0.5)
    assert 0 < best_threshold(np.zeros(4), success) < best_threshold(np.ones(4), success) < 1


def test_rates_count_frames_and_episodes():
    table = [  # labels, verdicts, whether it is an episode
        ([0, 0, 1], [0, 1, 1], True),
        ([0, 1, 1], [0, 0, 1], True),
        ([0, 0, 0], [1, 1, 0], True),
        ([0, 0], [0, 0], True),
        ([1], [1], True),
        ([0], [1], False),
    ]
    found = rates([labelled(row[0], is_episode=row[2]) for row in table], [np.array(row[1], bool) for row in table])
    assert {name: (rate.count, rate.of) for name, rate in found.items()} == {
        "precision": (3, 7),
        "recall": (3, 4),
        "false_positive_frames": (4, 9),
        "false_positive_episodes": (2, 4),
        "rewarded_failures": (1, 2),
    }
    z = 1.959964
    half = z * math.sqrt(3 * 1 / 4 + z**2 / 4)
    assert found["recall"].ci95 == pytest.approx([(3 + z**2 / 2 + side * half) / (4 + z**2) for side in (-1, 1)])


def test_a_rate_of_nothing_is_none():
    found = rates([labelled([0], is_episode=False), labelled([1], is_episode=False)], [np.zeros(1, bool)] * 2)
    assert {name for name in found if found[name] is None} == {
        "precision",
        "false_positive_episodes",
        "rewarded_failures",
    }


def test_a_classifier_that_ignores_the_instruction_accepts_every_other_task():
    found = other_task_rate(beyond(50), [labelled([0, 1]), labelled([0, 0]), labelled([0, 1, 1], instruction="go on")])
    assert (found.count, found.of) == (2, 2)
