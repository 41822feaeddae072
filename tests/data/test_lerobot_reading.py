import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.data import layouts, script
from tests.data.script import read
from tests.hub.server import StandInHub
from vla_rl.contracts import InputError, Observation
from vla_rl.data.columns import observed_state
from vla_rl.policy.conventions import LIBERO

TABLE, VIDEO = "data/chunk-000/episode_000001.parquet", "videos/chunk-000/observation.images.image2/episode_000001.mp4"


def conventions_file(folder, **changes):
    (folder / "conventions.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(LIBERO.to_dict() | changes))))
    return str(folder / "conventions.yaml")


@pytest.mark.parametrize(("version", "video"), [("v2.0", False), ("v2.0", True), ("v2.1", False), ("v2.1", True)])
def test_version_2_is_read_upright_and_aligned_and_left_untouched(tmp_path, version, video):
    before = script.fingerprint(layouts.lerobot_v2(tmp_path, version, video))
    data = read(tmp_path, conventions="libero")
    assert [task.instruction for task in data.spec.tasks] == list(script.TEXTS[:2]) and not data.notes
    for demonstration, number in zip(data.episodes, (0, 2, 1), strict=True):
        script.assert_follows_the_script(demonstration, number, script.LENGTHS[number], lossy=video)
        assert set(demonstration.low_dim.instructions) == {script.TEXTS[number]} and demonstration.success is None
    assert script.fingerprint(tmp_path) == before


def test_a_policy_with_the_same_conventions_sees_the_stored_numbers(tmp_path):
    seen = read(layouts.lerobot_v2(tmp_path), conventions="libero").episodes[0].observations()
    assert np.array_equal(LIBERO.state_vector(seen), script.state_vectors(0, 5))
    assert np.array_equal(LIBERO.frames(seen)[layouts.KEYS["wrist"]], script.frames(0, 5, "wrist")[:, :, ::-1])


@pytest.mark.parametrize(("branch", "longest"), [("keep_sign", 6.2), ("positive_x", 6.2), ("shortest", np.pi)])
def test_rotation_vectors_survive_every_branch_to_the_last_bit(branch, longest):
    axes = np.random.default_rng(0).normal(size=(500, 3))
    axes[:, 0] = np.abs(axes[:, 0]) if branch == "positive_x" else axes[:, 0]
    angles = np.r_[np.linspace(0, longest, 450), [np.pi] * 50][:, None]
    stored = np.float32(angles * axes / np.linalg.norm(axes, axis=1, keepdims=True))
    conventions = replace(LIBERO, state=("eef_axis_angle",), axis_angle=branch)
    again = conventions.state_vector(Observation({}, observed_state({"eef_axis_angle": stored}, branch, ""), ()))
    # `shortest` has no vector longer than π, so one that rounding made longer comes back a bit shorter.
    np.testing.assert_allclose(again, stored, rtol=0, atol=5e-7 * (branch == "shortest"))


def test_the_first_episodes_of_each_task_are_taken_and_no_other_is_opened(tmp_path):
    (layouts.lerobot_v2(tmp_path) / "data/chunk-001/episode_000002.parquet").unlink()
    assert [len(each) for each in read(tmp_path, conventions="libero", episodes_per_task=1).episodes] == [5, 7]
    with pytest.raises(InputError, match="has 1 episodes of 'put the bowl on the plate'"):
        read(tmp_path, conventions="libero", episodes_per_task=2)


def test_a_frame_rate_that_is_not_the_control_rate_is_noted(tmp_path):
    assert "says 10 frames a second" in read(layouts.lerobot_v2(tmp_path, fps=10), conventions="libero").notes[0]


def test_what_the_dataset_does_not_say_is_asked_for(tmp_path):
    root = layouts.lerobot_v2(tmp_path / "data")
    with pytest.raises(InputError, match=r"images\.image2.*data\.conventions"):
        read(root)
    with pytest.raises(InputError, match=r"^data\.conventions is 'libro'"):
        read(root, conventions="libro")
    joints = conventions_file(tmp_path, state=["joint_pos", "finger_pos"])
    with pytest.raises(InputError, match=r"joint_pos and finger_pos.*data\.state_sizes"):
        read(root, conventions=joints)
    assert read(root, conventions=joints, state_sizes={"joint_pos": 7}).spec.state == {"joint_pos": 7, "finger_pos": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cameras": {"scene": {"key": "top"}}}, "no camera top"),
        ({"action": {"size": 8}}, "have 7 numbers"),
        ({"state": ["eef_pos", "eef_quat"]}, "has 8 numbers"),
        ({"axis_angle": "shortest"}, "shortest` never gives"),
    ],
)
def test_conventions_that_do_not_describe_the_dataset_are_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(layouts.lerobot_v2(tmp_path / "data"), conventions=conventions_file(tmp_path, **changes))


def cut(path, keep=0.6):
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])


def edit(root, change):
    pq.write_table(change(pq.read_table(root / TABLE)), root / TABLE)


def with_cell(key, value):
    def change(table):
        cells = table[key].to_pylist()
        return table.drop_columns(key).append_column(key, pa.array([*cells[:3], value, *cells[4:]]))

    return lambda root: edit(root, change)


def cut_behind_the_index(root):
    noise = np.random.default_rng(0).integers(256, size=(7, *script.SIZE, 3), dtype=np.uint8)
    layouts.write_mp4(root / VIDEO, noise, movflags="faststart")
    cut(root / VIDEO)


@pytest.mark.parametrize(
    ("video", "damage", "message"),
    [
        (False, lambda root: cut(root / TABLE), "cannot be read"),
        (False, lambda root: (root / TABLE).unlink(), "cannot be read"),
        (False, lambda root: edit(root, lambda table: table.slice(1)), "6 of its rows.*says 7"),
        (False, lambda root: edit(root, lambda table: table.drop_columns(layouts.KEYS["wrist"])), "lacks.*image2"),
        (False, with_cell("action", [np.nan] * 7), "actions is not finite at step 3"),
        (False, with_cell("action", [0.0] * 6), "differ in length"),
        (False, with_cell("observation.state", [0.0, 0, 0, np.inf, 0, 0, 0, 0]), "eef_quat is not finite"),
        (False, with_cell("frame_index", 9), "not consecutive"),
        (False, with_cell("task_index", 9), "no task 9"),
        (False, with_cell(layouts.KEYS["wrist"], None), "image2 is missing"),
        (True, lambda root: (root / VIDEO).unlink(), "lacks its video"),
        (True, lambda root: cut(root / VIDEO), "cannot be decoded"),
        (True, cut_behind_the_index, "mp4 (cannot be decoded|has fewer)"),
        (True, lambda root: layouts.write_mp4(root / VIDEO, script.frames(1, 6, "wrist")), "fewer frames than its 7"),
    ],
)
def test_a_corrupt_episode_is_left_out_by_name_or_refused_if_none_may_be(tmp_path, video, damage, message):
    damage(layouts.lerobot_v2(tmp_path, video=video))
    with pytest.raises(InputError, match=f"Episode 1 of .*{message}"):
        read(tmp_path, conventions="libero", max_damaged=0)
    data = read(tmp_path, conventions="libero")
    assert data.notes[0].startswith("1 of the 3 episodes") and "Episode 1 of" in data.notes[0]
    for demonstration, number in zip(data.episodes, (0, 2), strict=True):
        script.assert_follows_the_script(demonstration, number, script.LENGTHS[number], lossy=video)


@pytest.mark.parametrize(
    ("cell", "message"),
    [({"bytes": b"junk", "path": None}, "cannot be decoded"), (layouts.png(np.zeros((8, 8, 3), np.uint8)), "pixels")],
)
def test_a_bad_picture_is_refused_by_name_when_it_is_reached(tmp_path, cell, message):
    with_cell(layouts.KEYS["wrist"], cell)(layouts.lerobot_v2(tmp_path))
    damaged = read(tmp_path, conventions="libero").episodes[2]
    with pytest.raises(InputError, match=f"Episode 1 of .*image2.*{message}"):
        damaged.observations()


def test_rows_are_found_when_the_table_of_contents_names_the_wrong_file(tmp_path):
    first, second = tmp_path / TABLE.replace("01.", "00."), tmp_path / TABLE
    layouts.lerobot_v2(tmp_path)
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    for demonstration, number in zip(read(tmp_path, conventions="libero").episodes, (0, 2, 1), strict=True):
        script.assert_follows_the_script(demonstration, number, script.LENGTHS[number])


def test_a_hub_name_fetches_only_the_chosen_episodes_and_works_offline_afterwards(tmp_path, monkeypatch):
    with StandInHub(monkeypatch, tmp_path / "cache") as hub:
        with pytest.raises(InputError, match="Hub did not provide it"):
            read("someone/demos")
        first = hub.push("someone/demos", layouts.lerobot_v2(tmp_path / "remote", video=True), kind="dataset")
        read("someone/demos", conventions="libero", episodes_per_task=1)
        hub.push("someone/demos", {"README.md": b"Moved."}, kind="dataset")
        assert len(read(f"someone/demos@{first}", conventions="libero", episodes_per_task=1).episodes) == 2
        fetched = hub.downloaded("someone/demos")
    assert VIDEO in fetched and not any("000002" in file for file in fetched)
    offline = read("someone/demos", conventions="libero", episodes_per_task=1)
    script.assert_follows_the_script(offline.episodes[1], 1, 7, lossy=True)
