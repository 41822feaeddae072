"""Loading what others wrote, and what we save."""

import shutil
from dataclasses import replace

import pytest
import torch

from tests.policies.pi0.scene import (
    INSTRUCTIONS,
    SPEC,
    act,
    edit_json,
    edit_step,
    edit_tensors,
    load,
    saved,
    train_a_little,
)
from vla_rl.contracts import InputError
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.folder import policy_kind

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


def test_an_instruction_beyond_the_checkpoints_limit_is_whole_in_lerobot_too(published, tmp_path):
    long = replace(SPEC.tasks[0], name="wordy", instruction="push the plate " * 5)
    policy = load(published, replace(SPEC, tasks=(long, SPEC.tasks[1])), conventions="libero")
    [caveat] = policy.caveats
    assert "at most 14 tokens" in caveat and caveat.endswith("whole, in: wordy.")
    exported = saved(policy, tmp_path / "out", "export")
    with edit_step(exported / "policy_preprocessor.json", "tokenizer_processor") as step:
        assert step["config"]["max_length"] == policy.text_length > 14


def test_policy_tokenizer_stands_in_for_the_gated_one(policy, folder, tmp_path):
    copy = (folder / "tokenizer").rename(tmp_path / "copy")
    with edit_step(folder / "policy_preprocessor.json", "tokenizer_processor") as step:
        step["config"]["tokenizer_name"] = "google/paligemma-3b-pt-224"
        del step["artifacts"]
    loaded = load(folder, tokenizer=str(copy))
    shutil.rmtree(copy)
    assert torch.equal(act(load(saved(loaded, tmp_path / "saved"))), act(policy))


def test_openpis_own_tokenizer_file_gives_sentencepieces_tokens(published, tmp_path):
    import sentencepiece

    from vla_rl_policies.lerobot.tokenizer import load_tokenizer

    prompts = [f"{text}\n" for text in INSTRUCTIONS] + ["Task: open the drawer, State: 12 -1 255;\nAction: "]
    sentencepiece.SentencePieceTrainer.train(  # with Gemma's settings
        sentence_iterator=iter(prompts * 5),
        model_prefix=tmp_path / "paligemma_tokenizer",
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["<mask>", "\n"],
        minloglevel=2,
        **{f"{name}_id": index for index, name in enumerate(("pad", "eos", "bos", "unk"))},
        **{f"{name}_piece": f"<{name}>" for name in ("pad", "eos", "bos", "unk")},
    )
    file = tmp_path / "paligemma_tokenizer.model"
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(prompts, add_bos=True)
    tokenizer = load_tokenizer(tmp_path, "")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert tokenizer(prompts)["input_ids"] == load_tokenizer(tmp_path / "saved", "")(prompts)["input_ids"] == expected
    for setting in (file, tmp_path):
        with pytest.raises(InputError, match="embeds only 32"):  # so it was read
            load(published, tokenizer=str(setting))


def test_the_name_that_lerobot_0_5_1_gave_the_relative_step_is_read(upstream, tmp_path):
    folder = upstream.write(tmp_path / "relative", use_relative_actions=True)
    expected = act(load(folder))
    with edit_step(folder / "policy_preprocessor.json", "relative_actions_processor") as step:
        assert step["config"]["enabled"]
        step["registry_name"] = "delta_actions_processor"
    assert torch.equal(act(load(folder)), expected)


def test_the_heads_that_rlinf_adds_for_rl_are_left_out(policy, folder):
    with edit_tensors(folder / "model.safetensors") as tensors:
        tensors.update({"value_head.mlp.0.weight": torch.ones(2, 2), "noise_head.logvar_min": torch.ones(1)})
    assert torch.equal(act(load(folder)), act(policy))


def test_lerobots_trainer_keeps_the_policy_one_level_down(published, policy, tmp_path):
    shutil.copytree(published, tmp_path / "checkpoints/last/pretrained_model")
    assert policy_kind(str(tmp_path / "checkpoints/last")) == "pi0"
    assert torch.equal(act(load(tmp_path / "checkpoints/last")), act(policy))
    with pytest.raises(InputError, match=r"Did you mean .*checkpoints/last"):
        policy_kind(str(tmp_path))


def test_a_peft_adapter_is_merged_as_peft_merges_it(upstream, published, policy, folder, tmp_path):
    import peft

    settings = peft.LoraConfig(
        target_modules=["action_out_proj", "v_proj"],
        modules_to_save=["state_proj"],
        lora_alpha=4,
        init_lora_weights=False,
    )
    base = upstream.load(folder)
    tuned = peft.get_peft_model(upstream.load(folder), settings)
    tuned.get_parameter("base_model.model.model.state_proj.modules_to_save.default.bias").data += 1
    tuned.save_pretrained(tmp_path / "adapter")
    for file in (tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(file, folder)
    (folder / "model.safetensors").unlink()
    with edit_json(folder / "adapter_config.json") as adapter:
        adapter["base_model_name_or_path"] = str(tmp_path / "moved")
    with pytest.raises(InputError, match=r"moved' does not exist.*base_model_name_or_path"):
        load(folder)
    with edit_json(folder / "adapter_config.json") as adapter:
        adapter["base_model_name_or_path"] = str(published)
    ours = act(load(folder))
    peft.PeftModel.from_pretrained(base, folder).merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copy(tmp_path / "merged" / "model.safetensors", folder)
    torch.testing.assert_close(ours, act(load(folder)), atol=1e-5, rtol=0)
    assert (ours - act(policy)).abs().max() > 1e-2


@pytest.mark.parametrize("layout", ["lerobot", "openpi"])
def test_weights_in_several_files_are_named_as_the_cause(folder, layout):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    if layout == "openpi":
        (folder / "config.json").unlink()
    with pytest.raises(InputError, match="has its weights in several files"):
        load(folder)


def test_a_checkpoint_that_executes_single_actions_is_a_caveat_until_a_chunk_is_chosen(folder):
    with edit_json(folder / "config.json") as config:
        config["n_action_steps"] = 1
    [caveat] = load(folder, conventions="libero").caveats
    assert "policy.chunk=10" in caveat
    assert load(folder, conventions="libero", chunk=1).caveats == ()
