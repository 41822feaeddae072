import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.policies.openvla.scene import load, motions
from tests.policies.pi0.scene import CPU, SPEC, edit_json
from vla_rl.contracts import ActionPart, ActionSpec
from vla_rl_policies import images
from vla_rl_policies.images import through_jpeg
from vla_rl_policies.openvla import OpenVLAConfig
from vla_rl_policies.openvla.statistics import from_bins, opening_from_env, opening_to_env, to_bins

pytestmark = [pytest.mark.openvla, pytest.mark.slow]


def test_actions_encode_to_the_published_token_ids():
    assert (31999 - to_bins(torch.tensor([-1.0, 0.0, 1.0, -7.0, 7.0]), 256)).tolist() == [
        31999,
        31872,
        31744,
        31999,
        31744,
    ]


def test_bins_are_numpys_and_a_round_trip_errs_by_at_most_half_a_bin(upstream):
    actions = torch.linspace(-1, 1, 10007)
    ids = 32000 - np.digitize(actions.numpy(), np.linspace(-1, 1, 256))
    tokens = to_bins(actions, 256)
    assert np.array_equal(31999 - tokens.numpy(), ids)
    np.testing.assert_allclose(from_bins(tokens, 256), upstream.decode(ids), atol=2e-7)
    assert (from_bins(tokens, 256) - actions).abs().max() <= 1 / 255 + 2e-7


@pytest.mark.parametrize(("close", "open_"), [(1.0, -1.0), (-1.0, 1.0), (0.0, 0.08)])
def test_the_gripper_is_an_opening_from_0_to_1_whatever_the_simulators_signs(close, open_):
    grippers = ActionSpec(
        parts=[ActionPart("x", "other"), ActionPart("hand", "gripper", close=close, open=open_)]
    ).grippers
    commands = opening_to_env(torch.tensor([[0.3, 0.0], [0.3, 0.49], [0.3, 0.51], [0.3, 1.0]]), grippers)
    torch.testing.assert_close(commands, torch.tensor([[0.3, close]] * 2 + [[0.3, open_]] * 2))
    torch.testing.assert_close(opening_from_env(commands, grippers), torch.tensor([[0.3, 0.0]] * 2 + [[0.3, 1.0]] * 2))


@pytest.mark.parametrize(("shape", "crop"), [((256, 256), 0.9), ((128, 160), 0.9), ((256, 256), 1.0)])
def test_frames_equal_pillows_lanczos_and_scipys_bilinear_crop(upstream, shape, crop):
    frames = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), dtype=np.uint8)
    expected = np.stack([upstream.picture(frame, 224, crop) for frame in frames])
    error = np.abs(
        images.prepare_like_openvla(torch.from_numpy(frames), 224, True, crop).numpy().astype(int) - expected
    )
    assert error.max() <= 1
    assert error.mean() < 1e-3


@pytest.mark.parametrize("shape", [(256, 256), (120, 200), (37, 51), (18, 22), (9, 4), (1, 1)])
def test_a_frame_loses_exactly_what_it_loses_in_pillows_jpeg(shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    ramps = (np.indices((*shape, 3)) * np.array([1, 2, 90])[:, None, None, None]).sum(0).astype(np.uint8)
    frames = np.stack([noise, ramps, noise // 32 + 100, noise // 128 * 255])
    found = through_jpeg(torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous().double())
    for frame, ours in zip(frames, found, strict=True):
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=95, subsampling="4:2:0")
        assert np.array_equal(ours.permute(1, 2, 0), Image.open(file))


def test_a_constant_action_dimension_stays_bounded_both_ways(folder):
    with edit_json(folder / "dataset_statistics.json") as statistics:
        action = statistics["libero_goal_no_noops"]["action"]
        action["q01"][3] = action["q99"][3] = 0.25
    policy = load("openvla", folder)
    values = torch.tensor([-5.0, -1.0, 0.25, 1.0])[:, None, None].expand(4, 1, 7)
    assert policy.from_env(values, None)[..., 3].eq(0).all()
    assert policy.from_env(values, None).abs().max() <= 1
    torch.testing.assert_close(policy.to_env(values, None)[..., 3], torch.full((4, 1), 0.25))


def test_from_env_inverts_to_env(published):
    policy = load("openvla", published["openvla"])
    actions = torch.tensor([[[-1, -0.5, 0, 0.3, 0.7, 1, opening]] for opening in (0.0, 1.0)])
    torch.testing.assert_close(policy.from_env(policy.to_env(actions, None), None), actions)


def test_the_suites_statistics_are_used_unless_others_are_chosen_and_a_choice_is_saved(folder, tmp_path):
    with edit_json(folder / "dataset_statistics.json") as statistics:
        statistics["libero_10_no_noops"] = {"action": {"q01": [-1] * 7, "q99": [0.125] * 7}}
    top = torch.ones(1, 1, 7)
    assert load("openvla", folder).to_env(top, None)[0, 0, 0] == pytest.approx(0.9)
    load("openvla", folder, statistics="libero_10").save(tmp_path / "saved")
    assert load("openvla", tmp_path / "saved").to_env(top, None)[0, 0, 0] == pytest.approx(0.125)


def test_without_a_statistics_file_those_in_the_config_serve(folder):
    (folder / "dataset_statistics.json").unlink()
    assert load("openvla", folder, statistics="viola").to_env(torch.ones(1, 1, 7), None)[0, 0, 0] == pytest.approx(9)


def test_fine_tuning_measures_absent_statistics_so_that_no_demonstration_is_clamped(folder, tmp_path):
    ends = torch.tensor([-1.0, 1.0])[:, None, None].expand(2, 1, 7)
    config = OpenVLAConfig(path=str(folder))
    (folder / "dataset_statistics.json").unlink()
    config.load_for_sft(SPEC, CPU, motions()).save(tmp_path / "saved")
    expected = torch.tensor([[0, -0.5, *[0.2499] * 4, 1], [1, 0, *[0.2501] * 4, -1]])
    torch.testing.assert_close(load("openvla", tmp_path / "saved").to_env(ends, None)[:, 0], expected)
