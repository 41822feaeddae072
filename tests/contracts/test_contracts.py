import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.contracts import Camera, Conventions, Episode, InputError, Observation
from vla_rl.contracts.conventions import axis_angle


def test_contracts_and_workers_do_not_import_torch():
    code = "import sys, vla_rl.contracts, vla_rl.envs.worker, vla_rl.cli.main; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_start_follows_from_the_identity_and_the_noise_also_from_seed_and_draw():
    episode = Episode("suite", 1, "test", 2)
    changes = ({}, {"suite": "other"}, {"task": 2, "index": 1}, {"split": "val"}, {"index": 3})
    assert len({replace(episode, **change).start_seed for change in changes}) == len(changes)
    again = replace(episode, draw=1)
    assert again.start_seed == episode.start_seed
    assert len({episode.noise_seed(0), episode.noise_seed(1), again.noise_seed(0)}) == 3


def test_axis_angle_branches_are_the_same_rotation_and_continuous_where_they_say():
    quats = Rotation.random(50, rng=0).as_quat()
    for branch in ("keep_sign", "positive_x", "shortest"):
        assert Rotation.from_rotvec(axis_angle(quats, branch)).approx_equal(Rotation.from_quat(quats), 1e-7).all()
    down = np.array([[1.0, 0, 0, 1e-3], [-1.0, 0, 0, 1e-3]])
    assert axis_angle(down, "positive_x")[:, 0] == pytest.approx([np.pi - 2e-3, np.pi + 2e-3], abs=1e-5)
    assert axis_angle(down, "keep_sign")[:, 0] == pytest.approx([np.pi - 2e-3, 2e-3 - np.pi], abs=1e-5)
    assert axis_angle(np.array([[0.0, 0, 0, 1]]), "keep_sign").tolist() == [[0, 0, 0]]


def test_equal_sizes_with_unequal_meanings_are_refused():
    spec = LineConfig().spec()
    GaussianFlow.conventions.check(spec)
    with pytest.raises(InputError, match=r"gripper_close is 1\.0 for the policy and 0\.0 for the simulator"):
        GaussianFlow.conventions.check(replace(spec, action=replace(spec.action, gripper_close=0.0)))
    with pytest.raises(InputError, match="needs the camera 'scene'"):
        GaussianFlow.conventions.check(replace(spec, cameras={"wrist": (4, 6)}))


def test_frames_are_turned_as_the_checkpoint_expects():
    frame = np.array([[1, 2], [3, 4]], np.uint8)[None, :, :, None]
    cameras = {"a": Camera("mirrored", mirror=True), "b": Camera("flipped", upside_down=True)}
    turned = Conventions(LineConfig().spec().action, cameras).frames(Observation({"a": frame, "b": frame}, {}, ("",)))
    assert {key: value.flatten().tolist() for key, value in turned.items()} == {
        "mirrored": [2, 1, 4, 3],
        "flipped": [3, 4, 1, 2],
    }


@pytest.mark.parametrize(("tasks", "indices"), [(None, [0, 1]), ("1", [1]), ("again", [1]), ([1, "right", 1], [0, 1])])
def test_tasks_are_chosen_by_index_or_name(tasks, indices):
    assert [task.index for task in LineConfig(tasks=tasks).spec().tasks] == indices
