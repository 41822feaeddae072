import shutil
import time
from dataclasses import replace
from pathlib import PurePath

import pytest
import torch

from tests.policies.openvla.scene import CONFIGS, KINDS, load
from tests.policies.pi0.scene import CPU, SPEC, TABLETOP, edit_json, edit_tensors
from vla_rl.config.values import build
from vla_rl.contracts import ActionSpec, InputError

pytestmark = [pytest.mark.openvla, pytest.mark.slow]

VISION, LANGUAGE = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
HEAD = "action_head--150000_checkpoint.pt"


def refused(message, kind, folder, spec=SPEC, **settings):
    with pytest.raises(InputError, match=message):
        load(kind, folder, spec, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"projector.fc2.bias": None}, r"1 missing \(projector.fc2.bias"),
        ({"projector.fc4.bias": torch.ones(2)}, r"1 unused \(projector.fc4.bias"),
        ({"projector.fc2.bias": torch.ones(2)}, r"projector.fc2.bias is \[2\], not \[32\]"),
        ({"projector.fc2.bias": torch.ones(32, dtype=torch.int8)}, "projector.fc2.bias in a quantised type"),
        ({"language_model.model.norm.weight": torch.ones(32)}, "norm.weight is also in"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, change, message):
    with edit_tensors(folder / VISION) as tensors:
        for name, tensor in change.items():
            tensors.pop(name) if tensor is None else tensors.update({name: tensor})
    refused(message, "openvla", folder)


@pytest.mark.parametrize(
    "name", [LANGUAGE, "model.safetensors.index.json", "tokenizer.json", "preprocessor_config.json", HEAD]
)
def test_a_truncated_or_absent_file_is_refused_by_name(l1_folder, name):
    file = l1_folder / name
    file.write_bytes(file.read_bytes()[:-40])
    refused(name, "openvla_oft_l1", l1_folder)
    file.unlink()
    refused("holds a openvla_oft policy" if name == HEAD else name, "openvla_oft_l1", l1_folder)


def test_absent_statistics_are_refused_with_those_that_exist(folder):
    refused(
        "Unknown policy.statistics 'libero_gaol'.*libero_goal_no_noops", "openvla", folder, statistics="libero_gaol"
    )
    (folder / "dataset_statistics.json").unlink()
    refused("no statistics for libero_goal, but for: bridge_orig, viola.*policy.statistics=", "openvla", folder)
    with edit_json(folder / "config.json") as config:
        del config["norm_stats"]
    refused("no action statistics.*vla-rl sft", "openvla", folder)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("action", {"q01": [0] * 14, "q99": [1] * 14}, "14 numbers for `action`, and the conventions give 7"),
        ("proprio", {"q01": [0] * 7, "q99": [1] * 7}, "7 numbers for `proprio`, and the conventions give 8"),
        ("action", {"min": [0] * 7}, "lack the numbers action.q01"),
        ("action", {"q01": [0] * 7, "q99": [float("nan")] * 7}, "finite action.q01"),
    ],
)
def test_unusable_statistics_are_refused_by_name(l1_folder, part, change, message):
    with edit_json(l1_folder / "dataset_statistics.json") as statistics:
        statistics["libero_goal_no_noops"][part] = change
    refused(message, "openvla_oft_l1", l1_folder)


def test_a_camera_or_action_mismatch_is_refused_by_name(published, tmp_path):
    l1, discrete, file = published["openvla_oft_l1"], published["openvla"], tmp_path / "conventions.yaml"
    refused("needs the camera 'wrist'", "openvla_oft_l1", l1, replace(SPEC, cameras={"scene": (64, 64)}))
    refused("action rate_hz is 20.0 for the policy and 10", "openvla", discrete, TABLETOP, conventions="libero")
    refused("does not say what its cameras and actions mean", "openvla", discrete, TABLETOP)
    file.write_text("{action: {}, cameras: {scene: {key: a}, wrist: {key: b}}, state: []}")
    refused("cameras scene, wrist, but openvla sees exactly one", "openvla", discrete, conventions=str(file))
    refused(
        "has a proprio_projector, but the conventions give it no state", "openvla_oft_l1", l1, conventions=str(file)
    )
    file.write_text("{action: {space: joint}, cameras: {scene: {key: a}}}")
    joints = replace(SPEC, action=ActionSpec(space="joint"))
    refused("joint actions.*not supported", "openvla_oft", discrete, joints, conventions=str(file))


@pytest.mark.parametrize(("part", "variant"), [("vision_backbone", "FiLM"), ("noisy_action_projector", "diffusion")])
def test_ofts_other_variants_are_refused_by_name(l1_folder, part, variant):
    (l1_folder / f"{part}--150000_checkpoint.pt").touch()
    refused(f"{variant}.*{part}", "openvla_oft_l1", l1_folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"module.noise_predictor.mlp_resnet.fc1.bias": torch.ones(2)}, "is a diffusion head"),
        ({"model.fc1.bias": torch.ones(32)}, r"15 missing \(model.layer_norm1.weight"),
        ({"model.fc1.bias": PurePath("an object")}, "cannot be read as tensors alone"),
        ([torch.ones(2)], "does not hold tensors by name"),
    ],
)
def test_a_head_file_must_hold_the_l1_heads_tensors_and_nothing_else(l1_folder, content, message):
    torch.save(content, l1_folder / HEAD)
    refused(message, "openvla_oft_l1", l1_folder)


def test_heads_of_several_steps_are_refused(l1_folder):
    shutil.copy(l1_folder / HEAD, l1_folder / "action_head--50_checkpoint.pt")
    refused("several files for its action_head", "openvla_oft_l1", l1_folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_config": {"model_type": "qwen2"}}, "language model qwen2"),
        ({"timm_model_ids": ["vit_large_patch14_clip_224.openai"]}, "vision towers.*clip"),
        ({"image_sizes": [224]}, "image_sizes"),
        ({"n_action_bins": "many"}, "n_action_bins"),
        ({"vla_rl_tower_sizes": {"embed_dim": 15, "num_heads": 2}}, "No model can be built"),
    ],
)
def test_another_architecture_is_refused_by_name(folder, change, message):
    with edit_json(folder / "config.json") as config:
        config |= change
    refused(message, "openvla", folder)


def test_a_head_is_never_swapped_for_another(published, tmp_path):
    refused("holds a openvla_oft_l1 policy", "openvla_oft", published["openvla_oft_l1"])
    refused("holds a openvla policy", "openvla_oft_l1", published["openvla"])
    load("openvla", published["openvla"]).save(tmp_path)
    refused("holds a openvla policy", "openvla_oft", tmp_path)
    with edit_json(tmp_path / "vla_rl.json") as manifest:
        manifest["attention"] = "bidirectional"
    refused("attention is 'bidirectional'", "openvla", tmp_path)


@pytest.mark.parametrize(
    "setting", [{"train": "head"}, {"attention": "both"}, {"crop": 0.0}, {"chunk": 9}, {"denoising_steps": 4}]
)
def test_a_wrong_setting_is_refused_by_its_key(published, setting):
    with pytest.raises(InputError, match=f"policy.{next(iter(setting))} "):
        build(CONFIGS["openvla_oft"], {"path": str(published["openvla"]), **setting}, "policy.").load(SPEC, CPU)


@pytest.mark.parametrize(("kind", "owner"), list(zip(KINDS, ["openvla", "Haozhan72", "moojink"], strict=True)))
def test_an_unavailable_default_stops_at_once_and_names_the_tiny_choice(kind, owner):
    started = time.monotonic()
    with pytest.raises(InputError, match=f"'{owner}/.*libero-goal.*policy={kind}_tiny"):
        CONFIGS[kind]().load(SPEC, CPU)
    with pytest.raises(InputError, match=f"No published {kind} .*libero_90.*policy={kind}_tiny"):
        CONFIGS[kind]().load(replace(SPEC, suite="libero_90"), CPU)
    assert time.monotonic() - started < 10
