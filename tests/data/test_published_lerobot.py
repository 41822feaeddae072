"""LeRobot datasets as converters, crashes and people's own hands leave them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vla_rl
from tests.data import layouts
from tests.data.published import ACTION, CAMERA, FPS, LENGTH, SIZE, TASKS, Dataset, greys, paired, pictures
from vla_rl.contracts import InputError
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations

FROM, TO = f"videos/{CAMERA}/from_timestamp", f"videos/{CAMERA}/to_timestamp"
ALL = [0, 2, 1]  # by task
versions = pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
both_layouts = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def each_listed(change):
    return lambda dataset: [listed.update(change(listed)) for listed in dataset.listed]


def retyped(kind):
    def change(dataset):
        for entry in (*dataset.listed, *dataset.tasks, dataset.info):
            entry.update({key: kind(value) for key, value in entry.items() if type(value) is int})
        dataset.features[CAMERA]["shape"] = [kind(n) for n in (*SIZE, 3)]
        dataset.each_row(lambda row: {"task_index": [kind(n) for n in row["task_index"].tolist()]})

    return change


def shaped(*shape):
    return lambda dataset: dataset.features[CAMERA].update(shape=list(shape))


SAME = {
    "no tasks in the index": lambda dataset: dataset.without("tasks"),
    "task numbers in the index": each_listed(lambda listed: {"tasks": [listed["episode_index"] % 2]}),
    "no task_index": lambda dataset: [columns.pop("task_index") for columns in dataset.rows],
    "no timestamps or frame numbers": lambda dataset: dataset.without("timestamp", "frame_index"),
    "no counts": lambda dataset: dataset.without("total_episodes", "chunks_size", "codebase_version"),
    "a task missing from its table": lambda dataset: dataset.tasks.pop(),
    "an outcome that is only declared": lambda dataset: dataset.features.update(
        success={"dtype": "bool", "shape": [1]}
    ),
    "no lengths": lambda dataset: dataset.without("length"),
    "whole numbers as 2.0": retyped(float),
    "whole numbers as text": retyped(str),
    "channels first": shaped(3, *SIZE),
    "height and width exchanged": shaped(*SIZE[::-1], 3),
    "no shape": shaped(),
    "a bare version": lambda dataset: dataset.info.update(codebase_version=float(dataset.info["codebase_version"][1:])),
    "rows as lists of lists": lambda dataset: dataset.each_row(lambda row: {"action": row["action"][:, None]}),
    "scalars as lists": lambda dataset: dataset.each_row(lambda row: {"timestamp": row["timestamp"][:, None]}),
}


@both_layouts
@pytest.mark.parametrize("form", SAME)
def test_what_follows_from_the_rest_is_read_like_the_clean_dataset(tmp_path, version, form):
    SAME[form](dataset := Dataset(tmp_path, version))
    data = dataset.write().read()
    assert paired(data) == ALL and not data.notes and data.spec.cameras == {"scene": SIZE}
    assert [(task.name, task.instruction) for task in data.spec.tasks] == [(text, text) for text in TASKS]
    assert all(np.array_equal(each.low_dim.state["joint_pos"], -each.actions) for each in data.episodes)


def test_version_2_may_lack_its_index_and_name_its_chunks_as_version_3_does(tmp_path):
    dataset = Dataset(tmp_path, "v2.1")
    dataset.info["data_path"] = "data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet"
    for columns in dataset.rows:
        del columns["episode_index"]
    (dataset.write().root / "meta/episodes.jsonl").unlink()
    assert paired(dataset.read()) == ALL
    dataset.info["data_path"] = "data/{shard}.parquet"
    with pytest.raises(InputError, match=r"data_path in info\.json is 'data/\{shard\}\.parquet'"):
        dataset.write().read()


@both_layouts
@pytest.mark.parametrize("clock", [lambda t: 1.2 * t, lambda t: 0.7 * t, lambda t: t + 1 / FPS, lambda t: t + 1e9])
def test_one_frame_for_each_row_is_paired_in_order_whatever_the_timestamps(tmp_path, version, clock):
    dataset = Dataset(tmp_path, version)
    dataset.each_row(lambda row: {"timestamp": clock(np.float64(row["timestamp"]))})
    data = dataset.write().read()
    assert paired(data) == ALL and "paired in order" in data.notes[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda listed: {TO: listed[TO] - 1 / FPS},
        lambda listed: {TO: listed[TO] + 1 / FPS},
        lambda listed: {FROM: float(np.float32(listed[FROM])), TO: None},
        lambda listed: {FROM: 1.25 * listed[FROM], TO: 1.25 * listed[TO]},
        lambda listed: {FROM: listed[FROM] + 60, TO: listed[TO] + 60},
        lambda listed: {FROM: listed[FROM] + 0.6 / FPS * (listed[FROM] > 0), TO: listed[TO] + 0.6 / FPS},
        lambda listed: {FROM: listed[FROM] + 1 / FPS, TO: listed[TO] + 1 / FPS},
        lambda listed: {FROM: listed[FROM] - 1 / FPS, TO: listed[TO] - 1 / FPS},
    ],
    ids=[
        "to the last frame",
        "one beyond",
        "no end",
        "by a slow clock",
        "from another file's start",
        "off",
        "late",
        "early",
    ],
)
def test_spans_of_a_shared_video_may_be_loose(tmp_path, change):
    each_listed(change)(dataset := Dataset(tmp_path))
    assert paired(dataset.write().read()) == ALL


@pytest.mark.parametrize("fps", [5, 10, 30])
def test_a_shared_video_may_have_another_rate_than_its_dataset(tmp_path, fps):
    (dataset := Dataset(tmp_path)).info["fps"] = fps
    dataset.each_row(lambda row: {"timestamp": row["frame_index"] / fps})
    assert paired(dataset.write().read()) == ALL


def test_a_file_of_a_dataset_is_not_called_corrupt(tmp_path):
    root = Dataset(tmp_path, episodes=1).write().root
    with pytest.raises(InputError, match=f"Did you mean {root}"):
        read_demonstrations(DataConfig(str(root / "data/chunk-000/file-000.parquet")))


def test_a_longer_video_is_paired_by_timestamps_or_not_at_all(tmp_path):
    dataset = Dataset(tmp_path, "v2.1")
    dataset.frames = [greys(number, np.arange(-2, LENGTH)) for number in range(3)]
    dataset.each_row(lambda row: {"timestamp": row["timestamp"] + 2 / FPS})
    assert paired(dataset.write().read()) == ALL
    dataset.rows[1]["timestamp"] = dataset.rows[1]["timestamp"] * 1.1
    data = dataset.write().read()
    assert paired(data) == [0, 2] and "no timestamps that pair them" in data.notes[0]


@pytest.mark.parametrize("codec", ["keyint=5:open-gop=1:bframes=3:b-adapt=0:scenecut=0", "keyint=2", "keyint=250"])
def test_reading_may_begin_at_any_frame_of_a_video(tmp_path, codec):
    dataset = Dataset(tmp_path).write()
    video = dataset.root / f"videos/{CAMERA}/chunk-000/file-000.mp4"
    layouts.write_mp4(video, pictures(np.concatenate(dataset.frames)), {"x264-params": codec})
    for each in dataset.read().episodes:
        shown = [next(each.cameras["scene"](range(time, LENGTH))).mean() for time in range(LENGTH)]
        np.testing.assert_allclose(shown, each.actions[:, 0], atol=3)


def test_episodes_that_are_given_the_same_seconds_are_refused_by_name(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.listed[1] |= {FROM: 0.0, TO: LENGTH / FPS}
    with pytest.raises(InputError, match=r"Episode 0 of .* overlaps episode 1"):
        dataset.write().read()
    assert paired(dataset.read(max_damaged=1)) == [2]


@pytest.mark.parametrize("frames", [LENGTH - 1, LENGTH + 1])
def test_a_shared_video_that_lost_or_gained_a_frame_shifts_no_episode(tmp_path, frames):
    dataset = Dataset(tmp_path)
    dataset.frames[0] = greys(0, range(frames))
    with pytest.raises(InputError, match=r"3 of the 3 .* do not line up"):
        dataset.write().read(max_damaged=1)


def test_a_shared_video_may_hold_frames_that_its_index_accounts_for_or_an_unlisted_episode(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.frames[0] = greys(0, range(LENGTH + 1))
    each_listed(lambda listed: {FROM: listed[FROM] + (listed[FROM] > 0) / FPS, TO: listed[TO] + 1 / FPS})(dataset)
    assert paired(dataset.write().read()) == ALL
    del dataset.rows[2], dataset.listed[2]
    assert paired(dataset.write().read()) == [0, 1]


@versions
@pytest.mark.parametrize("counted", [True, False])
def test_a_removed_episode_leaves_a_gap(tmp_path, version, counted):
    dataset = Dataset(tmp_path, version)
    for part in (dataset.rows, dataset.listed, *[dataset.frames] * (not dataset.shared)):
        del part[1]
    dataset.info["total_episodes"] -= counted
    data = dataset.write().read()
    assert paired(data) == [0, 2] and any("total_episodes" in note for note in data.notes) != counted


def test_renumbered_files_keep_their_own_videos(tmp_path):
    dataset = Dataset(tmp_path, "v2.1")
    dataset.each_row(lambda row: {"episode_index": row["episode_index"] + 1})
    assert paired(dataset.write().read()) == ALL


def test_an_interrupted_recording_gives_its_whole_episodes(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.info["total_episodes"] += 1
    for file in ("data/chunk-000/file-001.parquet", "meta/episodes/chunk-000/file-001.parquet"):
        (dataset.write().root / file).write_bytes(b"PAR1" + bytes(200))
    assert paired(data := dataset.read()) == ALL and "interrupted" in data.notes[0]


def test_a_cut_index_is_refused_if_much_is_missing_and_the_advice_works(tmp_path):
    dataset = Dataset(tmp_path, "v2.1", episodes=5).write()
    (index := dataset.root / "meta/episodes.jsonl").write_text("\n".join(index.read_text().split("\n")[:3])[:-9])
    with pytest.raises(InputError, match=r"3 of the 5 episodes .* line 3 of .* data\.max_damaged=1"):
        dataset.read()
    assert paired(dataset.read(max_damaged=1)) == [0, 1]


def test_an_episode_without_rows_is_left_out(tmp_path):
    dataset = Dataset(tmp_path, "v2.1").write()
    dataset.rows[0], dataset.listed[0]["length"] = {key: values[:0] for key, values in dataset.rows[0].items()}, 0
    dataset.features["action"] = dataset.features["observation.state"] = {"dtype": "float32", "shape": [3]}
    assert paired(data := dataset.write().read()) == [2, 1] and "Episode 0" in data.notes[0]


@both_layouts
def test_empty_first_and_last_rows_are_cut_with_their_pictures(tmp_path, version):
    dataset = Dataset(tmp_path, version)
    dataset.features["action"] = {"dtype": "float32", "shape": [3]}
    for columns in dataset.rows:
        columns["observation.state"][0] = np.nan
        columns["action"] = [*columns["action"][:-1].tolist(), None]
    data = dataset.write().read()
    assert paired(data) == ALL and [each.actions[0, 0] for each in data.episodes] == [greys(n, 1) for n in ALL]
    assert {len(each) for each in data.episodes} == {LENGTH - 2} and "not finite" in data.notes[0]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".mp4"])
def test_git_lfs_pointers_are_named(tmp_path, suffix):
    dataset = Dataset(tmp_path, "v2.1").write()
    for file in dataset.root.rglob(f"*{suffix}"):
        file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n")
    with pytest.raises(InputError, match=r"Git LFS pointer.*git lfs pull"):
        dataset.read()


@both_layouts
@pytest.mark.parametrize("text", [None, ""])
def test_a_task_without_a_text_is_noted_and_can_be_given_one(tmp_path, version, text):
    dataset = Dataset(tmp_path, version)
    dataset.tasks[1]["task"], dataset.listed[1]["tasks"] = text, [text]
    assert "In 1 episodes" in dataset.write().read().notes[0]
    data = dataset.read(instruction="wave")
    assert [each.low_dim.instructions[0] for each in data.episodes] == [TASKS[0], TASKS[0], "wave"] and not data.notes


@pytest.mark.parametrize(
    "cell",
    [
        lambda path: {"bytes": None, "path": path},
        lambda path: {"bytes": None, "path": f"/home/someone/recorded/{path}"},
        lambda path: {"bytes": None, "path": path.rpartition("/")[2]},
        lambda path: path,
    ],
    ids=["relative", "another machine's", "a bare name", "text"],
)
def test_images_may_be_files_beside_the_table(tmp_path, cell):
    dataset = Dataset(tmp_path, "v2.1")
    dataset.features[CAMERA]["dtype"] = "image"
    for number, columns in enumerate(dataset.rows):
        paths = [f"images/{CAMERA}/episode_{number:06d}/frame_{time:06d}.png" for time in range(LENGTH)]
        (dataset.root / paths[0]).parent.mkdir(parents=True)
        for path, picture in zip(paths, pictures(dataset.frames[number]), strict=True):
            Image.fromarray(picture[..., 0]).save(dataset.root / path)
        columns[CAMERA] = [cell(path) for path in paths]
    assert paired(dataset.write().read()) == ALL
    (dataset.root / paths[4]).unlink()
    assert paired(data := dataset.read()) == [0, 1] and "frame_000004.png" in data.notes[0]


def test_cameras_and_observations_that_are_not_read_are_noted_and_depth_is_no_camera(tmp_path):
    dataset = Dataset(tmp_path, "v2.1")
    dataset.features["depth"] = {"dtype": "video", "shape": [*SIZE, 3], "info": {"video.is_depth_map": True}}
    dataset.each_row(lambda row: {"observation.environment_state": row["action"]})
    assert dataset.write().read().notes[0].startswith("depth, observation.environment_state of")
    dataset.conventions = dataset.conventions.replace(CAMERA, "depth")
    with pytest.raises(InputError, match=f"holds depth in depth, and its colour cameras are {CAMERA}"):
        dataset.read()


def split_up(row):
    action, state = row.pop("action"), row.pop("observation.state")
    pose = np.tile(np.float32([1, 2, 3, 0.5, 0.1, 0.7, 0.5]), (LENGTH, 1))
    return {"action.arm": action[:, :2], "action.wrist": action[:, 2], "q": state, "pose": pose}


def test_conventions_name_the_columns_of_the_action_and_of_each_field(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.each_row(split_up)
    with pytest.raises(InputError, match=r"no column for the action, only .*action\.arm.*columns: \{action"):
        dataset.write().read()
    dataset.conventions = dataset.conventions.replace("[joint_pos]", "[joint_pos, last, eef_pos, eef_quat]") + (
        "columns:\n  action: [action.arm, action.wrist]\n  joint_pos: q\n  last: q[-1]\n"
        "  eef_pos: pose[:3]\n  eef_quat: pose[3:7]:wxyz\n"
    )
    data = dataset.read()
    assert paired(data) == ALL and not data.notes
    first = data.episodes[0]
    assert first.actions[0].tolist() == [20, 20.25, 20.5]
    state = {field: np.round(values[0], 2).tolist() for field, values in first.low_dim.state.items()}
    expected = {"joint_pos": [-20, -20.25, -20.5], "last": [-20.5], "eef_pos": [1, 2, 3]}
    assert state == expected | {"eef_quat": [0.1, 0.7, 0.5, 0.5]}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("joint_pos: qpos", "names 'qpos', but .* has only"),
        ("joint_pos: action[1:9]", r"action has 3 numbers"),
        ("joint_pos: action:wxyz", "A quaternion has 4"),
        ("success: action", "must take 1"),
        ("joints: action", "Unknown entry of `columns` 'joints'"),
    ],
)
def test_columns_that_cannot_be_what_they_are_named_are_refused(tmp_path, columns, message):
    dataset = Dataset(tmp_path, episodes=1).write()
    dataset.conventions += f"columns:\n  {columns}\n"
    with pytest.raises(InputError, match=message):
        dataset.read()


@pytest.mark.parametrize("writer", ["openpi", "lerobot"])
def test_the_droid_preset_reads_joint_velocities_from_either_conversion(tmp_path, writer):
    """The columns are those of openpi's convert_droid_data_to_lerobot.py, and of LeRobot's port_droid.py."""
    joints, velocities = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, LENGTH, 7)))
    gripper = np.linspace(0, 1, LENGTH, dtype=np.float32)
    cameras, commands = ("exterior_image_1_left", "wrist_image_left"), np.c_[velocities, gripper]
    columns = {"joint_position": joints, "gripper_position": gripper, "actions": commands}
    if writer == "lerobot":
        cameras = ("observation.images.exterior_1_left", "observation.images.wrist_left")
        columns = {"observation.state.joint_position": joints, "observation.state.gripper_position": gripper}
        columns |= dict.fromkeys(("observation.state", "action"), np.c_[joints, gripper])
        columns |= {"action.joint_velocity": velocities, "action.gripper_position": gripper}
    dataset = Dataset(tmp_path, "v2.1", episodes=1)
    dataset.without("action", "observation.state")
    dataset.each_row(lambda row: columns)
    dataset.features, dataset.info["fps"] = dict.fromkeys(cameras, dataset.features[CAMERA]), 15
    (found,) = (data := dataset.write().read(conventions="droid")).episodes
    assert np.array_equal(found.actions, commands) and data.spec.state == {"joint_pos": 7, "gripper_pos": 1}
    assert np.array_equal(found.low_dim.state["joint_pos"], joints) and list(found.cameras) == ["scene", "wrist"]


def test_the_libero_preset_reads_openpis_column_names_at_liberos_rate(tmp_path):
    root = layouts.lerobot_v2(tmp_path, video=True, fps=20)
    info = (root / "meta/info.json").read_text().replace(layouts.KEYS["wrist"], "wrist_image")
    (root / "meta/info.json").write_text(info.replace(layouts.KEYS["scene"], "image").replace('"fps": 20', '"fps": 10'))
    for role, name in (("wrist", "wrist_image"), ("scene", "image")):
        for folder in root.glob(f"videos/*/{layouts.KEYS[role]}"):
            shutil.move(folder, folder.with_name(name))
    data = read_demonstrations(DataConfig(str(root), conventions="libero"))
    assert len(data.episodes) == 3 and data.spec.action.rate_hz == 20


def test_the_rate_is_the_datasets_unless_the_conventions_state_one(tmp_path):
    dataset = Dataset(tmp_path, "v2.1", episodes=1)
    dataset.info["fps"] = 30
    data = dataset.write().read()
    assert data.spec.action.rate_hz == 20 and "give `rate_hz: 30`" in data.notes[0]
    dataset.conventions = dataset.conventions.replace(", rate_hz: 20", "")
    assert (data := dataset.read()).spec.action.rate_hz == 30 and not data.notes


@pytest.mark.parametrize("key", ["next.success", "next.reward", "is_success", "reward", "won"])
def test_failures_are_not_imitated_whichever_column_tells_them(tmp_path, key):
    dataset = Dataset(tmp_path)
    dataset.each_row(lambda row: {key: np.float32((row["frame_index"] == LENGTH - 2) & (row["episode_index"] == 2))})
    dataset.conventions += "columns: {success: won}\n" * (key == "won")
    assert paired(data := dataset.write().read()) == [2] and "2 episodes" in data.notes[-1]
    assert [each.success for each in dataset.read(failures=True).episodes] == [False, True, False]


def test_a_dense_reward_and_a_flag_that_is_never_set_tell_no_outcome(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.each_row(lambda row: {"next.reward": row["timestamp"]})
    data = dataset.write().read()
    assert [each.success for each in data.episodes] == [None] * 3 and "not just 0 and 1" in data.notes[0]
    dataset.each_row(lambda row: {"next.success": np.zeros(LENGTH, bool)})
    assert paired(data := dataset.write().read()) == ALL and "marks no episode as a success" in data.notes[0]
    with pytest.raises(InputError, match=r"No episode .* ended in success"):
        dataset.read(failures=False)


def with_gripper(folder, commands, declared=""):
    dataset = Dataset(folder, "v2.1", episodes=1)
    dataset.each_row(lambda row: {"action": np.float32(np.c_[np.zeros((LENGTH, 6)), np.resize(commands, LENGTH)])})
    dataset.conventions = dataset.conventions.replace(ACTION, f"action: {{{declared}}}\n")
    return dataset.write()


@pytest.mark.parametrize(
    ("commands", "declared", "noted"),
    [
        ([1, 0], "", True),
        ([0, 100], "", True),
        ([-1, 1], "gripper_close: 0, gripper_open: 1", True),
        ([1, 0], "gripper_close: 0, gripper_open: 1", False),
        ([-1, 1], "", False),
        ([-1], "", False),
    ],
)
def test_a_gripper_that_does_not_go_between_its_declared_ends_is_noted(tmp_path, commands, declared, noted):
    assert any("declared to close" in note for note in with_gripper(tmp_path, commands, declared).read().notes) == noted


def test_actions_beyond_a_declared_range_are_refused(tmp_path):
    with pytest.raises(InputError, match="runs from 0 to 3, but its declared range is -1 to 1"):
        with_gripper(tmp_path, [0, 3], "low: -1, high: 1").read()


def test_datasets_whose_grippers_differ_are_joined_in_the_firsts_numbers(tmp_path):
    roots = []
    for name, commands, ends in (("usual", [-1, 1], (1, -1)), ("inverse", [1, 0], (0, 1))):
        roots.append(with_gripper(tmp_path / name, commands).root)
        own = {"action": dict(zip(("gripper_close", "gripper_open"), ends, strict=True)), "state": ["joint_pos"]}
        (roots[-1] / "meta/conventions.json").write_text(json.dumps(own))
    first, second = read_demonstrations(DataConfig([str(root) for root in roots])).episodes
    assert first.actions[:2, -1].tolist() == [-1, 1] and np.array_equal(first.actions, second.actions)


def test_a_split_is_taken_only_when_it_is_named(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.info["splits"] = {"train": "0:2", "val": "2:3"}
    assert paired(dataset.write().read()) == ALL and paired(dataset.read(split="val")) == [2]
    with pytest.raises(InputError, match="all, train, val"):
        dataset.read(split="test")


@pytest.mark.parametrize("keys", [{"instruction": "wave"}, {"state_sizes": {"finger_pos": 2}}])
def test_a_key_that_would_be_ignored_is_refused(tmp_path, keys):
    with pytest.raises(InputError, match=f"data.{next(iter(keys))} would not be used"):
        Dataset(tmp_path, episodes=1).write().read(**keys)


@pytest.mark.slow
def test_sft_trains_on_a_declared_gripper_as_on_the_usual_one(tmp_path, monkeypatch):
    """`mini` closes at 1 and opens at -1."""
    monkeypatch.setattr("tests.data.published.SIZE", (64, 64))
    losses = []
    for name, commands, declared in (("a", [-1, 1], ""), ("b", [1, 0], ", gripper_close: 0, gripper_open: 1")):
        dataset, rng = Dataset(tmp_path / name, "v2.1", episodes=1), np.random.default_rng(0)
        action = np.c_[rng.uniform(-0.5, 0.5, (LENGTH, 6)), np.resize(commands, LENGTH)]
        dataset.rows[0] |= {"action": action, "observation.state": rng.normal(0, 0.1, (LENGTH, 8))}
        dataset.features["hand"] = dataset.features[CAMERA]
        cameras = f"cameras: {{scene: {{key: {CAMERA}}}, wrist: {{key: hand}}}}"
        (file := tmp_path / f"{name}.yaml").write_text(f"action: {{rate_hz: 10{declared}}}\n{cameras}")
        given = (f"data.path={dataset.write().root}", f"data.conventions={file}", f"run.dir={tmp_path / name / 'run'}")
        run = vla_rl.sft("policy=mini", "sft.steps=2", "sft.batch_size=4", *given)
        losses.append(json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_numbers_of_the_state_that_no_field_takes_are_named(tmp_path):
    dataset = Dataset(tmp_path, episodes=1).write()
    dataset.conventions += "columns:\n  joint_pos: observation.state[0:2]\n"
    assert "observation.state[2] of" in dataset.read().notes[0]
