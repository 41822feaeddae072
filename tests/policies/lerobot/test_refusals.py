"""A checkpoint of either family that is broken, or does not fit, is refused by name."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.policies.lerobot.acting import CONFIGS, act, load
from tests.policies.pi0.scene import CPU, SPEC, edit_json, edit_tensors, observation
from vla_rl.contracts import ActionSpec, InputError

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

A_WEIGHT = {"diffusion": "diffusion.unet.final_conv.1.bias", "smolvla": "model.state_proj.bias"}


@pytest.fixture(params=CONFIGS)
def kind(request):
    return request.param


@pytest.fixture
def folder(kind, published, tmp_path):
    return shutil.copytree(published[kind], tmp_path / "checkpoint")


def statistics_files(folder):
    return sorted(folder.glob("policy_*normalizer_processor.safetensors"))


def test_a_missing_and_an_unused_tensor(kind, folder):
    with edit_tensors(folder / "model.safetensors") as tensors:
        tensors["stray.weight"] = tensors.pop(A_WEIGHT[kind])
    with pytest.raises(InputError, match=rf"1 missing \({A_WEIGHT[kind]}\), 1 unused \(stray\.weight\)"):
        load(kind, folder)


@pytest.mark.parametrize("dropped", [("action.",), ("observation.state.",), ("observation.state.", "action.")])
def test_absent_statistics(kind, folder, dropped):
    for file in statistics_files(folder):
        with edit_tensors(file) as tensors:
            for name in [name for name in tensors if name.startswith(dropped)]:
                del tensors[name]
    with pytest.raises(InputError, match=f"statistics lack {dropped[0]}"):
        load(kind, folder)


def test_a_camera_that_the_simulator_lacks(kind, published):
    with pytest.raises(InputError, match="needs the camera 'wrist'"):
        load(kind, published[kind], replace(SPEC, cameras={"scene": (64, 64)}))


def test_a_camera_that_the_checkpoint_lacks(kind, published, tmp_path):
    (file := tmp_path / "c.json").write_text(json.dumps({"action": {}, "cameras": {"scene": {"key": "top"}}}))
    with pytest.raises(InputError, match=r"feed the cameras top, but .* has observation\.images\.image,"):
        load(kind, published[kind], conventions=str(file))


def test_actions_of_another_meaning(kind, published):
    with pytest.raises(InputError, match="action mode is delta for the policy and absolute"):
        load(kind, published[kind], replace(SPEC, action=ActionSpec(mode="absolute")))


def test_actions_of_another_size(kind, folder):
    with edit_json(folder / "config.json") as config:
        config["output_features"]["action"]["shape"] = [6]
    with pytest.raises(InputError, match=r"actions of shape \[6\]; the simulator takes 7"):
        load(kind, folder)


def test_the_other_familys_checkpoint(kind, published):
    other = next(name for name in CONFIGS if name != kind)
    with pytest.raises(InputError, match=f"holds a {other} policy, not {kind}"):
        load(kind, published[other])


def test_no_checkpoint(kind):
    with pytest.raises(InputError, match=f"no default checkpoint.*policy={kind}_tiny"):
        CONFIGS[kind]().load(SPEC, CPU)


def test_a_constant_action_coordinate_is_not_refused_and_stays_bounded(kind, folder):
    for file in statistics_files(folder):
        with edit_tensors(file) as tensors:
            for name, value in {"mean": 0.25, "std": 0.0, "min": 0.25, "max": 0.25}.items():
                tensors[f"action.{name}"][3] = value
    policy = load(kind, folder)
    assert (act(policy)[..., 3] - 0.25).abs().max() < 1e-6
    normalised = policy.from_env(torch.full((3, policy.horizon, 7), 0.3), policy.encode(observation()))
    assert normalised[..., 3].abs().max() <= 1


def test_statistics_that_an_older_lerobot_kept_among_the_weights_are_left_out(kind, published, folder):
    with edit_tensors(folder / "model.safetensors") as tensors:
        tensors["normalize_inputs.buffer_observation_state.min"] = torch.zeros(8)
        tensors["normalize_targets.buffer_action.min"] = torch.zeros(7)
        tensors["unnormalize_outputs.buffer_action.min"] = torch.zeros(7)
    assert torch.equal(act(load(kind, folder)), act(load(kind, published[kind])))
