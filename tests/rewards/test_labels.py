from collections import Counter

import numpy as np
import pytest
import torch

from tests.rewards.made import LINE, beyond, labelled
from tests.toy_sims import LineConfig, LinesConfig
from vla_rl.algorithms.classifier import Batches, shifted
from vla_rl.contracts import InputError
from vla_rl.rewards.labels import ClassifierConfig, labelling_plan, play_labels, split
from vla_rl.rollout.play import Player


class Steady(Player):
    """Even start states pass the goal at the third action. Odd ones stand still for all six."""

    def __init__(self, chunk):
        self.chunk = chunk

    def act(self, observation, playing):
        return np.array([[[1.0 - each.episode.index % 2, 0.0]] * self.chunk for each in playing])


@pytest.mark.parametrize("sim", [LineConfig(slots=3), LinesConfig(slots=3, tensors=True)], ids=["local", "lockstep"])
@pytest.mark.parametrize("chunk", [1, 4])
def test_a_simulator_labels_every_frame_once_and_failed_episodes_are_kept(sim, chunk):
    played = play_labels(sim.open(), Steady(chunk), LINE, labelling_plan(sim.spec(), 4, 0), 0.0, seed=0)
    assert [each.instruction for each in played] == ["go right", "go on"] * 2
    assert [each.success.tolist() for each in played] == [[False] * 3 + [True]] * 2 + [[False] * 7] * 2
    counted = [each.frames.images["scene"][:, 0, 0, 0].tolist() for each in played]
    assert counted == [[0, 1, 2, 3]] * 2 + [[0, 1, 2, 3, 4, 5, 6]] * 2


def test_slips_upset_their_share_of_episodes_whatever_the_chunk():
    def paths(chunk):
        plan = labelling_plan(LineConfig().spec(), 200, 0)
        labels = play_labels(LineConfig().open(), Steady(chunk), LINE, plan, 0.3, seed=0)
        return [each.frames.state["x"][:, 0].tolist() for each in labels]

    single = paths(1)
    still = [path for number, path in enumerate(single) if number // 2 % 2]
    assert 16 <= sum(len(set(path)) > 1 for path in still) <= 44  # 3 sigma of Binomial(100, 0.3)
    assert paths(4) == single


def test_whole_episodes_are_split_in_proportion_by_task_and_outcome():
    kinds = [(task, success) for task in ("go right", "go on") for success in (0, 1)]
    episodes = [labelled([0, success], f"{task}{success}-{n}", task) for task, success in kinds for n in range(20)]
    parts = split(episodes, ClassifierConfig(), seed=0)
    assert sorted(each.name for part in parts.values() for each in part) == sorted(each.name for each in episodes)
    for name, count in (("train", 12), ("val", 3), ("test", 5)):
        assert Counter((each.instruction, each.success[-1]) for each in parts[name]) == dict.fromkeys(kinds, count)
    assert {each.name for each in split(episodes, ClassifierConfig(), 1)["test"]} != {e.name for e in parts["test"]}


def test_three_episodes_of_each_label_are_the_least():
    episodes = [labelled([success]) for success in (0, 0, 0, 1, 1, 1)]
    parts = split(episodes, ClassifierConfig(), seed=0)
    assert [sorted(each.success[0] for each in part) for part in parts.values()] == [[False, True]] * 3
    with pytest.raises(InputError, match="Only 2 of the 5 episodes show success"):
        split(episodes[:-1], ClassifierConfig(), seed=0)


@pytest.mark.parametrize(("exclusive", "mistold_share"), [(True, 0.25), (False, 0.0)])
def test_half_a_batch_shows_success_and_the_rest_favours_hard_failures(exclusive, mistold_share):
    """The hardest sixteenth of 32 failures are the last two. The pool of all failures holds them too."""
    batches = Batches([labelled([0] * 32 + [1])], LINE, ClassifierConfig(batch_size=4000, exclusive_tasks=exclusive))
    batches.mine(beyond(20), rng := np.random.default_rng(0))
    batch, labels = batches.draw(torch.device("cpu"), rng)
    x, mistold = batch.state[:, 0].numpy(), batch.tasks.numpy() == 1
    assert labels.sum() == 2000 and np.array_equal(labels == 1, (x == 132) & ~mistold)
    found, pool = [(x < 30).sum(), np.isin(x, [30, 31]).sum(), (mistold & (x == 132)).sum()], (1 - mistold_share) / 2
    assert np.array(found) / 2000 == pytest.approx([pool * 15 / 16, pool * 17 / 16, mistold_share], abs=0.035)


def test_a_shift_moves_each_picture_by_up_to_two_of_64_pixels_and_repeats_its_edge():
    rows, columns = np.indices((64, 64))
    frames = torch.tensor(np.stack([rows, columns, rows], axis=-1), dtype=torch.uint8).expand(150, 2, 64, 64, 3)
    moved, offsets = shifted(frames, np.random.default_rng(0)).flatten(0, 1).numpy().astype(int), set()
    for each in moved:
        down, right = each[32, 32, :2] - 32
        assert np.array_equal(each[..., :2], np.stack([rows + down, columns + right], axis=-1).clip(0, 63))
        offsets.add((down, right))
    assert offsets == {(down, right) for down in range(-2, 3) for right in range(-2, 3)}
