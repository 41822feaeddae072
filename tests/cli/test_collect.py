import errno
import os
import shutil
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import vla_rl
from tests.data.script import read
from tests.toy_sims import LineConfig
from tests.toys import ARGUMENTS
from vla_rl.contracts import Episode, Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot.writer import DatasetWriter, plain_conventions
from vla_rl.data.unfinished import UnfinishedDataset
from vla_rl.policy.conventions import load_conventions
from vla_rl.rollout.play import Player
from vla_rl.rollout.recording import Recorder, play_until_solved
from vla_rl_sims.tabletop import TabletopConfig

TABLETOP = ("sim.workers=0", "sim.suite=reach", "sim.tasks=[1,2]", "data.episodes_per_task=2")


def assert_replays(config, data):
    """Each stored action, executed alone, leads to the next stored observation, and the last to success."""
    with config.open() as env:
        assert data.spec == env.spec
        for each in data.episodes:
            seen = env.reset([0], [each.episode])
            for stored, action in zip(each.iter_observations(), each.actions, strict=True):
                assert stored.instructions == seen.instructions
                for ours, theirs in ((stored.images, seen.images), (stored.state, seen.state)):
                    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours)
                step = env.step([0], action[None, None])
                seen = step.observation
            assert step.success[0] and each.success and each.terminated
            last = each.observations(include_final=True).take([-1])
            assert all(np.array_equal(last.images[role], frames) for role, frames in seen.images.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    "who", [["expert.imperfection=1"], ["policy=mini", "policy.chunk=3"]], ids=["expert", "policy"]
)
def test_replaying_the_stored_actions_reproduces_the_stored_observations(tmp_path, who):
    data = read(vla_rl.collect(*TABLETOP, *who, f"data.path={tmp_path / 'data'}"))
    assert [(each.episode.task, each.episode.split) for each in data.episodes] == [(1, "train")] * 2 + [
        (2, "train")
    ] * 2
    assert_replays(TabletopConfig(suite="reach", workers=0, tasks=[1, 2]), data)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_policy_is_recorded_on_a_simulator_without_an_expert_and_its_failures_are_dropped(tmp_path):
    arguments = (*ARGUMENTS, "sim.goal=1.8", "sim.slots=3", "data.episodes_per_task=6")
    data = read(vla_rl.collect(*arguments, f"data.path={tmp_path / 'data'}"))
    assert len(data.episodes) == 12 and max(each.episode.index for each in data.episodes) > 5
    assert {len(each) % 2 for each in data.episodes} == {0, 1}, "some end in the middle of a chunk of two"
    assert_replays(LineConfig(goal=1.8), data)


@pytest.mark.parametrize(("history", "chunk"), [(3, 1), (3, 2), (2, 4)])
def test_an_actor_with_a_history_gets_it_and_is_recorded_once_per_action(history, chunk):
    class Steady(Player):
        def act(self, observation, playing):
            assert len(observation.earlier) == history - 1
            return np.full((len(playing), chunk, 2), 0.55)

    Steady.history, kept = history, []
    with LineConfig(tasks=0).open() as env:
        play_until_solved(Recorder(env, kept.append, "policy"), Steady(), 1, 0, lambda outcome: None)
    [(seen, actions)] = [(each.observations(), each.actions) for each in kept]
    assert seen.images["scene"][:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4] and len(actions) == 5 and not seen.earlier


def test_attempts_are_bounded_and_whatever_succeeded_is_kept(tmp_path):
    arguments = (*ARGUMENTS, "data.episodes_per_task=2", f"data.path={tmp_path / 'new/data'}")
    with pytest.raises(vla_rl.RunError, match="'right' 0 times and 'again' 0 times in 40 attempts"):
        vla_rl.collect(*arguments, "sim.goal=99")
    assert not list(tmp_path.iterdir())
    # One full step is taken, so exactly the start that lies furthest to the right can succeed.
    starts = [Episode("line", 0, "train", index) for index in range(40)]
    furthest = max(np.random.default_rng(each.start_seed).uniform(-0.1, 0.1) for each in starts)
    with pytest.raises(vla_rl.RunError, match=r"'right' 1 times in 40 attempts, not 2.*Wrote 1 demonstrations"):
        vla_rl.collect(*arguments, "sim.tasks=0", f"sim.goal={furthest + 1 - 1e-6}", "sim.max_steps=1", "policy.mean=9")
    assert len(read(tmp_path / "new/data").episodes) == 1


def test_the_working_directory_is_not_renamed_from_under_its_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(vla_rl.InputError, match="a new folder inside it"):
        vla_rl.collect(*ARGUMENTS, "data.path=.")


@pytest.mark.slow
def test_video_and_conventions_decide_how_frames_are_stored_and_not_what_is_read(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "action: {rate_hz: 10}\ncameras: {scene: {key: top, upside_down: true}, wrist: {key: hand}}"
    )
    plain = read(vla_rl.collect(*TABLETOP, f"data.path={tmp_path / 'plain'}"))
    folder = vla_rl.collect(
        *TABLETOP, f"data.path={tmp_path / 'video'}", "data.video=true", f"data.conventions={tmp_path / 'mine.yaml'}"
    )
    assert len(list(folder.glob("videos/top/*/*.mp4"))) == 4
    for exact, lossy in zip(plain.episodes, read(folder).episodes, strict=True):
        assert (
            np.abs(exact.observations().images["scene"] - lossy.observations().images["scene"].astype(int)).mean() < 6
        )
    assert load_conventions(str(folder / "meta/conventions.json")) == load_conventions(str(tmp_path / "mine.yaml"))
    with pytest.raises(
        vla_rl.InputError, match=r"rate_hz is 20\.0 for data\.conventions and 10\.0 for the simulator\.$"
    ):
        vla_rl.collect(*TABLETOP, f"data.path={tmp_path / 'other'}", "data.conventions=libero")


def test_a_dataset_that_lost_its_own_file_is_read_by_the_conventions_inside_it(tmp_path):
    folder = vla_rl.collect(*ARGUMENTS, "sim.goal=0.5", "data.episodes_per_task=1", f"data.path={tmp_path}")
    whole = read(folder)
    (folder / "meta/vla_rl.json").unlink()
    foreign = read(folder)
    assert (foreign.spec.cameras, foreign.spec.state) == (whole.spec.cameras, whole.spec.state)
    assert sorted(each.actions.tolist() for each in foreign.episodes) == sorted(
        each.actions.tolist() for each in whole.episodes
    )


def test_writing_keeps_no_picture(tmp_path):
    spec, rng = LineConfig().spec(), np.random.default_rng(0)
    spec.cameras["scene"] = (96, 96)

    def add(count):
        for _ in range(count):
            frames = rng.integers(256, size=(10, 96, 96, 3), dtype=np.uint8)
            seen = Observation({"scene": frames}, {"x": np.zeros((10, 1))}, ("go",) * 10)
            writer.add(Demonstration.in_memory("", seen, np.zeros((10, 2)), episode=Episode("line", 0, "train", 0)))

    writer = DatasetWriter(tmp_path, spec, plain_conventions(spec), video=False)
    add(1)
    tracemalloc.start()
    before = pa.total_allocated_bytes()
    add(20)
    held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert held < 20 * 10 * 96 * 96 * 3 / 8


SOME_FAIL = (*ARGUMENTS, "sim.goal=1.8", "sim.slots=1", "sim.tasks=0", "data.episodes_per_task=3")


def episodes_of(folder):
    found = read(folder).episodes
    return [(e.episode, e.success, e.actions.tolist(), e.observations().images["scene"].tobytes()) for e in found]


def stopped_after(count, monkeypatch, *arguments):
    """Ctrl-C arrives once so many episodes are kept."""
    add = UnfinishedDataset.add

    def interrupted(self, *attempt):
        add(self, *attempt)
        if len(self.dataset.episodes) == count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(UnfinishedDataset, "add", interrupted)
        vla_rl.collect(*arguments)


def test_failures_are_recorded_when_they_are_asked_for_and_then_count(tmp_path):
    arguments = (*SOME_FAIL, "data.episodes_per_task=8")
    successes = {each.episode.index for each in read(vla_rl.collect(*arguments, f"data.path={tmp_path}/a")).episodes}
    found = read(vla_rl.collect(*arguments, f"data.path={tmp_path}/b", "data.failures=true")).episodes
    assert [(each.episode.index, each.success) for each in found] == [(n, n in successes) for n in range(8)]
    assert {each.success for each in found} == {True, False}


@pytest.mark.parametrize(
    "key", ["data.instruction=go", "data.split=train", "data.state_sizes={x: 1}", "data.acted_by=person"]
)
def test_keys_that_only_reading_uses_are_refused(tmp_path, key):
    with pytest.raises(vla_rl.InputError, match=key.partition("=")[0]):
        vla_rl.collect(*SOME_FAIL, key, f"data.path={tmp_path / 'data'}")


@pytest.mark.slow
def test_after_a_kill_at_any_rename_the_same_command_gives_the_same_dataset_and_leaves_nothing(tmp_path, monkeypatch):
    rename, stages = Path.replace, []

    def copying(source, target):
        """A copy is what a kill would leave, since no handler runs."""
        stages.append(shutil.copytree(tmp_path / "live", tmp_path / f"killed{len(stages)}"))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        whole = vla_rl.collect(*SOME_FAIL, f"data.path={tmp_path / 'live/data'}")
    assert len(stages) >= 10
    for stage in stages:
        if (log := stage / "data.unfinished/attempts.jsonl").exists():
            log.write_bytes(log.read_bytes() + b'{"episode": {"su')
        again = vla_rl.collect(*SOME_FAIL, f"data.path={stage / 'data'}")
        assert episodes_of(again) == episodes_of(whole) and list(stage.iterdir()) == [again]
        assert not list(again.rglob(".*"))
        assert (again / "meta/stats.json").read_text() == (whole / "meta/stats.json").read_text()

    # Killed between its last rename and its tidying.
    (stages[-1] / "data.unfinished").mkdir()
    (stages[-1] / "data.unfinished/attempts.jsonl").write_text('{"listed": {"length": 3}}\n')
    with pytest.raises(vla_rl.InputError, match="in use"):
        vla_rl.collect(*SOME_FAIL, f"data.path={again}")
    assert list(stages[-1].iterdir()) == [again]


def test_going_on_plays_no_attempt_twice_and_other_settings_are_refused(tmp_path, monkeypatch):
    arguments, played = (*SOME_FAIL, f"data.path={tmp_path / 'data'}"), []
    add = UnfinishedDataset.add
    monkeypatch.setattr(
        UnfinishedDataset, "add", lambda self, *each: played.append(each[0].episode.index) or add(self, *each)
    )
    stopped_after(2, monkeypatch, *arguments)
    with pytest.raises(vla_rl.InputError, match="has not finished"):
        read(tmp_path / "data")
    with pytest.raises(vla_rl.InputError, match=r"data\.unfinished holds .* other settings \(seed\)"):
        vla_rl.collect(*arguments, "seed=1")
    assert len(read(vla_rl.collect(*arguments, "sim.slots=2", "data.episodes_per_task=5")).episodes) == 5
    assert sorted(played) == list(range(len(played)))


def test_a_rerun_that_wants_fewer_episodes_gets_just_those(tmp_path, monkeypatch):
    stopped_after(2, monkeypatch, *SOME_FAIL, f"data.path={tmp_path / 'data'}")
    folder = vla_rl.collect(*SOME_FAIL, f"data.path={tmp_path / 'data'}", "data.episodes_per_task=1")
    assert len(read(folder).episodes) == len(list(folder.glob("data/*/*"))) == 1


@pytest.mark.parametrize("writes", [3, 4])
def test_a_full_disk_is_one_error_whose_advice_works(tmp_path, monkeypatch, writes):
    flush, calls = os.fsync, []

    def filling(descriptor):
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            calls.append(descriptor)
            if len(calls) > writes:
                raise OSError(errno.ENOSPC, "No space left on device")
        flush(descriptor)

    with monkeypatch.context() as patch, pytest.raises(vla_rl.RunError, match=r"No space left.*same command again"):
        patch.setattr(os, "fsync", filling)
        vla_rl.collect(*SOME_FAIL, f"data.path={tmp_path / 'data'}")
    assert len(read(vla_rl.collect(*SOME_FAIL, f"data.path={tmp_path / 'data'}")).episodes) == 3


def test_a_folder_of_the_users_is_not_taken_for_an_unfinished_recording(tmp_path):
    (tmp_path / "data.unfinished/dataset").mkdir(parents=True)
    with pytest.raises(vla_rl.InputError, match="that is in use"):
        vla_rl.collect(*SOME_FAIL, f"data.path={tmp_path / 'data'}")
    assert (tmp_path / "data.unfinished/dataset").is_dir()
