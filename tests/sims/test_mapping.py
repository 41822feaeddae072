import numpy as np
import pytest
import torch

from vla_rl.contracts import ActionSpec, InputError
from vla_rl.contracts.observation import to_numpy
from vla_rl_sims.mapping import ObservationMap, action_spec, camera_roles

RGB = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), dtype=np.uint8)
POSE = np.arange(21.0).reshape(3, 7)
SAMPLE = {"policy": {"cam": RGB, "pose": POSE, "whitened": RGB / 128 - 1}, "pair": (POSE[:, 0], "text")}


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("stored", "source", "expected"),
    [
        (RGB, "cam", RGB),
        (RGB.transpose(0, 3, 1, 2), "cam", RGB),
        (np.concatenate([RGB, RGB[..., :1]], axis=3), "cam", RGB),
        (np.concatenate([RGB, RGB[..., :1] | 255], axis=3).transpose(0, 3, 1, 2), "cam", RGB),
        (RGB.astype(np.float32) / 255, "cam", RGB),
        (RGB[:, ::-1].transpose(0, 3, 1, 2) / 255, "cam:upside_down", RGB),
        (RGB[..., 0], "cam", RGB[..., :1].repeat(3, axis=3)),
    ],
)
def test_frames_become_copies_in_upright_uint8_rgb(kind, stored, source, expected):
    observation, mapping = {"cam": kind(stored.copy())}, ObservationMap({"scene": source, "wrist": None}, {})
    assert mapping.sizes(observation) == ({"scene": (6, 8)}, {})
    frames = mapping.read(observation, [2, 0])[0]["scene"]
    observation["cam"][:] = 0
    assert type(frames) is type(observation["cam"])
    np.testing.assert_array_equal(to_numpy(frames), expected[[2, 0]], strict=True)


def test_state_is_picked_by_path_and_columns():
    mapping = ObservationMap({}, {"eef_pos": "policy/pose[:3]", "eef_quat": "policy/pose[-4:]:wxyz", "x": "pair/0"})
    assert mapping.sizes(SAMPLE) == ({}, {"eef_pos": 3, "eef_quat": 4, "x": 1})
    state = {name: values.tolist() for name, values in mapping.read(SAMPLE, [1])[1].items()}
    assert state == {"eef_pos": [[7, 8, 9]], "eef_quat": [[11, 12, 13, 10]], "x": [[7]]}


@pytest.mark.parametrize(
    ("cameras", "state", "message"),
    [
        ({"scene": "cam"}, {}, r"sim.cameras.scene names 'cam'.*policy/cam \[6, 8, 3\], policy/pose \[7\]"),
        ({"scene": "policy/pose"}, {}, r"shape is \[7\]"),
        ({"scene": "policy/whitened"}, {}, "turn off its normalisation"),
        ({"scene": "policy/cam:wxyz"}, {}, "`:upside_down` may follow"),
        ({"scene": "policy/cam[:2]"}, {}, "`:upside_down` may follow"),
        ({}, {"x": "policy/pose[3]"}, r"\[START:STOP\]"),
        ({}, {"x": "policy/pose[5:9]"}, "it has 7"),
        ({}, {"eef_pos": "policy/pose"}, "must take 3"),
        ({}, {"x": "policy/pose[:3]:wxyz"}, "must take 4"),
    ],
)
def test_a_source_that_cannot_be_what_it_is_named_is_refused(cameras, state, message):
    with pytest.raises(InputError, match=message):
        ObservationMap(cameras, state).sizes(SAMPLE)


def test_cameras_get_roles_by_their_names_and_none_is_lost():
    assert camera_roles(["hand_cam", "top", "side"]) == {"wrist": "hand_cam", "scene": "top", "side": "side"}
    assert camera_roles(["left_wrist", "wrist", "top", "scene"]) == {
        name: name for name in ("left_wrist", "wrist", "top", "scene")
    }


def test_settings_change_only_the_fields_that_they_name():
    found = action_spec({"space": "joint", "rate_hz": 10, "size": 8}, ActionSpec(size=8, frame="world"))
    assert found == ActionSpec(size=8, space="joint", frame="world", rate_hz=10.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": 10}, "Did you mean 'sim.action.rate_hz'"),
        ({"rate_hz": "fast"}, "a number"),
        ({"rate_hz": 0}, "positive"),
        ({"size": 4}, "must be 7"),
        ({"mode": "relative"}, "sim.action is not valid: Unknown action.mode 'relative'.*delta"),
        ({"space": "CARTESIAN"}, "sim.action is not valid: Unknown action.space"),
        ({"parts": [{"name": "arm", "kind": "joints", "size": 6}]}, "parts together is 6, but it must be 7"),
    ],
)
def test_a_bad_action_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        action_spec(settings, ActionSpec())
