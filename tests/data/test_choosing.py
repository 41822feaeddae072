"""Choosing recorded episodes by split and outcome, and their actions by who acted."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.data import layouts, script
from tests.data.script import read
from tests.data.test_as_experience import Watcher
from vla_rl.algorithms.off_policy.demonstrations import as_experience
from vla_rl.algorithms.off_policy.replay import targets_of
from vla_rl.contracts import Camera, InputError
from vla_rl.data.config import DataConfig
from vla_rl.data.examples import read_ahead
from vla_rl.data.lerobot.writer import DatasetWriter
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy.conventions import LIBERO
from vla_rl.runs.recording import TrainingRecording

HELPED = np.array([0, 0, 1, 1, 0, 1], bool)


def writer(root):
    return DatasetWriter(root, script.spec(), LIBERO, video=False)


def rescued(**fields):
    proposed = np.full((6, 7), 0.25, np.float32)
    given = {"intervened": HELPED, "actor": "policy", "terminated": True, "proposed": proposed} | fields
    return script.played(0, rows=7, **given)


def test_a_robots_val_and_test_episodes_are_kept_apart_and_used_only_on_request(tmp_path):
    recording = TrainingRecording(tmp_path, script.spec("robot"), gib=None)
    for split in ("test", "train", "val", "train"):  # a robot that plays an episode again has played a new one
        recording.add(script.played(0, split=split))

    def splits(path, **keys):
        return [each.episode.split for each in read(path, **keys).episodes]

    assert splits(tmp_path) == splits(tmp_path / "recorded", split="all") == ["train", "train"]
    assert "2 val and test episodes" in read(tmp_path).notes[0]
    assert splits(tmp_path, split="val") == ["val"] and len(splits(tmp_path, split="all")) == 4
    with pytest.raises(InputError, match=r"only 2 val and test episodes.*data.split=all"):
        read(tmp_path / "recorded-held-out")
    with pytest.raises(InputError, match=r"Unknown data\.split"):
        read(tmp_path, split="valid")


def test_failures_can_be_chosen_alone(tmp_path):
    for success in (True, False):
        script.record(writer(tmp_path), 0, success)
    data = read_demonstrations(DataConfig(str(tmp_path), successes=False), to_imitate=True)
    assert [each.success for each in data.episodes] == [False]
    with pytest.raises(InputError, match=r"data\.failures"):
        DataConfig(str(tmp_path), successes=False, failures=False)


def test_only_a_persons_stretches_are_read_each_with_its_true_frames_and_ending(tmp_path):
    writer(tmp_path).add(rescued())
    writer(tmp_path).add(rescued(intervened=np.zeros(6, bool)))
    first, last = read_demonstrations(DataConfig(str(tmp_path), acted_by="person"), to_imitate=True).episodes
    script.assert_follows_the_script(first, 0, rows=2, start=2)
    script.assert_follows_the_script(last, 0, rows=1, start=5)
    assert [(each.success, each.terminated) for each in (first, last)] == [(False, False), (True, True)]
    for part, times in ((first, [2, 3, 4]), (last, [5, 6])):
        greys = part.observations(include_final=True).images["scene"][:, -1, -1, 0]
        assert greys.tolist() == [30 + 25 * time for time in times]


def test_a_stretch_sees_the_true_frames_before_it_turned_like_its_own():
    part = rescued().parts_by(["person"])[0]
    cameras = dict.fromkeys(script.ROLES, Camera("", mirror=True))
    for loaded in read_ahead([part], cameras, ahead=4, threads=1):
        seen, _ = loaded.with_history(4)
        found = np.concatenate([each.images["scene"] for each in (*seen.earlier, seen)])
    assert np.array_equal(found, script.frames(0, 3, "scene")[[0, 0, 1, 2], :, ::-1])


def test_a_policys_stretch_fails_where_a_person_takes_over():
    parts = rescued().parts_by(["policy"])
    assert [(len(each), each.success, each.terminated) for each in parts] == [(2, False, True), (1, False, True)]


def test_an_actor_that_is_unknown_absent_or_not_stored_is_refused(tmp_path):
    writer(tmp_path / "ours").add(rescued())
    for path, keys, message in (
        (tmp_path / "ours", {"acted_by": "human"}, "policy, expert, person"),
        (tmp_path / "ours", {"acted_by": "expert"}, "left under data.acted_by=expert"),
        (layouts.lerobot_v2(tmp_path / "v2", video=False), {"acted_by": "person", "conventions": "libero"}, "not say"),
    ):
        with pytest.raises(InputError, match=message):
            read(path, **keys)


def test_replay_never_credits_a_stored_policy_with_its_rescue(tmp_path):
    writer(tmp_path).add(rescued())
    targets = targets_of(as_experience(read(tmp_path).episodes[0], Watcher(), 0), 0.5, 9, learns_from_people=True)
    assert not targets.rewards.any() and not targets.discounts.any()  # the last action was overruled too
    assert targets.choices[[2, 5]].eq(0.25).all() and targets.choices[3].equal(torch.tensor(script.actions(0, 6)[3]))


@pytest.mark.parametrize("actor", ["person", "expert"])
def test_replay_credits_a_demonstrator_with_every_step_even_after_a_pause(actor):
    targets = targets_of(as_experience(replace(rescued(), actor=actor), Watcher(), 0), 0.5, 9, learns_from_people=True)
    assert targets.rewards.tolist() == [0.5**left for left in range(5, -1, -1)] and targets.guided.all()
