import json

import h5py
import numpy as np
import pytest

from tests.data import layouts, script
from tests.data.script import read
from tests.sims.libero.reference import run_stock
from vla_rl.contracts import ActionSpec, Episode, InputError
from vla_rl_sims.libero import LiberoConfig

NAME = "KITCHEN_SCENE10_close_the_top_drawer_of_the_cabinet_demo.hdf5"


def replace_array(path, key, change):
    with h5py.File(path, "r+") as file:
        values = change(file[key][()])
        del file[key]
        if values is not None:
            file[key] = values


@pytest.mark.parametrize("states", [True, False], ids=["measured", "by_attributes"])
@pytest.mark.parametrize("regenerated", [True, False], ids=["openvla", "original"])
def test_libero_pairs_each_observation_with_the_action_that_followed(tmp_path, regenerated, states):
    layouts.libero(tmp_path / NAME, regenerated, states=states)
    before, data = script.fingerprint(tmp_path), read(tmp_path)
    assert data.spec.action == ActionSpec() and bool(data.notes) != regenerated
    assert [task.instruction for task in data.spec.tasks] == ["close the top drawer of the cabinet"]
    for number, each in enumerate(data.episodes):
        assert each.success
        script.assert_follows_the_script(each, number, 5 if regenerated else 4, start=0 if regenerated else 1)
    assert len(data.episodes) == 3 and script.fingerprint(tmp_path) == before


def test_liberos_alignment_is_measured_even_where_the_attributes_were_lost(tmp_path):
    with h5py.File(layouts.libero(tmp_path / NAME), "r+") as file:
        file["data"].attrs.clear()
    script.assert_follows_the_script(read(tmp_path).episodes[0], 0, 4, start=1)


def test_a_folder_gives_the_first_episodes_of_each_task_by_number(tmp_path):
    layouts.libero(tmp_path / NAME, episodes=(10, 2, 3))
    layouts.libero(tmp_path / "renamed.hdf5", episodes=(0, 1))
    (tmp_path / f"._{NAME}").write_bytes(b"a resource fork")
    data = read(tmp_path, episodes_per_task=2)
    assert [each.name.split()[0] for each in data.episodes] == ["demo_2", "demo_3", "demo_0", "demo_1"]
    assert [(task.index, task.instruction) for task in data.spec.tasks][1] == (1, "Worded otherwise")


def test_a_list_may_mix_formats_whose_actions_and_cameras_agree(tmp_path):
    sources = [layouts.libero(tmp_path / NAME), layouts.lerobot_v2(tmp_path / "lerobot")]
    data = read(sources, conventions="libero")
    assert len(data.episodes) == 6 and len(data.spec.tasks) == 3
    assert {tuple(each.low_dim.state) for each in data.episodes} == {("eef_pos", "eef_quat", "finger_pos")}
    with pytest.raises(InputError, match=r"differ in their action.*gripper_close"):
        read([sources[0], layouts.maniskill(tmp_path / "stack.h5")], instruction="stack")


@pytest.mark.parametrize("controller", [layouts.OSC, {"type": "BASIC", "body_parts": {"right": layouts.OSC}}])
def test_robomimic_is_read_as_stored(tmp_path, controller):
    path = layouts.robomimic(tmp_path / "image.hdf5", controller)
    before, data = script.fingerprint(tmp_path), read(path, instruction="lift the cube")
    assert data.spec.action == ActionSpec() and [each.success for each in data.episodes] == [True, False, True]
    assert "1 of the 3 demonstrations did not end in success" in data.notes[0]
    for number, each in enumerate(data.episodes):
        script.assert_follows_the_script(each, number, script.LENGTHS[number])
    assert script.fingerprint(tmp_path) == before


def test_maniskill_loses_its_last_observation_and_gets_our_quaternions_and_fingers(tmp_path):
    path = layouts.maniskill(tmp_path / "trajectory.rgb.pd_ee_delta_pose.physx_cpu.h5")
    before, data = script.fingerprint(tmp_path), read(path, instruction="stack the cubes")
    assert (data.spec.action.gripper_close, data.spec.action.metres_per_unit) == (-1, 0.1)
    assert [each.success for each in data.episodes] == [True, False, True] and "20 Hz" in data.notes[0]
    for number, each in enumerate(data.episodes):
        script.assert_follows_the_script(each, number, script.LENGTHS[number])
    assert script.fingerprint(tmp_path) == before


def test_an_instruction_is_asked_for_once_per_task_unless_the_file_has_one(tmp_path):
    for task in ("Can", "Lift"):
        layouts.robomimic(tmp_path / f"{task}.hdf5", task=task)
    with pytest.raises(InputError, match=r"Give data\.instruction"):
        read(tmp_path)
    with pytest.raises(InputError, match="one text for 2 tasks"):
        read(tmp_path, instruction="lift")
    with h5py.File(tmp_path / "Lift.hdf5", "r+") as file:
        file["data/demo_0"].attrs["ep_meta"] = json.dumps({"lang": "its own"})
    told = [each.low_dim.instructions[0] for each in read(tmp_path, instruction={"Can": "a", "Lift": "b"}).episodes]
    assert told == ["a", "a", "a", "its own", "b", "b"]


def test_unknown_actions_and_cameras_are_asked_for_and_then_taken_from_the_conventions(tmp_path):
    absolute = layouts.robomimic(tmp_path / "image_abs.hdf5")
    replace_array(absolute, "data/demo_0/actions", lambda actions: actions + np.array([0, 0, 0, np.pi, 0, 0, 0]))
    for path, message in (
        (absolute, "far outside"),
        (layouts.robomimic(tmp_path / "joints.hdf5", {"type": "JOINT_VELOCITY"}), "JOINT_VELOCITY"),
        (layouts.maniskill(tmp_path / "xarm.h5", robot="xarm6"), "not known to be a Panda"),
        (layouts.maniskill(tmp_path / "short.h5", mode="pd_joint_pos"), "7 numbers for pd_joint_pos"),
        (layouts.robomimic(tmp_path / "side.hdf5", cameras=("sideview",)), "sideview_image"),
    ):
        with pytest.raises(InputError, match=f"{message}.*data.conventions=FILE"):
            read(path, instruction="do it")
    (tmp_path / "side.yaml").write_text(
        "action: {mode: absolute}\ncameras: {scene: {key: sideview_image, mirror: true}}"
    )
    data = read(path, instruction="do it", conventions=str(tmp_path / "side.yaml"))
    assert data.spec.action.mode == "absolute"
    assert np.array_equal(data.episodes[0].observations().images["scene"], script.frames(0, 5, "scene")[:, :, ::-1])


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("obs/eye_in_hand_rgb", lambda _: None, "eye_in_hand_rgb is missing"),
        ("obs/agentview_rgb", lambda frames: frames[:-1], r"agentview_rgb has shape \[4,"),
        ("obs/gripper_states", lambda values: values[:-1], r"finger_pos has shape \[4,"),
        ("obs/ee_pos", lambda values: values * np.nan, "eef_pos is not finite"),
        ("actions", lambda _: None, "actions"),
        ("actions", lambda values: values[:, :6], r"actions has shape \[5, 6\]"),
    ],
)
def test_a_corrupt_episode_is_left_out_by_name_or_refused_if_none_may_be(tmp_path, key, change, message):
    replace_array(layouts.libero(tmp_path / NAME), f"data/demo_1/{key}", change)
    with pytest.raises(InputError, match=f"demo_1 of .*{NAME} is corrupt: .*{message}"):
        read(tmp_path, max_damaged=0)
    data = read(tmp_path)
    assert [each.name[:6] for each in data.episodes] == ["demo_0", "demo_2"] and "demo_1 of" in data.notes[-1]


def test_files_that_cannot_serve_are_refused_with_the_fix(tmp_path):
    cut = layouts.libero(tmp_path / NAME)
    cut.write_bytes(cut.read_bytes()[:100_000])
    layouts.maniskill(tmp_path / "alone.h5").with_suffix(".json").unlink()
    replace_array(layouts.maniskill(tmp_path / "even.h5"), "traj_0/obs/agent/qpos", lambda values: values[:-1])
    h5py.File(tmp_path / "empty.hdf5", "w").close()
    layouts.lerobot_v2(tmp_path / "outer/inner")
    for path, message in (
        (cut, f"{NAME} is corrupt.*truncated"),
        (tmp_path / "alone.h5", r"alone\.json"),
        (tmp_path / "even.h5", r"traj_0 .* 5 actions call for \[6,"),
        (tmp_path / "empty.hdf5", "holds no episode"),
        (tmp_path / "absent.hdf5", "does not exist"),
        (tmp_path / "outer", "Did you mean .*inner"),
    ):
        with pytest.raises(InputError, match=message):
            read(path, instruction="do it", max_damaged=0)


def test_a_maniskill_file_that_mixes_control_modes_is_refused(tmp_path):
    beside = layouts.maniskill(tmp_path / "mixed.h5").with_suffix(".json")
    facts = json.loads(beside.read_text())
    facts["episodes"][2]["control_mode"] = "pd_joint_pos"
    beside.write_text(json.dumps(facts))
    with pytest.raises(InputError, match="mixes the control modes pd_ee_delta_pose, pd_joint_pos"):
        read(tmp_path, instruction="stack the cubes")


@pytest.mark.libero
@pytest.mark.slow
def test_what_stock_libero_observes_is_read_as_our_simulator_shows_it(tmp_path):
    """The file is filled as LIBERO's create_dataset.py fills it. `differences` is what `sim=libero` is held to."""
    config = LiberoConfig(suite="libero_90", tasks=0, image_size=32)
    spec, actions = config.spec(), np.random.default_rng(0).uniform(-1, 1, (4, 7)).astype(np.float32)
    stock = run_stock(config, Episode("libero_90", 0, "test", 0), actions)
    from robosuite.utils.transform_utils import quat2axisangle

    with h5py.File(tmp_path / f"{spec.tasks[0].name}_demo.hdf5", "w") as file:
        demo, after = file.create_group("data/demo_0"), stock.observations[1:]
        demo["actions"], file["data"].attrs["problem_info"] = actions, "{}"
        demo["obs/ee_ori"] = [quat2axisangle(each["robot0_eef_quat"].copy()) for each in after]
        for key, observable in {
            "agentview_rgb": "agentview_image",
            "eye_in_hand_rgb": "robot0_eye_in_hand_image",
            "ee_pos": "robot0_eef_pos",
            "gripper_states": "robot0_gripper_qpos",
            "joint_states": "robot0_joint_pos",
        }.items():
            demo[f"obs/{key}"] = [each[observable] for each in after]

    data = read(tmp_path)
    assert (data.spec.cameras, data.spec.state, data.spec.action) == (spec.cameras, spec.state, spec.action)
    assert np.array_equal(data.episodes[0].actions, actions[1:])
    for steps, seen in enumerate(data.episodes[0].iter_observations(), start=1):
        frames, state = ({key: values[0] for key, values in part.items()} for part in (seen.images, seen.state))
        assert set(stock.differences(steps, frames, state)) <= {"eef_quat"}
        np.testing.assert_allclose(state["eef_quat"], stock.observations[steps]["robot0_eef_quat"], atol=1e-6)
        assert seen.instructions == (spec.tasks[0].instruction,)
