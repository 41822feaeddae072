"""Loading what others wrote, and what we save."""

import shutil
from dataclasses import replace

import pytest
import torch

from tests.policies.pi0.scene import (
    CONFIGS,
    CPU,
    SPEC,
    act,
    edit_json,
    edit_step,
    edit_tensors,
    load,
    saved,
    train_a_little,
)
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.kinds import policy_kind

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
LAYOUTS = {
    "published": lambda key: key.replace("vision_tower.", "vision_tower.vision_model.").replace(EMBEDDING, HEAD),
    "no text heads": lambda key: None if "gemma_expert.lm_head" in key else key.replace(HEAD, EMBEDDING),
    "converted from openpi": lambda key: key.removeprefix("model.").replace("action_time_mlp", "time_mlp"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_key_layout_gives_the_same_actions(either, kind, tmp_path, layout):
    folder = shutil.copytree(either, tmp_path / "copy")
    with edit_tensors(folder / "model.safetensors") as tensors:
        renamed = {LAYOUTS[layout](key): tensor for key, tensor in tensors.items()}
        renamed.pop(None, None)
        assert renamed.keys() != tensors.keys()
        tensors.clear()
        tensors.update(renamed)
    assert torch.equal(act(load(folder, kind=kind)), act(load(either, kind=kind)))


def test_the_settings_of_a_gpu_training_run_do_not_matter(policy, folder):
    with edit_json(folder / "config.json") as config:
        config.update(device="cuda", compile_model=True, gradient_checkpointing=True, train_expert_only=True)
        config["input_features"]["observation.state"]["shape"] = [32]
    with edit_step(folder / "policy_preprocessor.json", "device_processor") as step:
        step["config"].update(device="cuda", float_dtype="bfloat16")
    assert torch.equal(act(load(folder)), act(policy))


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_a_saved_policy_reloads_alone_to_identical_actions(folder, tmp_path, precision):
    policy = load(folder, chunk=3, denoising_steps=2, precision=precision)
    untrained = act(policy)
    train_a_little(policy)
    shutil.rmtree(folder)
    moved = saved(policy, tmp_path / "saved").rename(tmp_path / "moved")
    reloaded = load(moved)
    assert torch.equal(act(reloaded), act(policy))
    assert not torch.equal(act(reloaded), untrained)
    assert policy_kind(moved) == "pi0"
    assert (reloaded.chunk, reloaded.denoising_steps) == (3, 2)
    assert (reloaded.conventions, reloaded.caveats) == (LIBERO, policy.caveats)
    assert load(moved, chunk=7).chunk == 7


@pytest.mark.parametrize(("stored", "chunk"), [(12, 10), (4, 4)])
def test_the_default_chunk_is_the_checkpoints_but_at_most_ten(folder, stored, chunk):
    with edit_json(folder / "config.json") as config:
        config["n_action_steps"] = stored
    policy = load(folder)
    assert (policy.chunk, policy.horizon, policy.denoising_steps) == (chunk, 12, 5)


def test_assumed_conventions_are_a_caveat_until_they_are_confirmed(published, policy, tmp_path):
    [caveat] = policy.caveats
    assert "assumed" in caveat
    assert load(published, conventions="libero").caveats == ()
    assert load(saved(policy, tmp_path / "saved"), conventions="libero").caveats == ()


def test_a_camera_without_frames_is_a_caveat(folder):
    with edit_json(folder / "config.json") as config:
        config["input_features"]["observation.images.side"] = {"type": "VISUAL", "shape": [3, 64, 64]}
    [caveat] = load(folder, conventions="libero").caveats
    assert "observation.images.side" in caveat


def test_an_instruction_that_is_cut_short_is_a_caveat(published):
    long = replace(SPEC.tasks[0], name="wordy", instruction="push the plate " * 5)
    [caveat] = load(published, replace(SPEC, tasks=(long, SPEC.tasks[1])), conventions="libero").caveats
    assert caveat.endswith("14 tokens in: wordy.")


def test_policy_tokenizer_stands_in_for_the_gated_one(policy, folder, tmp_path):
    copy = (folder / "tokenizer").rename(tmp_path / "copy")
    with edit_step(folder / "policy_preprocessor.json", "tokenizer_processor") as step:
        step["config"]["tokenizer_name"] = "google/paligemma-3b-pt-224"
        del step["artifacts"]
    loaded = load(folder, tokenizer=str(copy))
    shutil.rmtree(copy)
    assert torch.equal(act(load(saved(loaded, tmp_path / "saved"))), act(policy))


def test_the_default_on_libero_is_the_published_checkpoint(either, kind, tmp_path):
    cached, commit = tmp_path / "hub" / f"models--lerobot--{kind}_libero_finetuned", "0" * 40
    shutil.copytree(either, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    default = CONFIGS[kind]().load(SPEC, CPU)
    assert f"lerobot/{kind}_libero_finetuned" in default.label
    assert (default.conventions, default.caveats) == (LIBERO, ())
    assert torch.equal(act(default), act(load(either, kind=kind)))
