"""Our Diffusion Policy against LeRobot's, and what only this family refuses."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.policies.lerobot.acting import act, chunk, head_loss, load, seen_at
from tests.policies.pi0.scene import CPU, SPEC, edit_json, edit_tensors, observation
from tests.policies.robots import joints, motions, robot
from vla_rl.config.values import build
from vla_rl.contracts import InputError
from vla_rl.policy.checks import probe_observation
from vla_rl_policies.diffusion import DiffusionPolicyConfig, DiffusionTinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

CHECKPOINTS = {
    "DDPM through every level": {"num_inference_steps": None, "num_train_timesteps": 8},
    "DDIM that predicts the sample, with a history of three, group norm and resizing": {
        "noise_scheduler_type": "DDIM",
        "prediction_type": "sample",
        "clip_sample": False,
        "beta_schedule": "linear",
        "n_obs_steps": 3,
        "n_action_steps": 1,
        "use_group_norm": True,
        "resize_shape": (48, 48),
        "crop_ratio": 0.9,
    },
    "an encoder for each camera, renamed and in another order": {
        "use_separate_rgb_encoder_per_camera": True,
        "cameras": ["observation.images.hand", "observation.images.top"],
        "rename_map": {
            "observation.images.image": "observation.images.top",
            "observation.images.image2": "observation.images.hand",
        },
    },
}


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published["diffusion"], tmp_path / "checkpoint")


@pytest.mark.parametrize("variant", CHECKPOINTS)
def test_actions_equal_lerobots_through_its_observation_queue(upstream, variant, tmp_path):
    folder = upstream.write_diffusion(tmp_path, **CHECKPOINTS[variant])
    torch.testing.assert_close(
        act(load("diffusion", folder), 4), upstream.act(folder, upstream.inputs(4)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("solver", ["ddpm", "ddim"])
def test_a_chosen_solver_equals_that_scheduler_in_lerobot(upstream, published, solver):
    ours = act(load("diffusion", published["diffusion"], solver=solver, denoising_steps=3), 7)
    settings = {"noise_scheduler_type": solver.upper(), "num_inference_steps": 3}
    torch.testing.assert_close(
        ours, upstream.act(published["diffusion"], upstream.inputs(7), **settings), atol=1e-4, rtol=0
    )


def test_the_comparison_would_notice_any_input_going_astray(published):
    policy = load("diffusion", published["diffusion"])
    seen, other = seen_at(1, policy), observation(5)
    changes = [replace(seen, state=other.state), replace(seen, earlier=())]
    for role, frames in other.images.items():
        changes.append(replace(seen, images={**seen.images, role: frames}))
        changes.append(replace(seen, earlier=(replace(seen.earlier[0], images={**seen.images, role: frames}),)))
    expected, *others = (chunk(policy, each, torch.Generator().manual_seed(0)) for each in (seen, *changes))
    assert min((each - expected).abs().max() for each in others) > 1e-3


def test_training_everything_changes_no_batch_statistic(published):
    policy = load("diffusion", published["diffusion"], train="full")
    before = {name: buffer.clone() for name, buffer in policy.named_buffers()}
    head_loss(policy, policy.condition(policy.encode(observation()))).backward()
    assert any(name.endswith("running_mean") for name in before)
    torch.testing.assert_close(dict(policy.named_buffers()), before, atol=0, rtol=0)


def test_imagenet_weights_are_not_fetched_and_a_compiled_unets_keys_are_read(published, folder, monkeypatch):
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: pytest.fail("a download"))
    with edit_json(folder / "config.json") as config:
        config |= {"pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1", "compile_model": True}
    with edit_tensors(folder / "model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.replace(".unet.", ".unet._orig_mod.")] = tensors.pop(name)
    assert torch.equal(act(load("diffusion", folder)), act(load("diffusion", published["diffusion"])))


def test_several_instructions_earn_a_caveat(published):
    for tasks, warned in ((SPEC.tasks, True), (SPEC.tasks[:1], False)):
        caveats = load("diffusion", published["diffusion"], replace(SPEC, tasks=tasks)).caveats
        assert any("reads no instruction" in caveat for caveat in caveats) == warned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "lora"}, "policy.train is 'lora', but it must be expert or full"),
        ({"solver": "euler"}, "Unknown policy.solver 'euler'"),
        ({"precision": "bfloat16"}, "policy.precision is 'bfloat16'"),
        ({"denoising_steps": 21}, "policy.denoising_steps is 21, but it must be at most the 20 levels"),
        ({"chunk": 8}, "policy.chunk is 8, but it must be at most the 7"),
    ],
)
def test_settings_that_cannot_work_are_refused(published, settings, message):
    with pytest.raises(InputError, match=message):
        build(DiffusionPolicyConfig, {"path": str(published["diffusion"]), **settings}, "policy.").load(SPEC, CPU)


def test_frames_of_another_size_are_refused_instead_of_cropped(published):
    with pytest.raises(InputError, match=r"'wrist' gives \[96, 96\] pixels, .* needs \[64, 64\]"):
        load("diffusion", published["diffusion"], replace(SPEC, cameras={"scene": (64, 64), "wrist": (96, 96)}))


def test_a_camera_without_frames_is_refused(folder):
    cameras = {"scene": {"key": "observation.images.image"}}
    (file := folder / "c.json").write_text(json.dumps({"action": {}, "cameras": cameras}))
    with pytest.raises(InputError, match=r"needs frames for observation\.images\.image2"):
        load("diffusion", folder, conventions=str(file))


def test_a_privileged_input_is_refused(folder):
    with edit_json(folder / "config.json") as config:
        config["input_features"]["observation.environment_state"] = {"type": "ENV", "shape": [16]}
    with pytest.raises(InputError, match=r"also reads observation\.environment_state"):
        load("diffusion", folder)


def test_the_tiny_choice_refuses_a_full_size_checkpoint(published):
    with pytest.raises(InputError, match="Use policy=diffusion"):
        DiffusionTinyConfig(path=str(published["diffusion"])).load(SPEC, CPU)


def test_a_new_robots_frames_are_resized_to_what_the_encoder_knows(published, tmp_path):
    spec = robot(joints(4), cameras={"scene": (48, 80), "wrist": (32, 32)})
    config = DiffusionPolicyConfig(path=str(published["diffusion"]), new_robot=True)
    config.load_for_sft(spec, CPU, motions(spec, [[0, 1, 2, 3], [4, 5, 6, 7]])).export(tmp_path)
    policy, seen = load("diffusion", tmp_path, spec), probe_observation(spec, 1)
    assert {each.shape[2:] for each in policy.pictures(seen).values()} == {(56, 56)}
    assert policy.encode(seen).vector.isfinite().all()
    assert "Resize each to [64, 64]" in DiffusionPolicyConfig(path=str(tmp_path)).export_caveats(spec)[0]


def test_statistics_among_the_weights_serve_as_processors(upstream, published, tmp_path):
    """LeRobot kept them so before 0.4."""
    folder = shutil.copytree(published["diffusion"], tmp_path / "old")
    statistics = load_file(next(folder.glob("policy_preprocessor*.safetensors")))
    statistics = {name: tensor.clone() for name, tensor in statistics.items()}
    for file in folder.glob("policy_*"):
        file.unlink()
    with pytest.raises(InputError, match="no statistics among its weights"):
        load("diffusion", folder)
    with edit_tensors(folder / "model.safetensors") as weights:
        for key, tensor in statistics.items():
            feature, _, name = key.rpartition(".")
            for module in ("normalize_targets", "unnormalize_outputs") if feature == "action" else ["normalize_inputs"]:
                weights[f"{module}.buffer_{feature.replace('.', '_')}.{name}"] = tensor.clone()
    policy = load("diffusion", folder)
    assert torch.equal(act(policy), act(load("diffusion", published["diffusion"])))
    (exported := tmp_path / "exported").mkdir()
    policy.export(exported)
    torch.testing.assert_close(upstream.act(exported, upstream.inputs(policy.chunk)), act(policy), atol=1e-4, rtol=0)
