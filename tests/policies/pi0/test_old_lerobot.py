"""Checkpoints that LeRobot up to 0.4.4 trained get the inputs that they were trained on."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.policies.pi0.raw import INSTRUCTIONS
from tests.policies.pi0.scene import SPEC, act, edit_json, edit_step, edit_tensors, load, noise, observation, saved
from vla_rl.contracts import InputError
from vla_rl.policy.trained_in import write_trained_in
from vla_rl_policies.pi0.checkpoint import UNKNOWN_VERSION

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
ABSENT_KEYS = {
    "0.4.0": ("use_relative_actions", "use_peft", "train_expert_only"),
    "0.4.4": ("use_relative_actions",),
    "0.5.0": ("use_relative_actions",),
    "0.7.1": (),
}


@pytest.fixture
def folder05(published05, tmp_path):
    folder = shutil.copytree(published05, tmp_path / "checkpoint")
    with edit_step(folder / "policy_preprocessor.json", "tokenizer_processor") as step:
        step["config"]["max_length"] = 200
    return folder


def as_saved_by(version, folder, dtype="float32"):
    """0.4 ties the token embedding to lm_head, and stores it once. In bfloat16 it rounds the vision tower too."""
    with edit_json(folder / "config.json") as config:
        config["dtype"] = dtype
        for key in ABSENT_KEYS[version]:
            del config[key]
    if version < "0.5":
        with edit_tensors(folder / "model.safetensors") as tensors:
            tensors[HEAD] = tensors.pop(EMBEDDING)
            tower = [name for name in tensors if ".vision_tower." in name and ".encoder." in name]
            tensors.update({name: tensors[name].to(getattr(torch, dtype)) for name in tower})
    return folder


def open05(folder, **settings):
    return load(folder, kind="pi05", conventions="libero", **settings)


def is_old(policy):
    return policy._plan.manifest.old_lerobot


def test_actions_equal_lerobots_when_it_is_given_the_padded_prompt(upstream, folder05):
    from lerobot.policies.factory import make_pre_post_processors
    from transformers import AutoTokenizer

    ours, theirs = open05(as_saved_by("0.4.4", folder05)), upstream.load(folder05)
    before, after = make_pre_post_processors(theirs.config, pretrained_path=str(folder05))
    batch = before(upstream.libero_inputs())
    today = after(theirs.predict_action_chunk(batch, noise=noise(ours)))
    # A padding zero lies in the middle one of 256 bins from -1 to 1.
    bins = np.clip(np.floor((batch["observation.state"].numpy() + 1) * 128), -1, 255).astype(int)
    states = [" ".join(map(str, [*row, *[128] * 24])) for row in bins]
    prompts = [f"Task: {text}, State: {state};\nAction: " for text, state in zip(INSTRUCTIONS, states, strict=True)]
    tokens = AutoTokenizer.from_pretrained(folder05 / "tokenizer")(prompts, padding=True, return_tensors="pt")
    batch["observation.language.tokens"] = tokens["input_ids"]
    batch["observation.language.attention_mask"] = tokens["attention_mask"].bool()
    expected = after(theirs.predict_action_chunk(batch, noise=noise(ours)))

    torch.testing.assert_close(act(ours), expected, atol=1e-5, rtol=0)
    assert (expected - today).abs().max() > 1e-3
    new = open05(folder05, old_lerobot=False)
    torch.testing.assert_close(act(new), today, atol=1e-5, rtol=0)
    assert ours.text_length == new.text_length + 24 * len("128")  # the tokenizer takes digit by digit
    assert torch.equal(ours.encode(observation()).state, new.encode(observation()).state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("version", ABSENT_KEYS)
def test_the_files_tell_the_version_without_a_caveat(folder05, version, dtype):
    policy = open05(as_saved_by(version, folder05, dtype))
    assert (is_old(policy), policy.caveats) == (version < "0.5", ())


def rounded_after_saving(folder):
    """The embedding apart, as in 0.5.0, but the tower in bfloat16, as in 0.4."""
    with edit_tensors(as_saved_by("0.5.0", folder, "bfloat16") / "model.safetensors") as tensors:
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})
    return folder


def test_files_that_disagree_are_a_caveat_until_the_setting_is_given(folder05, tmp_path):
    policy = open05(rounded_after_saving(folder05))
    assert (is_old(policy), policy.caveats) == (False, (UNKNOWN_VERSION,))
    copy = saved(policy, tmp_path / "saved")
    assert open05(copy).caveats == (UNKNOWN_VERSION,)
    confirmed = open05(copy, old_lerobot=True)
    assert (is_old(confirmed), confirmed.caveats) == (True, ())


def test_an_unknown_version_is_no_caveat_where_it_changes_nothing(folder):
    rounded_after_saving(folder)
    assert load(folder, conventions="libero").caveats == ()
    wide = replace(SPEC, cameras={"scene": (48, 64), "wrist": (64, 64)})
    assert load(folder, wide, conventions="libero").caveats == (UNKNOWN_VERSION,)


def test_the_version_is_saved_and_a_manifest_without_it_acts_as_before(folder05, tmp_path):
    policy = open05(as_saved_by("0.4.0", folder05))
    copy = saved(policy, tmp_path / "saved")
    assert torch.equal(act(open05(copy)), act(policy))
    steps = (json.loads((each / "policy_preprocessor.json").read_text())["steps"] for each in (copy, folder05))
    assert len({tuple(step["registry_name"] for step in each) for each in steps}) == 1
    with edit_json(copy / "vla_rl.json") as manifest:
        del manifest["old_lerobot"]
    assert torch.equal(act(open05(copy)), act(open05(folder05, old_lerobot=False)))
    assert not torch.equal(act(open05(copy)), act(policy))


@pytest.mark.parametrize("version", ["0.4.0", "0.7.1"])
def test_an_export_says_what_todays_lerobot_does_otherwise(folder05, tmp_path, capsys, version):
    write_trained_in(as_saved_by(version, folder05), SPEC)
    vla_rl.export(f"policy.path={folder05}", f"run.dir={tmp_path / 'export'}")
    said = " ".join("".join(capsys.readouterr()).split())
    assert ("writes 8 state numbers into the prompt, not 32" in said) == (version == "0.4.0")
    assert "pads frames" not in said


def test_the_setting_is_refused_for_openpis_layout(folder):
    (folder / "config.json").unlink()
    with pytest.raises(InputError, match=r"policy\.old_lerobot is 'true'.*openpi's layout"):
        load(folder, old_lerobot=True)
