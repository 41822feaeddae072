import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data import script
from tests.data.script import read, record
from vla_rl.contracts import ActionSpec, Episode, InputError
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot import statistics, writer
from vla_rl.data.lerobot.writer import DatasetWriter
from vla_rl.policy import Motion
from vla_rl.policy.conventions import LIBERO
from vla_rl.runs.recording import open_recording
from vla_rl_policies.mini import MiniConfig

ROBOT = script.spec("robot")
WITH_FORCE = replace(ROBOT, state={**ROBOT.state, "eef_force": 3}, state_frame="base")
either = pytest.mark.parametrize("video", [False, True], ids=["images", "video"])


@pytest.fixture(autouse=True)
def short_listings(monkeypatch):
    monkeypatch.setattr(writer, "_EPISODES_PER_LISTING", 2)


def opened(root, video=False, spec=ROBOT, conventions=LIBERO):
    return DatasetWriter(root, spec, conventions, video)


def record_with_force(ours):
    seen, start = script.observations(0, 5), Episode("script", 0, "train", 0)
    seen = replace(seen, state={**seen.state, "eef_force": np.tile([0.0, 0.0, -3.0], (5, 1))})
    ours.add(Demonstration.in_memory("", seen, script.actions(0, 4), episode=start, success=True))


def assert_holds(root, numbers, video=False):
    by_task = sorted(numbers, key=lambda number: number % 2 != numbers[0] % 2)
    for found, number in zip(read(root).episodes, by_task, strict=True):
        script.assert_follows_the_script(found, number, script.LENGTHS[number % 3] - 1, lossy=video)
        assert set(found.low_dim.instructions) == {script.TEXTS[number % 2]}


def contents(root):
    """Videos only by name: H.264 does not give the same bytes twice."""
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root): path.suffix == ".mp4" or path.read_bytes() for path in files}


@either
def test_the_dataset_is_whole_after_every_episode_and_absent_before(tmp_path, video):
    ours = opened(root := tmp_path / "recorded", video)
    assert not ours.episodes and not root.exists()
    for number in range(3):
        record(ours, number, success=number != 2)
        assert_holds(root, range(number + 1), video)
    assert [each.success for each in read(root).episodes] == [True, False, True]
    expected = [(Episode("script", n % 2, "train", n), n != 2) for n in range(3)]
    assert [(each.episode, each.success) for each in ours.episodes] == expected


@either
def test_the_last_observation_is_kept_without_an_action(tmp_path, video):
    record(opened(tmp_path, video), 0)
    (found,) = read(tmp_path).episodes
    *before, last = found.iter_observations(include_final=True)
    assert len(found) == len(before) == 4 and found.intervened.tolist() == [False, True, False, False]
    assert last.images["scene"][0, -1, -1, 0] == pytest.approx(30 + 25 * 4, abs=4)
    assert np.array_equal(last.state["eef_pos"], script.state(0, 5)["eef_pos"][-1:])


def test_several_sittings_write_the_same_files_as_one(tmp_path):
    once, first = opened(tmp_path / "once"), opened(tmp_path / "often")
    for number in range(4):
        record(once, number, success=number != 1)
        record(first if number == 3 else opened(tmp_path / "often"), number, success=number != 1)
    assert contents(tmp_path / "often") == contents(tmp_path / "once")
    assert opened(tmp_path / "often").episodes == once.episodes
    actions = np.concatenate([script.actions(number, script.LENGTHS[number % 3] - 1) for number in range(4)])
    found = json.loads((tmp_path / "often/meta/stats.json").read_text())["action"]
    np.testing.assert_allclose(found["q10"], np.quantile(actions, 0.1, axis=0), atol=1e-6)


@pytest.mark.parametrize(("earlier", "video"), [(0, False), (1, True), (2, False)])
def test_a_kill_at_any_stage_keeps_the_earlier_episodes_and_can_be_continued(tmp_path, monkeypatch, earlier, video):
    ours = opened(tmp_path / "live", video)
    for number in range(earlier):
        record(ours, number)
    rename, stages = Path.replace, []

    def copying(aside, target):
        """A copy is what a kill would leave, since no handler runs. The file under way is cut short."""
        stages.append(shutil.copytree(ours.root, tmp_path / f"killed{len(stages)}"))
        (stages[-1] / aside.relative_to(ours.root)).write_bytes(aside.read_bytes()[:20])
        return rename(aside, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        record(ours, 3)
    assert len(stages) >= 6
    kept = {False: list(range(earlier)), True: [*range(earlier), 3]}  # by whether its line was logged
    for logged, numbers in kept.items():
        whole = opened(tmp_path / f"whole{logged}", video)
        for number in (*numbers, 4):
            record(whole, number)
    for root in stages:
        log = root / "meta/vla_rl_episodes.jsonl"
        logged = log.exists() and log.read_text().count("\n") > earlier
        if log.exists():
            log.write_bytes(log.read_bytes() + b'{"episode": {"su')
        if earlier:
            assert_holds(root, kept[logged], video)
        record(opened(root, video), 4)
        assert contents(root) == contents(tmp_path / f"whole{logged}")
    assert_holds(root, [*range(earlier), 3, 4], video)


@either
def test_a_simulators_episodes_are_all_read_while_lerobots_index_lags(tmp_path, monkeypatch, video):
    monkeypatch.setattr(writer, "_EPISODES_PER_LISTING", 25)
    ours = opened(tmp_path, video, script.spec())
    for number in range(3):
        record(ours, number)
    assert json.loads((tmp_path / "meta/info.json").read_text())["total_episodes"] == 1
    assert_holds(tmp_path, range(3), video)
    opened(tmp_path, video, script.spec()).publish()
    assert json.loads((tmp_path / "meta/info.json").read_text())["total_episodes"] == 3
    assert_holds(tmp_path, range(3), video)


def test_an_add_touches_as_many_files_and_bytes_however_many_episodes_are_stored(tmp_path, monkeypatch):
    ours, rename, written = opened(tmp_path), Path.replace, []
    monkeypatch.setattr(
        Path, "replace", lambda aside, to: written[-1].append(aside.stat().st_size) or rename(aside, to)
    )
    monkeypatch.setattr(writer, "read_table", None)
    for _ in range(8):
        written.append([])
        record(ours, 0, rows=2)
    assert len(written[7]) == len(written[1]) and sum(written[7]) < sum(written[1]) + 300  # a few more digits


def test_statistics_stay_exact_beyond_the_sample_and_its_quantiles_close(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLED_ROWS", 1000)
    values, running = np.linspace(0, 1, 20_000), statistics.RunningStatistics()
    for episode in np.split(values, 40):
        running.add({"x": episode}, {})
    found = {name: each[0] for name, each in running.to_dict()["x"].items()}
    assert [found[name] for name in ("min", "max", "mean", "std")] == pytest.approx([0, 1, 0.5, values.std()])
    assert [found["q10"], found["q50"]] == pytest.approx([0.1, 0.5], abs=0.05) and found["count"] == 20_000


def test_a_log_that_has_lost_lines_is_refused_and_nothing_is_overwritten(tmp_path):
    for number in range(2):
        record(opened(tmp_path), number)
    log = tmp_path / "meta/vla_rl_episodes.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    with pytest.raises(InputError, match="lists 1 of 2 episodes"):
        opened(tmp_path)
    with pytest.raises(InputError, match="not the 1 that vla-rl recorded"):
        read(tmp_path)


def test_a_journal_goes_on_after_an_add_that_failed(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    record(ours := opened(tmp_path), 0)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(writer, "write_final", full)
        record(ours, 1)
    assert len(ours.episodes) == 1
    record(ours, 2)
    assert_holds(tmp_path, [0, 2])


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"spec": replace(ROBOT, action=ActionSpec(rate_hz=10.0))}, "rate_hz is 20.0 there and 10.0 here"),
        ({"spec": replace(ROBOT, cameras={"scene": (8, 8)})}, "cameras is"),
        ({"conventions": replace(LIBERO, axis_angle="shortest")}, "axis_angle is"),
        ({"spec": replace(ROBOT, protocol={"chunks": "gain 2"})}, "chunks is 'not set' there and 'gain 2' here"),
        ({"video": True}, "video is False there"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, other, named):
    record(opened(tmp_path), 0)
    assert len(opened(tmp_path, spec=replace(ROBOT, caveats=("Late.",))).episodes) == 1
    with pytest.raises(InputError, match=named):
        opened(tmp_path, **other)


def test_an_earlier_versions_recording_is_left_as_it_is_and_is_read_beside_a_new_one(tmp_path):
    record(opened(old := tmp_path / "old"), 0)
    before = script.fingerprint(old)
    with pytest.raises(InputError, match=r"earlier version.*1 episodes are unchanged.*\[OLD,NEW\]"):
        opened(old, spec=WITH_FORCE)
    assert script.fingerprint(old) == before
    record_with_force(opened(new := tmp_path / "new", spec=WITH_FORCE))
    assert read(new).episodes[0].low_dim.state["eef_force"].tolist() == [[0, 0, -3]] * 4
    both = read([old, new])
    assert len(both.episodes) == 2 and both.spec.state == ROBOT.state and "eef_force" in both.notes[0]


def test_a_run_that_is_resumed_on_other_dynamics_records_apart_and_both_are_read(tmp_path):
    record(open_recording(tmp_path / "recorded", ROBOT), 0)
    for _ in range(2):
        record_with_force(open_recording(tmp_path / "recorded", WITH_FORCE))
    assert [len(read(tmp_path / name).episodes) for name in ("recorded", "recorded-2", ".")] == [1, 2, 3]


def test_recordings_in_two_frames_are_not_read_together(tmp_path):
    for frame in ("base", "world"):
        record(opened(tmp_path / frame, spec=replace(ROBOT, state_frame=frame)), 0)
    with pytest.raises(InputError, match=r"in the base frame in .* and in the world frame"):
        read([tmp_path / "base", tmp_path / "world"])


@pytest.mark.parametrize("named", [False, True])
def test_a_policy_reads_the_force_only_if_the_conventions_name_it(tmp_path, named):
    record_with_force(opened(root := tmp_path / "recorded", spec=WITH_FORCE))
    (file := tmp_path / "state.json").write_text(json.dumps(LIBERO.to_dict() | {"state": ["eef_pos", "eef_force"]}))
    data = read(root, conventions=str(file) if named else None)
    motions = [Motion(each.low_dim, each.actions, data.conventions) for each in data.episodes]
    policy = MiniConfig(new_robot=True).load_for_sft(data.spec, torch.device("cpu"), motions)
    assert ("eef_force" in policy.conventions.state) == named


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="Name a new folder"):
        opened(tmp_path)


def test_rows_that_do_not_match_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="5 observations"):
        opened(tmp_path).add(replace(script.played(0, rows=6), actions=script.actions(0, 4)))
    assert not contents(tmp_path)
