"""`policy.train`, fine-tuning a base model, and export."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.policies.pi0.scene import (
    CONFIGS,
    CPU,
    SPEC,
    TABLETOP,
    act,
    context_of,
    edit_json,
    edit_step,
    load,
    noise,
    observation,
    saved,
    train_a_little,
)
from vla_rl.contracts import InputError
from vla_rl.policy import Motion
from vla_rl_policies.lora import ADAPTERS

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

TIMES = torch.tensor([1.0, 0.6, 0.25])


def backward(policy):
    """The gradients, and the bytes that autograd kept of the backbone's activations."""
    policy.zero_grad()
    weights, kept = {weight.untyped_storage().data_ptr() for weight in policy.parameters()}, {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        context = context_of(policy)
    policy(context, noise(policy), TIMES).square().sum().backward()
    gradients = {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}
    return gradients, sum(tensor.nbytes for address, tensor in kept.items() if address not in weights)


@pytest.mark.parametrize("train", ["lora", "full"])
def test_gradients_reach_all_that_is_trained_and_agree_with_and_without_checkpointing(either, kind, train, monkeypatch):
    policy = train_a_little(load(either, kind=kind, train=train, lora_rank=4))
    on_checkpoint, few_bytes = backward(policy)
    assert on_checkpoint.keys() == policy.trainable().keys()
    backbone = [name for name in on_checkpoint if ".paligemma." in name]
    assert all(any(part in name for name in backbone) for part in ("vision_tower", "projector", "language_model"))
    assert all(("lora_" in name) == (train == "lora") for name in backbone)
    assert all(gradient.any() for name, gradient in on_checkpoint.items() if "k_proj.bias" not in name)
    assert not any(module.training for module in policy.modules())
    assert not policy.features(context_of(policy)).requires_grad

    monkeypatch.setattr("vla_rl_policies.lerobot.network.checkpoint", lambda function, *inputs, **_: function(*inputs))
    plain, many_bytes = backward(policy)
    torch.testing.assert_close(on_checkpoint, plain)
    assert few_bytes < many_bytes / 3


@pytest.mark.parametrize("train", ["lora", "full"])
def test_a_trained_backbone_keeps_only_bytes_and_starts_with_the_same_actions(published, policy, train):
    trained, seen = load(published, train=train), observation()
    seen = replace(seen, images={**seen.images, "wrist": seen.images["wrist"][:, :48]})
    assert trained.encode(seen).nbytes < 1.05 * seen.nbytes
    assert trained.encode(seen)[torch.tensor([2])].nbytes * 3 == trained.encode(seen).nbytes
    torch.testing.assert_close(act(trained, seen), act(policy, seen), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("trained", "precision"), [("lora", "auto"), ("lora", "bfloat16"), ("full", "bfloat16")])
def test_a_saved_policy_acts_alike_whatever_is_trained_next(published05, tmp_path, trained, precision):
    policy = load(published05, kind="pi05", train=trained, precision=precision, lora_rank=4)
    base = load_file(saved(policy, tmp_path / "before") / "model.safetensors")
    folder = saved(train_a_little(policy), tmp_path / "after")
    changed = [name for name, tensor in load_file(folder / "model.safetensors").items() if (tensor != base[name]).any()]
    assert any(".paligemma." in name for name in changed) == (trained == "full")
    assert (folder / ADAPTERS).exists() == (trained == "lora")
    for train in ("expert", "lora", "full"):
        reloaded = load(folder, kind="pi05", train=train)
        assert all(weight.dtype == torch.float32 for weight in reloaded.trainable().values())
        assert any("lora_" in name for name in reloaded.trainable()) == (train == "lora")
        # `full` keeps keys and values in float32 that a 16-bit backbone rounded.
        tolerance = 0.02 if reloaded.reduced_precision != policy.reduced_precision else 1e-6
        torch.testing.assert_close(act(reloaded), act(policy), atol=tolerance, rtol=0)


def test_another_rank_than_that_of_the_saved_adapters_is_refused(published, tmp_path):
    folder = saved(load(published, train="lora", lora_rank=4), tmp_path / "saved")
    with pytest.raises(InputError, match=r"policy\.lora_rank is 8, but it must be 4"):
        load(folder, train="lora", lora_rank=8)


def test_lerobot_alone_loads_each_export_to_the_same_actions(published, published05, tmp_path):
    expected = {}
    for source, kind, train in (
        (published, "pi0", "expert"),
        (published05, "pi05", "full"),
        (published05, "pi05", "lora"),
    ):
        policy = load(source, kind=kind, train=train)
        untrained = act(policy)
        folder = saved(train_a_little(policy), tmp_path / train, "export")
        expected[train] = act(policy)
        assert (expected[train] - untrained).abs().max() > 1e-2
        assert not (folder / ADAPTERS).exists()
        torch.testing.assert_close(act(load(folder, kind=kind)), expected[train], atol=1e-5, rtol=0)
    save_file({"noise": noise(policy)}, tmp_path / "noise")
    script = (
        "import sys; from safetensors.torch import *; from tests.policies.pi0.upstream import act\n"
        "root = sys.argv[1]; noise = load_file(f'{root}/noise')['noise']\n"
        "save_file({name: act(f'{root}/{name}', noise.clone()).contiguous() for name in sys.argv[2:]}, f'{root}/out')\n"
        "assert not [name for name in sys.modules if name.startswith('vla_rl')]"
    )
    command = [sys.executable, "-c", script, tmp_path, *expected]
    printed = subprocess.run(command, cwd=Path(__file__).parents[3], check=True, stdout=subprocess.PIPE, text=True)
    assert printed.stdout.count("All keys loaded successfully") == 3
    torch.testing.assert_close(load_file(tmp_path / "out"), expected, atol=1e-5, rtol=0)


def test_merging_into_a_16_bit_backbone_loses_no_small_update(published, tmp_path):
    policy = load(published, train="lora", precision="bfloat16")
    before = load_file(saved(policy, tmp_path / "before", "export") / "model.safetensors")
    for name, weight in policy.trainable().items():
        if "lora_B" in name:
            weight.data.fill_(1e-5)
    folder = saved(policy, tmp_path / "after", "export")
    name = "model.paligemma_with_expert.paligemma.model.multi_modal_projector.linear.weight"
    update = load(folder).network.get_parameter(name) - before[name]
    assert update.count_nonzero() > 0.9 * update.numel() and update.abs().max() < 1e-4


def test_lerobot_does_not_round_the_expert_of_an_export_whose_start_said_bfloat16(upstream, folder, tmp_path):
    with edit_json(folder / "config.json") as config:
        config["dtype"] = "bfloat16"
    policy = train_a_little(load(folder))
    exported = saved(policy, tmp_path / "exported", "export")
    name = "model.paligemma_with_expert.gemma_expert.model.layers.0.mlp.up_proj.weight"
    assert torch.equal(upstream.load(exported).get_parameter(name), policy.network.get_parameter(name))
    assert torch.equal(act(load(exported)), act(policy))


def as_base_model(source, folder):
    """Like lerobot/pi0_base: other cameras, padded sizes and no statistics."""
    shutil.copytree(source, folder)
    with edit_json(folder / "config.json") as config:
        cameras = {f"observation.images.{name}_0_rgb": {"type": "VISUAL", "shape": [3, 224, 224]} for name in "abc"}
        config["input_features"] = cameras | {"observation.state": {"type": "STATE", "shape": [32]}}
        config["output_features"]["action"]["shape"] = [32]
    for name, step in (("pre", "normalizer"), ("post", "unnormalizer")):
        with edit_step(folder / f"policy_{name}processor.json", f"{step}_processor") as entry:
            (folder / entry.pop("state_file")).unlink()
            entry["config"]["features"] = {}
    return folder


@pytest.mark.parametrize("spec", [SPEC, TABLETOP], ids=lambda spec: spec.simulator)
def test_a_base_model_is_refused_but_takes_the_demonstrations_statistics_for_sft(
    upstream, either, kind, spec, tmp_path
):
    config = CONFIGS[kind](path=str(as_base_model(either, tmp_path / "base")))
    with pytest.raises(InputError, match=r"lack observation\.state\..*vla-rl sft"):
        config.load(spec, CPU)
    actions = np.random.default_rng(0).normal(0.2, 0.1, (40, 3, 7)).astype(np.float32)
    actions[..., 6] = -1
    policy = config.load_for_sft(spec, CPU, [Motion(observation(seed), each) for seed, each in enumerate(actions)])

    rows = actions.reshape(-1, 7)
    low, high = np.quantile(rows, [0.01, 0.99], axis=0) if kind == "pi05" else rows.mean(0) + [[-1], [1]] * rows.std(0)
    ends = torch.tensor([-1.0, 1.0])[None, :, None].expand(3, 2, policy.width)
    found = policy.to_env(ends, context_of(policy))[0]
    np.testing.assert_allclose(found, [low, high], atol=2e-4)
    folder = saved(policy, tmp_path / "tuned", "export")
    assert torch.equal(act(load(folder, spec, kind=kind)), act(policy))
    if spec is SPEC:
        torch.testing.assert_close(upstream.act(folder, noise(policy)), act(policy), atol=1e-5, rtol=0)
