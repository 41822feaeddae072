"""Recordings without `final/` open whole and go on. Commit 248ffa1 made them, from `tests.data.script` and the toys."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import vla_rl
from tests.cli.test_collect import SOME_FAIL, episodes_of
from tests.data import script
from tests.data.script import read
from vla_rl.commands.collect import _robot_dataset
from vla_rl.policy.conventions import LIBERO
from vla_rl.rewards.label_files import read_labels
from vla_rl.rewards.labels import ClassifierConfig, LabelsConfig


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("248ffa1-recordings.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_robots_last_row_is_read_as_an_observation_and_an_episode_without_an_action_is_left_out():
    data = read("robot")
    assert [(each.success, each.terminated) for each in data.episodes] == [(True, None), (False, None)]
    for number, found in enumerate(data.episodes):
        script.assert_follows_the_script(found, number, steps := script.LENGTHS[number] - 1)
        assert found.observations(include_final=True).images["scene"][-1, -1, -1, 0] == 30 + 25 * steps
        assert found.actors[:3].tolist() == ["policy", "person", "policy"]
    assert "1 episodes" in data.notes[0]


def test_a_robots_recording_is_continued_in_a_dataset_inside_it():
    before = script.fingerprint(Path("robot/data")), script.fingerprint(Path("robot/meta"))
    dataset, earlier = _robot_dataset(Path("robot"), script.spec("robot"), LIBERO, video=False)
    script.record(dataset, 3)
    assert earlier == [(0, True), (1, False)] and [each.episode.index for each in read("robot").episodes] == [0, 1, 3]
    assert (script.fingerprint(Path("robot/data")), script.fingerprint(Path("robot/meta"))) == before
    assert len(read_labels(LabelsConfig(path="robot"), ClassifierConfig(image_size=16)).episodes) == 3


def test_a_collected_dataset_opens_and_gives_no_labels():
    found = read("collected").episodes
    assert sum(map(len, found)) == 7 and all(each.success and each.actors is None for each in found)
    with pytest.raises(vla_rl.InputError, match="does not hold the last observation"):
        read_labels(LabelsConfig(path="collected"), ClassifierConfig())


def test_an_unfinished_dataset_is_finished_without_playing_its_episodes_again(capsys):
    whole, resumed = (vla_rl.collect(*SOME_FAIL, f"data.path={name}") for name in ("whole", "stopped"))
    assert "Going on from the 2 episodes" in capsys.readouterr().out
    for ours, theirs in zip(episodes_of(resumed), episodes_of(whole), strict=True):
        assert ours[:2] == theirs[:2] and np.allclose(ours[2], theirs[2], atol=1e-5)
    assert [each.final_low_dim is not None for each in read(resumed).episodes] == [False, False, True]
    key = "observation.images.scene"
    ours, theirs = (json.loads((each / "meta/stats.json").read_text())[key] for each in (resumed, whole))
    assert ours == theirs
