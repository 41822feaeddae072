"""Our SmolVLA against LeRobot's, its fresh start, and what only this family refuses."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.policies.lerobot.acting import act, chunk, load, nudge
from tests.policies.pi0.scene import CPU, INSTRUCTIONS, SPEC, edit_json, edit_tensors, observation
from vla_rl.contracts import InputError
from vla_rl.policy.trained_in import write_trained_in
from vla_rl_policies.smolvla import SmolVLAConfig, SmolVLATinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

CAMERAS = [f"observation.images.camera{number}" for number in (1, 2, 3)]
CHECKPOINTS = {
    "an empty camera and padded text": {"empty_cameras": 1, "pad_language_to": "max_length", "prefix_length": 70},
    "self-attention throughout, and marks around images": {
        "attention_mode": "self_attn",
        "add_image_special_tokens": True,
        "empty_cameras": 1,
    },
    "an expert of half the depth": {"num_expert_layers": 2, "self_attn_every_n_layers": 4},
    "a fine-tune that kept the base model's three cameras and state shape": {
        "cameras": CAMERAS,
        "rename_map": {"observation.images.image": CAMERAS[2], "observation.images.image2": CAMERAS[0]},
        "state_shape": 6,
    },
}


@pytest.fixture(scope="module", params=CHECKPOINTS)
def variant(request, upstream, published, tmp_path_factory):
    return upstream.write_smolvla(tmp_path_factory.mktemp("variant"), published["vlm"], **CHECKPOINTS[request.param])


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published["smolvla"], tmp_path / "checkpoint")


def test_actions_equal_lerobots_under_equal_noise(upstream, variant):
    torch.testing.assert_close(
        act(load("smolvla", variant), 6), upstream.act(variant, upstream.inputs(6)), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("train", ["expert", "full"])
def test_gradients_equal_those_of_lerobots_joint_pass(upstream, variant, train):
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    theirs = get_policy_class("smolvla").from_pretrained(variant).requires_grad_(True)
    batch = make_pre_post_processors(theirs.config, pretrained_path=str(variant))[0](upstream.inputs(1)[0])
    actions, noise = torch.randn(2, 3, 6, 32, generator=torch.Generator().manual_seed(0))
    time, text = (
        torch.tensor([0.2, 0.5, 0.9]),
        (batch[f"observation.language.{k}"] for k in ("tokens", "attention_mask")),
    )
    theirs.config.prefix_length = theirs.model.prefix_length = 0
    theirs.model(
        *theirs.prepare_images(batch), *text, theirs.prepare_state(batch), actions, noise, time
    ).mean().backward()

    ours = load("smolvla", variant, train=train)
    x = torch.lerp(actions, noise, time[:, None, None])
    (ours(ours.condition(ours.encode(observation())), x, time) - (noise - actions)).square().mean().backward()
    assert ours.network.model.state_proj.weight.grad.abs().max() > 1e-5
    for name, weight in ours.network.named_parameters():
        expected = theirs.get_parameter(name).grad
        if weight.requires_grad:
            torch.testing.assert_close(weight.grad, expected, atol=1e-6, rtol=1e-3)
        elif train == "full":
            assert expected is None or not expected.any(), name


def test_the_comparison_would_notice_any_input_going_astray(published):
    policy, seen = load("smolvla", published["smolvla"]), observation()
    changes = [replace(seen, state=observation(1).state), replace(seen, instructions=INSTRUCTIONS[::-1])]
    changes += [replace(seen, images={**seen.images, role: each[:, :, ::-1]}) for role, each in seen.images.items()]
    expected, *others = (chunk(policy, each, torch.Generator().manual_seed(0)) for each in (seen, *changes))
    assert min((each - expected).abs().max() for each in others) > 1e-3


def test_the_prefix_holds_no_empty_camera_and_no_padding_beyond_the_longest_instruction(published):
    patches, words = 2 * (32 // 8 // 2) ** 2, max(len(text.split()) for text in INSTRUCTIONS)
    assert load("smolvla", published["smolvla"]).encode(observation()).keys.shape[3] == patches + words + 1


def test_a_bfloat16_backbone_is_close_and_acts_alike_with_adapters_at_zero(published):
    exact, rounded, adapted = (
        act(load("smolvla", published["smolvla"], **settings))
        for settings in ({}, {"precision": "bfloat16"}, {"precision": "bfloat16", "train": "lora"})
    )
    assert 0 < (exact - rounded).abs().max() < 0.05
    torch.testing.assert_close(adapted, rounded, atol=1e-6, rtol=0)


def test_the_vlms_weights_are_not_read_and_a_saved_policy_needs_none_of_its_files(published, folder, tmp_path):
    vlm = shutil.copytree(published["vlm"], tmp_path / "vlm", ignore=shutil.ignore_patterns("*.safetensors"))
    with edit_json(folder / "config.json") as config:
        config |= {"load_vlm_weights": True, "vlm_model_name": str(vlm)}
    policy = load("smolvla", folder)
    (saved := tmp_path / "saved").mkdir()
    policy.save(saved)
    shutil.rmtree(vlm)
    assert torch.equal(act(load("smolvla", saved)), act(policy))

    with pytest.raises(InputError, match=r"does not exist\. Give policy\.vlm="):
        load("smolvla", folder)
    assert torch.equal(act(load("smolvla", folder, vlm=str(published["vlm"]))), act(policy))


def test_a_fresh_expert_sits_on_the_vlms_own_weights(published):
    policy = SmolVLAConfig(vlm=str(published["vlm"])).load(SPEC, CPU)
    stored = load_file(published["vlm"] / "model.safetensors")
    torch.testing.assert_close(dict(policy.network.model.vlm_with_expert.vlm.state_dict()), stored, atol=0, rtol=0)
    assert any("random weights" in caveat for caveat in policy.caveats)


def test_a_fresh_start_drops_only_the_layers_beyond_smolvlas_depth(published):
    from vla_rl_policies.smolvla.checkpoint import find_vlm_weights

    dropped = set(load_file(published["vlm"] / "model.safetensors")) - set(find_vlm_weights(published["vlm"], 4).shapes)
    assert len(dropped) == 9
    assert all(name.startswith("model.text_model.layers.4.") for name in dropped)


def test_a_vlm_that_lacks_a_tensor_is_refused_not_filled_at_random(published, tmp_path):
    vlm = shutil.copytree(published["vlm"], tmp_path / "vlm")
    with edit_tensors(vlm / "model.safetensors") as tensors:
        del tensors["model.text_model.norm.weight"]
    with pytest.raises(InputError, match=r"1 missing \(model\.text_model\.norm\.weight\)"):
        SmolVLAConfig(vlm=str(vlm)).load(SPEC, CPU)


def test_a_folder_that_is_no_smolvlm_is_refused(published):
    with pytest.raises(InputError, match="is not a SmolVLM2"):
        SmolVLAConfig(vlm=str(published["smolvla"])).load(SPEC, CPU)


def test_the_tiny_choice_refuses_other_weights(published):
    with pytest.raises(InputError, match="not smolvla_tiny"):
        SmolVLATinyConfig(path=str(published["smolvla"])).load(SPEC, CPU)
    with pytest.raises(InputError, match="null for smolvla_tiny"):
        SmolVLATinyConfig(vlm=str(published["vlm"]))


def test_alohas_conversion_is_refused(folder):
    with edit_json(folder / "config.json") as config:
        config["adapt_to_pi_aloha"] = True
    with pytest.raises(InputError, match="sets adapt_to_pi_aloha"):
        load("smolvla", folder)


def test_the_command_points_lerobot_to_a_vlm_that_keeps_the_expert_in_float32(upstream, tmp_path):
    source = upstream.write_smolvla(tmp_path / "source", upstream.write_vlm(tmp_path / "vlm", "bfloat16"))
    policy = nudge(load("smolvla", source))
    (saved := tmp_path / "policy").mkdir()
    policy.save(saved)
    write_trained_in(saved, SPEC)
    exported = vla_rl.export(f"policy.path={saved}", f"run.dir={tmp_path / 'exported'}")
    torch.testing.assert_close(upstream.act(exported, upstream.inputs(policy.chunk)), act(policy), atol=1e-4, rtol=0)
    assert torch.equal(act(load("smolvla", exported.rename(tmp_path / "moved"))), act(policy))
