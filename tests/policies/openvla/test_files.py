"""Saving, exporting, and ordinary variations of a checkpoint's files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.policies.openvla.scene import KINDS, act, disturb, head_output, load, motions
from tests.policies.pi0.raw import INSTRUCTIONS, raw_observation
from tests.policies.pi0.scene import CPU, SPEC, edit_json
from vla_rl.policy.folder import policy_kind
from vla_rl_policies.openvla import OFTL1Config

pytestmark = [pytest.mark.openvla, pytest.mark.slow]

CARRIED = ("config.json", "preprocessor_config.json", "tokenizer.json", "modeling_prismatic.py")


@pytest.mark.parametrize("train", ["lora", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_policy_acts_the_same_under_any_way_of_training(published, tmp_path, kind, train):
    policy = disturb(load(kind, published[kind], train=train, lora_rank=4))
    policy.save(tmp_path)
    assert policy_kind(str(tmp_path)) == kind
    assert not list(tmp_path.glob("*.pt"))
    for other in ("expert", "lora", "full"):
        loaded = load(kind, tmp_path, train=other)
        torch.testing.assert_close(head_output(loaded), head_output(policy), atol=1e-5, rtol=0)
        assert any(".lora_" in name for name in loaded.trainable()) == (other == "lora")


def test_saving_lora_on_a_bfloat16_base_loses_nothing_and_changes_only_the_action_rows(upstream, published, tmp_path):
    policy = disturb(load("openvla", published["openvla"], precision="bfloat16"))
    policy.save(tmp_path)
    assert torch.equal(head_output(load("openvla", tmp_path)), head_output(policy))
    before, after = upstream.read_shards(published["openvla"]), upstream.read_shards(tmp_path)
    assert [name for name in before if (before[name] != after[name]).any()] == ["language_model.lm_head.weight"]
    changed = (before["language_model.lm_head.weight"] != after["language_model.lm_head.weight"]).any(1)
    assert changed.nonzero().flatten().tolist() == list(range(31744, 32000))


def test_a_fully_trained_backbone_is_not_rounded_on_the_next_load(published, tmp_path):
    policy = disturb(load("openvla", published["openvla"], train="full", precision="bfloat16"))
    policy.save(tmp_path)
    torch.testing.assert_close(head_output(load("openvla", tmp_path)), head_output(policy), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_an_export_is_the_published_layout_with_adapters_merged(upstream, published, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("vla_rl_policies.openvla.checkpoint._SHARD", 700_000)
    source, out = shutil.copytree(published[kind], tmp_path / "source"), tmp_path / "export"
    policy = disturb(load(kind, source, train="lora", lora_rank=4))
    shutil.rmtree(source)
    policy.export(out)

    assert len(list(out.glob("*.safetensors"))) == len(list(out.glob("model-0000?-of-00003.safetensors"))) == 3
    assert upstream.read_shards(out).keys() == upstream.read_shards(published[kind]).keys()
    assert all(
        (out / name).read_bytes() == (published[kind] / name).read_bytes() for name in set(CARRIED) - {"config.json"}
    )
    config = (published[kind] / "config.json").read_text().replace("bfloat16", "float32")
    assert json.loads((out / "config.json").read_text()) == json.loads(config)
    statistics = [json.loads((each / "dataset_statistics.json").read_text()) for each in (out, published[kind])]
    assert statistics[0] == statistics[1]
    ours, model = head_output(policy), upstream.Model(out)
    if kind == "openvla":
        ids = [31999 - step * 37 % 256 for step in range(6)]
        theirs = model.next_logits(raw_observation(), 0, INSTRUCTIONS[0], ids)
    else:
        theirs = model.parallel(raw_observation(), 0, INSTRUCTIONS[0], "bidirectional")
    theirs = theirs if kind == "openvla_oft_l1" else theirs[:, 31744:32000].flip(1)
    torch.testing.assert_close(ours[0], theirs.view_as(ours[0]), atol=1e-4, rtol=0)
    torch.testing.assert_close(head_output(load(kind, out)), ours, atol=1e-4, rtol=0)
    assert (head_output(load(kind, published[kind])) - ours).abs().max() > 0.05


def test_settings_are_saved_and_confirming_an_assumption_ends_its_caveat(published, tmp_path):
    assert len(load("openvla_oft", published["openvla"]).caveats) == 2
    settings = {"attention": "causal", "horizon": 5, "chunk": 3, "crop": 1.0, "conventions": "libero"}
    policy = load("openvla_oft", published["openvla"], **settings)
    policy.save(tmp_path)
    loaded = load("openvla_oft", tmp_path)
    assert (loaded.horizon, loaded.chunk, loaded.caveats, list(loaded.conventions.cameras)) == (5, 3, (), ["scene"])
    assert torch.equal(head_output(loaded), head_output(policy))
    assert not torch.equal(head_output(load("openvla_oft", tmp_path, crop=0.9)), head_output(policy))


def test_one_file_with_timms_names_and_a_critic_is_the_same_model(upstream, published, folder):
    tensors = {name.replace("scale_factor", "gamma"): t.float() for name, t in upstream.read_shards(folder).items()}
    for file in folder.glob("model*safetensors*"):
        file.unlink()
    save_file(tensors | {"value_head.mlp.0.weight": torch.ones(3)}, folder / "model.safetensors")
    with edit_json(folder / "config.json") as config:
        config["text_config"] |= {"_attn_implementation": "flash_attention_2", "rope_theta": 1e4, "rope_scaling": None}
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    assert torch.equal(head_output(load("openvla", folder)), head_output(load("openvla", published["openvla"])))


def test_a_discrete_head_may_have_the_wrist_camera_and_proprioception(l1_folder):
    next(l1_folder.glob("action_head*")).unlink()
    policy = load("openvla_oft", l1_folder)
    assert (list(policy.conventions.cameras), policy.feature_size) == (["scene", "wrist"], 2 * 32 + 8)
    assert act(policy).shape == (3, 8, 7)


def test_fine_tuning_gives_a_base_model_a_new_l1_head_and_state_projector(published, tmp_path):
    config = OFTL1Config(path=str(published["openvla"]), train="lora")
    policy = config.load_for_sft(SPEC, CPU, motions())
    assert torch.equal(act(policy), act(config.load_for_sft(SPEC, CPU, motions())))
    assert "proprio.fc1.weight" in policy.trainable()
    disturb(policy).save(tmp_path)
    assert torch.equal(act(load("openvla_oft_l1", tmp_path)), act(policy))


@torch.no_grad()
def test_a_lora_adapter_without_weights_is_merged_into_the_base_that_it_names(published, folder):
    name, generator = "language_model.model.layers.0.self_attn.v_proj", torch.Generator().manual_seed(0)
    expected = load("openvla", folder, train="expert")
    weight = expected.network.get_parameter(f"{name}.weight")
    down, up = (0.1 * torch.randn(shape, generator=generator) for shape in ((2, weight.shape[1]), (len(weight), 2)))
    weight += 3 * up @ down
    for file in (*folder.glob("model*.safetensors*"), folder / "config.json"):  # as OFT saves without merging
        file.unlink()
    (folder / "lora_adapter").mkdir()
    factors = {f"base_model.model.{name}.lora_{letter}.weight": each for letter, each in (("A", down), ("B", up))}
    save_file(factors, folder / "lora_adapter/adapter_model.safetensors")
    adapter = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(published["openvla"])}
    (folder / "lora_adapter/adapter_config.json").write_text(json.dumps(adapter))
    torch.testing.assert_close(head_output(load("openvla", folder)), head_output(expected), atol=1e-4, rtol=0)
