from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from tests.off_policy.toys import numbered_episode
from vla_rl.algorithms.off_policy.replay import Replay
from vla_rl.contracts import InputError

GAMMA = 0.9


def filled(folder, episodes, capacity=1000, n=3, on_disk=False):
    replay = Replay(folder, capacity, GAMMA, n, on_disk)
    for number, episode in enumerate(episodes):
        replay.store(number, numbered_episode(number, *episode))
        replay.admit()
    return replay


def draw(replay, size):
    return replay.draw(size, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("seed", "n"), [(0, 1), (1, 3), (2, 5), (3, 20)])
def test_n_step_returns_never_cross_an_episode_however_the_ring_has_turned(tmp_path, seed, n, on_disk):
    rng = np.random.default_rng(seed)
    episodes = [(int(rng.integers(1, 9)), bool(rng.random() < 0.4), bool(rng.random() < 0.4)) for _ in range(25)]
    batch = draw(filled(tmp_path, episodes, capacity=43, n=n, on_disk=on_disk), 300)
    for row, (number, time) in enumerate(batch.encoded.vector.int().tolist()):
        steps, success, failure = episodes[number]
        reward, weight, later = 0.0, 1.0, time
        while later < min(time + n, steps):  # one step at a time, as the definition has it
            later += 1
            reward += weight * (success and later == steps)
            weight *= 0 if later == steps and (success or failure) else GAMMA
        assert time < steps
        assert batch.later.vector[row].tolist() == (-batch.later.base[row]).tolist() == [number, later]
        assert (batch.reward[row], batch.discount[row]) == pytest.approx((reward, weight))
        assert batch.choice[row].tolist() == [number + 0.5, time + 0.5]
    for encoded in (batch.encoded, batch.later):
        assert torch.equal(encoded.frames, encoded.vector.byte()[..., None, None, None].expand_as(encoded.frames))


def test_the_oldest_episodes_go_whole_and_every_other_step_is_equally_likely(tmp_path):
    replay = filled(tmp_path, [(6,), (6,), (1,), (9,), (3,)], capacity=20)
    counts = Counter(map(tuple, draw(replay, 13_000).encoded.vector.int().tolist()))
    assert counts.keys() == {(2, 0), *((3, time) for time in range(9)), *((4, time) for time in range(3))}
    assert replay.steps == 13 and chisquare(list(counts.values())).pvalue > 0.01


def test_files_outlive_their_episodes_until_pruned_and_restore_the_same_draws(tmp_path):
    replay = filled(tmp_path, [(6,), (6,), (1,), (9,), (3,)], capacity=20)
    assert len(list(tmp_path.iterdir())) == 5
    replay.prune()
    assert len(list(tmp_path.iterdir())) == 5, "the checkpoint before this one may need them"
    replay.prune()
    assert len(list(tmp_path.iterdir())) == 3
    again = Replay(tmp_path, 20, GAMMA, 3, on_disk=True)
    again.restore(replay.oldest, replay.next)
    assert all(map(torch.equal, draw(again, 50).tensors(), draw(replay, 50).tensors()))


def test_a_lost_episode_is_left_out_and_the_others_go_in_their_turn(tmp_path):
    filled(tmp_path, [(6,), (6,), (1,), (9,), (3,)], capacity=20).path(1).unlink()
    replay = Replay(tmp_path, 20, GAMMA, 3, on_disk=True)
    assert len(replay.faults(range(5))) == 1
    replay.restore(0, 3)
    assert replay.steps == 7 and set(draw(replay, 200).encoded.vector[:, 0].tolist()) == {0, 2}
    replay.admit(), replay.admit()
    assert replay.steps == 13 and set(draw(replay, 500).encoded.vector[:, 0].tolist()) == {2, 3, 4}


def test_a_stored_episode_takes_little_more_than_each_of_its_frames_once(tmp_path):
    size = filled(tmp_path, [(200,)]).path(0).stat().st_size
    assert 1 < size / (201 * 2 * 8 * 8 * 3) < 1.2


def test_interventions_can_be_drawn_alone_until_their_episode_goes(tmp_path):
    replay = filled(tmp_path, [(4, False, False, (0,)), (4, False, False, (1, 3)), (4,)], capacity=10)
    found = replay.draw_guided(40, torch.Generator().manual_seed(0)).encoded.vector.tolist()
    assert replay.guided == 2 and set(map(tuple, found)) == {(1, 1), (1, 3)}


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:700])])
def test_a_lost_or_cut_file_is_named(tmp_path, harm):
    replay = filled(tmp_path, [(5,)], on_disk=True)
    harm(replay.path(0))
    with pytest.raises(InputError, match=r"00000000\.safetensors is missing, truncated or damaged"):
        draw(replay, 20)
    assert "00000000.safetensors is missing, truncated or damaged" in replay.faults([0])[0]
