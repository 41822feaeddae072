"""HDF5 files as robomimic, robosuite, ManiSkill and Isaac Lab leave them."""

import json
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest

import vla_rl
from tests.data import layouts, script
from tests.data.script import read
from tests.data.test_hdf5 import NAME, replace_array
from vla_rl.contracts import InputError
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations


def conventions(folder, text):
    (folder / "conventions.yaml").write_text(text)
    return str(folder / "conventions.yaml")


def numbers(data):
    return [int(each.name.split()[0].rpartition("_")[2]) for each in data.episodes]


def isaac(path, task="Isaac-Stack-Cube-Franka-IK-Rel-Visuomotor-v0", version=2, cameras=("table_cam", "wrist_cam")):
    """As its HDF5DatasetFileHandler writes. Episode 1 fails."""
    with h5py.File(path, "w") as file:
        arguments = {"env_name": task, "type": 2, "sim_args": {"dt": 0.01, "decimation": 4}}
        file.create_group("data").attrs["env_args"] = json.dumps(arguments)
        file.attrs.update({"format_version": 1} if version == 3 else {})
        for number, rows in enumerate(script.LENGTHS):
            demo, state = file.create_group(f"data/demo_{number}"), script.state(number, rows)
            demo.attrs["success"], demo["actions"] = number != 1, script.actions(number, rows)
            demo["obs/eef_pos"], demo["obs/gripper_pos"] = state["eef_pos"], state["finger_pos"]
            demo["obs/eef_quat"] = np.roll(state["eef_quat"], int(version == 2), axis=1)
            demo["obs/joint_pos"], demo["obs/object"] = np.zeros((rows, 9)), np.ones((rows, 4))
            for role, camera in zip(script.ROLES, cameras, strict=False):
                demo[f"obs/{camera}"] = script.frames(number, rows, role)
    return path


@pytest.mark.parametrize("version", [2, 3])
def test_isaac_lab_gives_its_state_outcomes_and_rate_with_our_quaternions(tmp_path, version):
    data = read(isaac(tmp_path / "stack.hdf5", version=version), instruction="stack")
    assert [each.success for each in data.episodes] == [True, False, True]
    assert (data.spec.action.rate_hz, data.spec.action.gripper_close, data.spec.action.metres_per_unit) == (25, -1, 0.5)
    assert any(note.startswith("joint_pos, object of") for note in data.notes)
    for number, each in enumerate(data.episodes):
        script.assert_follows_the_script(each, number, script.LENGTHS[number])


def test_another_isaac_lab_task_is_described_by_conventions_and_gets_its_own_advice(tmp_path):
    path = isaac(tmp_path / "own.hdf5", "Mine-v0", cameras=())
    with pytest.raises(InputError, match=r"unknown \(Isaac Lab's Mine-v0\)"):
        read(path, instruction="go")
    with pytest.raises(InputError, match=r"no camera table_cam.*--enable_cameras"):
        read(
            path, instruction="go", conventions=conventions(tmp_path, "action: {}\ncameras: {scene: {key: table_cam}}")
        )
    text = "action: {}\nstate: [joint_pos, cube]\ncolumns:\n  cube: object[:3]"
    data = read(path, instruction="go", conventions=conventions(tmp_path, text))
    assert (data.spec.state["joint_pos"], data.spec.state["cube"], data.spec.action.rate_hz) == (9, 3, 25)
    with pytest.raises(InputError, match="no state field goal"):
        read(path, instruction="go", conventions=conventions(tmp_path, "action: {}\nstate: [goal]"))


def test_robomimic_without_cameras_keeps_the_objects_state(tmp_path):
    with h5py.File(path := layouts.robomimic(tmp_path / "low_dim.hdf5", cameras=()), "r+") as file:
        for number, rows in enumerate(script.LENGTHS):
            file[f"data/demo_{number}/obs/object"] = np.full((rows, 10), number)
    data = read_demonstrations(DataConfig(str(path), instruction="lift"), to_imitate=True)
    assert not data.spec.cameras and [each.low_dim.state["object"][0, 0] for each in data.episodes] == [0, 2]
    assert "dataset_states_to_obs.py" in data.notes[0]


def test_robomimics_training_mask_applies_unless_another_is_named(tmp_path):
    with h5py.File(path := layouts.robomimic(tmp_path / "image.hdf5"), "r+") as file:
        file["mask/train"], file["mask/valid"] = np.array(["demo_2", "demo_0"], "S"), np.array(["demo_1"], "S")
    found = {split: numbers(read(path, instruction="lift", split=split)) for split in (None, "valid", "all")}
    assert found == {None: [0, 2], "valid": [1], "all": [0, 1, 2]}
    with pytest.raises(InputError, match="all, train, valid"):
        read(path, instruction="lift", split="better")
    with pytest.raises(InputError, match=r"data\.split would not be used"):
        read(layouts.libero(tmp_path / NAME), split="train")


@pytest.mark.parametrize("stored", [lambda f: f.transpose(0, 3, 1, 2), lambda f: np.concatenate([f, f[..., :1]], 3)])
def test_frames_may_have_their_channels_first_or_an_alpha(tmp_path, stored):
    path = layouts.robomimic(tmp_path / "image.hdf5")
    for number in range(3):
        replace_array(path, f"data/demo_{number}/obs/agentview_image", stored)
    script.assert_follows_the_script(read(path, instruction="lift").episodes[0], 0, 5)


@pytest.mark.parametrize("lacking", ["obs/robot0_eye_in_hand_image", "obs", "actions"])
def test_a_first_episode_that_lacks_something_does_not_describe_the_file(tmp_path, lacking):
    with h5py.File(path := layouts.robomimic(tmp_path / "image.hdf5"), "r+") as file:
        del file[f"data/demo_0/{lacking}"]
    data = read(path, instruction="lift")
    assert numbers(data) == [1, 2] and list(data.spec.cameras) == ["scene", "wrist"]


def test_one_damaged_file_of_a_folder_is_left_out_and_a_pointer_is_named(tmp_path):
    layouts.libero(tmp_path / NAME)
    (cut := layouts.libero(tmp_path / "cut_demo.hdf5")).write_bytes(cut.read_bytes()[:5000])
    assert len((data := read(tmp_path)).episodes) == 3 and "cut_demo.hdf5 is corrupt" in data.notes[0]
    cut.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        read(tmp_path)


def test_an_interrupted_maniskill_recording_gives_the_episodes_that_both_files_have(tmp_path):
    with h5py.File(path := layouts.maniskill(tmp_path / "trajectory.h5"), "r+") as file:
        file.create_group("traj_3")
    assert numbers(data := read(path, instruction="stack")) == [0, 1, 2] and "traj_3 is in only one" in data.notes[1]


@pytest.mark.skipif(find_spec("robosuite") is None, reason="needs robosuite's own demonstrations")
def test_robosuites_own_recording_is_told_its_two_steps_or_read_by_its_simulator_states(tmp_path):
    path = Path(find_spec("robosuite").origin).parent / "models/assets/demonstrations/lift/demo.hdf5"
    with pytest.raises(InputError, match=r"convert_robosuite\.py.*dataset_states_to_obs\.py.*actions, states"):
        read(path, instruction="lift")
    text = "action: {}\nstate: [joint_pos]\ncolumns:\n  joint_pos: states[1:8]"
    data = read(path, instruction="lift", conventions=conventions(tmp_path, text))
    with h5py.File(path) as file:
        assert len(data.episodes) == len(file["data"]) and data.spec.suite == "Lift"
        assert np.array_equal(data.episodes[0].low_dim.state["joint_pos"], file["data/demo_1/states"][:, 1:8])
        assert np.array_equal(data.episodes[0].actions, np.float32(file["data/demo_1/actions"]))


@pytest.mark.slow
def test_a_policy_without_cameras_learns_from_maniskills_hidden_goal(tmp_path):
    with h5py.File(path := layouts.maniskill(tmp_path / "trajectory.h5"), "r+") as file:
        for number, rows in enumerate(script.LENGTHS):
            file[f"traj_{number}/obs/extra/goal_pos"] = np.full((rows + 1, 3), number, np.float32)
    given = (f"data.path={path}", "data.instruction=pick", f"run.dir={tmp_path / 'run'}")
    run = vla_rl.sft("policy=mini_blind", "sft.steps=1", "sft.batch_size=2", *given)
    assert "goal_pos" in json.loads((run.dir / "policy/vla_rl.json").read_text())["conventions"]["state"]
