"""A dataset's name means the copy that LeRobot reads."""

import errno

import pytest

from tests.data.published import CONVENTIONS, Dataset
from tests.data.script import read
from tests.hub.server import StandInHub
from vla_rl.contracts import InputError
from vla_rl.hub import forget_repositories

NAME = "someone/demos"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
    return tmp_path / "lerobot"


@pytest.fixture
def episodes(tmp_path, home):
    """How many a name has."""
    (tmp_path / "conventions.yaml").write_text(CONVENTIONS)

    def count(name=NAME, **keys):
        forget_repositories()
        return len(read(name, conventions=str(tmp_path / "conventions.yaml"), **keys).episodes)

    return count


def push(hub, folder, episodes, tag=None):
    return hub.push(NAME, Dataset(folder / str(episodes), "v2.1", episodes).write().root, kind="dataset", tag=tag)


def test_the_newest_version_tag_comes_before_main_online_and_offline(tmp_path, monkeypatch, episodes):
    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        push(hub, tmp_path, 1)
        assert episodes() == 1
        push(hub, tmp_path, 2, "v2.1")
        commit = push(hub, tmp_path, 3, "v3.0")
        push(hub, tmp_path, 4)
        assert (episodes(), episodes(f"{NAME}@v2.1"), episodes(f"{NAME}@main")) == (3, 2, 4)
        assert f"{NAME}@{commit}" in read(NAME, conventions=str(tmp_path / "conventions.yaml")).notes[0]
    assert episodes() == 3


def test_a_failing_hub_does_not_pass_for_a_missing_tag(tmp_path, monkeypatch, episodes):
    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        push(hub, tmp_path, 1)
        hub.faults.append(403)
        with pytest.raises(InputError, match="403"):
            episodes()


def test_a_recording_under_lerobots_home_comes_first_and_an_old_download_last(tmp_path, monkeypatch, home, episodes):
    (home / NAME).parent.mkdir(parents=True)
    Dataset(tmp_path, "v2.1", episodes=2).write().root.rename(home / NAME)
    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        assert episodes() == 2 and not hub.requests
        (home / NAME / ".cache/huggingface/download").mkdir(parents=True)
        assert episodes() == 2, "the Hub has none"
        push(hub, tmp_path, 1)
        assert episodes() == 1


def test_what_lerobot_has_downloaded_is_not_downloaded_again(tmp_path, monkeypatch, home, episodes):
    from huggingface_hub import snapshot_download

    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        push(hub, tmp_path, 2, "v3.0")
        snapshot_download(NAME, repo_type="dataset", revision="v3.0", cache_dir=home / "hub")
        hub.requests.clear()
        assert episodes() == 2 and not hub.downloaded(NAME)
    assert episodes() == 2


def test_a_long_listing_is_paged_and_offline_an_absent_episode_is_not_downloaded(tmp_path, monkeypatch, episodes):
    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        push(hub, tmp_path, 12)
        assert episodes(episodes_per_task=5) == 10 and hub.count("tree") > 1
    with pytest.raises(InputError, match=r"episode_000010\.parquet of someone/demos is not downloaded"):
        episodes()


def test_a_name_that_cannot_be_noted_in_the_cache_is_still_read(tmp_path, monkeypatch, episodes):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        push(hub, tmp_path, 1, "v3.0")
        monkeypatch.setattr("vla_rl.storage._flush", refuse)
        assert episodes() == 1
