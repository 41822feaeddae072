"""Each wrong input gets one `InputError` that names the cause."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.policies.pi0.scene import CPU, SPEC, TABLETOP, edit_json, edit_step, edit_tensors, load
from vla_rl.config.values import build
from vla_rl.contracts import InputError
from vla_rl.policy.conventions import LIBERO
from vla_rl_policies.pi0 import Pi0Config, Pi0TinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

BEFORE, AFTER, WEIGHTS = "policy_preprocessor.json", "policy_postprocessor.json", "model.safetensors"
BOTH_WAYS_OUT = r"policy\.path=.*policy=pi0_tiny"


def refused(message):
    return pytest.raises(InputError, match=message)


def statistics(folder, pipeline):
    return edit_tensors(next(folder.glob(f"policy_{pipeline}processor*.safetensors")))


def conventions_file(folder, **changes):
    (folder / "robot.json").write_text(json.dumps(LIBERO.to_dict() | changes))
    return str(folder / "robot.json")


def test_unreachable_weights_stop_within_seconds():
    start = time.monotonic()
    with refused(f"lerobot/pi0_libero_finetuned.*{BOTH_WAYS_OUT}"):
        Pi0Config().load(SPEC, CPU)
    assert time.monotonic() - start < 10


def test_a_simulator_with_no_published_checkpoint():
    with refused(f"sim=tabletop.*{BOTH_WAYS_OUT}"):
        Pi0Config().load(TABLETOP, CPU)


def test_a_missing_folder(tmp_path):
    with refused(f"does not exist.*{BOTH_WAYS_OUT}"):
        load(tmp_path / "nothing")


@pytest.mark.parametrize("kind", [Pi0Config, Pi0TinyConfig])
def test_a_missing_extra(monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "lerobot", None)
    with refused("needs the 'lerobot' extra"):
        kind().load(SPEC, CPU)


def test_wrong_settings(published):
    with refused(r"policy\.precision 'fp16'"):
        build(Pi0Config, {"precision": "fp16"}, "policy.")
    with refused(r"policy\.chunk is 13.*at most the 12"):
        load(published, chunk=13)
    with refused(r"policy\.train 'head'.*expert, lora, full"):
        build(Pi0Config, {"train": "head"}, "policy.")
    with refused(r"LeRobot's layout.*policy\.openpi_"):
        load(published, openpi_horizon=10)


def test_the_other_model(published, published05):
    with refused("holds a pi05 policy, not pi0"):
        load(published05)
    with refused("holds a pi0 policy, not pi05"):
        load(published, kind="pi05")


def test_pi05_with_a_memory_a_stray_tensor_or_no_quantiles(published05, tmp_path):
    folder = shutil.copytree(published05, tmp_path / "checkpoint")
    with edit_tensors(folder / WEIGHTS) as tensors:
        tensors["model.state_proj.bias"] = tensors.pop("model.time_mlp_in.bias")
    with refused(r"1 missing.*time_mlp_in\.bias.*1 unused.*state_proj\.bias"):
        load(folder, kind="pi05")
    with statistics(folder, "pre") as tensors:
        del tensors["action.q99"]
    with refused(r"QUANTILES.*lack action\.q99"):
        load(folder, kind="pi05")
    with edit_json(folder / "config.json") as config:
        config["use_visual_memory"] = True
    with refused("use_visual_memory"):
        load(folder, kind="pi05")


def test_tiny_given_a_full_size_checkpoint(folder):
    (folder / "vla_rl_sizes.json").unlink()
    with refused("Use policy=pi0"):
        Pi0TinyConfig(path=str(folder)).load(SPEC, CPU)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "smolvla"}, "holds a smolvla policy"),
        ({"chunk_size": None}, "chunk_size is None"),
        ({"input_features": None}, "input_features"),
        ({"from_the_future": 1}, "from_the_future"),
        ({"paligemma_variant": "gemma_9b"}, "gemma_9b"),
        ({"use_relative_actions": True}, "disagree on whether actions are relative"),
        ({"output_features": {"action": {"type": "ACTION", "shape": [14]}}}, r"\[14\].*takes 7"),
    ],
)
def test_a_wrong_config(folder, change, message):
    with edit_json(folder / "config.json") as config:
        config.update(change)
    with refused(message):
        load(folder)


@pytest.mark.parametrize("pattern", [WEIGHTS, "config.json", BEFORE, "policy_post*.safetensors", "*/tokenizer.json"])
def test_a_truncated_file(folder, pattern):
    path = next(folder.glob(pattern))
    path.write_bytes(path.read_bytes()[:-20])
    with refused("tokenizer.*cannot be read" if "tokenizer" in pattern else f"{path.name}.*truncated"):
        load(folder)


@pytest.mark.parametrize(("name", "message"), [(WEIGHTS, BOTH_WAYS_OUT), (BEFORE, "normalisation is unknown")])
def test_a_missing_file(folder, name, message):
    (folder / name).unlink()
    with refused(message):
        load(folder)


def test_missing_unused_and_misshapen_tensors_share_one_message(folder):
    with edit_tensors(folder / WEIGHTS) as tensors:
        del tensors["model.state_proj.bias"]
        tensors["model.stray_head.weight"] = torch.zeros(1)
        tensors["model.action_out_proj.bias"] = torch.zeros(7)
    with refused(r"1 missing.*state_proj\.bias.*1 unused.*stray_head.*action_out_proj\.bias is \[7\], not \[32\]"):
        load(folder)


@pytest.mark.parametrize(
    ("key", "dtype", "message"),
    [
        ("model.state_proj.bias", torch.int8, "quantised"),
        ("state_proj.bias", torch.float32, "the same weight"),
    ],
)
def test_a_quantised_or_doubled_tensor(folder, key, dtype, message):
    with edit_tensors(folder / WEIGHTS) as tensors:
        tensors[key] = torch.zeros(32, dtype=dtype)
    with refused(message):
        load(folder)


@pytest.mark.parametrize(("pipeline", "name"), [("pre", "observation.state.std"), ("post", "action.mean")])
def test_an_absent_statistic(folder, pipeline, name):
    with statistics(folder, pipeline) as tensors:
        tensors[f"libero.{name}"] = tensors.pop(name)
    with refused(rf"lack {name} \(they cover: .*libero\."):
        load(folder)


def test_a_base_model_without_any_statistics(folder):
    with edit_step(folder / BEFORE, "normalizer_processor") as step:
        del step["state_file"]
    with refused(r"lack observation\.state\.mean, observation\.state\.std \(they cover: nothing"):
        load(folder)


@pytest.mark.parametrize("values", [torch.ones(9), torch.full((8,), torch.nan)])
def test_an_unusable_statistic(folder, values):
    with statistics(folder, "pre") as tensors:
        tensors["observation.state.std"] = values
    with refused(r"observation\.state\.std.*8 finite numbers"):
        load(folder)


@pytest.mark.parametrize("change", [{"features": {}}, {"normalize_observation_keys": ["other"]}])
def test_a_normaliser_that_would_skip_the_state(folder, change):
    with edit_step(folder / BEFORE, "normalizer_processor") as step:
        step["config"].update(change)
    with refused(r"would skip observation\.state"):
        load(folder)


def test_an_unknown_processor_step(folder):
    with edit_json(folder / AFTER) as pipeline:
        pipeline["steps"].append({"class": "their_package.Smoother", "config": {}})
    with refused(r"their_package\.Smoother"):
        load(folder)


def test_foreign_weights_off_libero_need_conventions_that_fit(published):
    with refused(r"policy\.conventions=FILE"):
        load(published, TABLETOP)
    with refused("rate_hz is 20.0 for the policy and 10 for the simulator"):
        load(published, TABLETOP, conventions="libero")


@pytest.mark.parametrize("key", ["wrist_image", "image", "empty_camera_0"])
def test_a_camera_that_is_unknown_fed_twice_or_declared_empty(folder, key):
    cameras = {"scene": {"key": "observation.images.image"}, "wrist": {"key": f"observation.images.{key}"}}
    with refused(rf"{key}, but .* has observation\.images\.image, observation\.images\.image2\."):
        load(folder, conventions=conventions_file(folder, cameras=cameras))


def test_a_state_of_another_size(folder):
    with refused(r"state of shape \[8\].*give 7"):
        load(folder, conventions=conventions_file(folder, state=["joint_pos"]))


def test_the_gated_tokenizer_is_refused_before_the_weights_are_sought(folder):
    (folder / WEIGHTS).unlink()
    with edit_step(folder / BEFORE, "tokenizer_processor") as step:
        step["config"]["tokenizer_name"] = "google/paligemma-3b-pt-224"
    with refused(r"gated.*policy\.tokenizer="):
        load(folder)


def test_a_wrong_tokenizer(upstream, published, tmp_path):
    with refused(r"neither tokenizer\.json"):
        load(published, tokenizer=str(tmp_path))
    upstream.write_tokenizer(tmp_path, first_word=30)
    with refused("embeds only 32"):
        load(published, tokenizer=str(tmp_path))


def test_a_damaged_header_is_refused_without_importing_lerobot(published, tmp_path):
    """The header is the last of the cheap checks, so none of them imports it."""
    folder = shutil.copytree(published, tmp_path / "checkpoint")
    (folder / WEIGHTS).write_bytes(b"version https://git-lfs")
    script = (
        "import sys, pytest; from tests.policies.pi0.scene import load; from vla_rl.contracts import InputError\n"
        "with pytest.raises(InputError, match='truncated'): load(sys.argv[1])\n"
        "assert not {'lerobot', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder], cwd=Path(__file__).parents[3], check=True)
