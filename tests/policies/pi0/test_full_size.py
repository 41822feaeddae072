"""The real sizes, on the meta device."""

import re

import pytest
import torch

from tests.policies.pi0.scene import SPEC, act, load, observation
from vla_rl_policies.precision import choose_dtype

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]


def converted_keys(kind):
    """What openpi's converter writes, with each layer's number left out. LeRobot published its output."""

    def pairs(*modules):
        return [f"{module}.{part}" for module in modules for part in ("weight", "bias")]

    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = ["layers.N.input_layernorm", "layers.N.post_attention_layernorm", "norm"]
    decoder = [f"layers.N.{name}.weight" for name in matrices]
    plain, adaptive = [f"{name}.weight" for name in norms], pairs(*(f"{name}.dense" for name in norms))
    layer = [
        "layer_norm1",
        "layer_norm2",
        "mlp.fc1",
        "mlp.fc2",
        *(f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")),
    ]
    vision = pairs("embeddings.patch_embedding", "post_layernorm", *(f"encoder.layers.N.{name}" for name in layer))
    towers = {
        "paligemma.model.vision_tower.vision_model": [*vision, "embeddings.position_embedding.weight"],
        "paligemma.model": pairs("multi_modal_projector.linear"),
        "paligemma.model.language_model": decoder + plain,
        "gemma_expert.model": decoder + (adaptive if kind == "pi05" else plain),
        "paligemma": ["lm_head.weight"],
        "gemma_expert": ["lm_head.weight"],
    }
    own = (
        ["time_mlp_in", "time_mlp_out"]
        if kind == "pi05"
        else ["state_proj", "action_time_mlp_in", "action_time_mlp_out"]
    )
    inner = {f"paligemma_with_expert.{tower}.{key}" for tower, keys in towers.items() for key in keys}
    return inner | set(pairs("action_in_proj", "action_out_proj", *own))


def test_the_full_size_model_has_the_published_keys_and_is_kept_in_bfloat16(upstream, kind):
    from vla_rl_policies.pi0 import network as internals
    from vla_rl_policies.pi0.checkpoint import published_weights

    network = internals.build_on_meta(upstream.KINDS[kind][2](device="cpu"), None)
    assert all(weight.is_meta for weight in network.parameters())
    assert not any(buffer.is_meta for buffer in network.buffers())
    assert choose_dtype("auto", internals.get_backbone(network), torch.device("cpu")) == torch.bfloat16
    with torch.device("meta"):
        written = published_weights(network.state_dict().items(), openpi=True)
    assert {re.sub(r"layers\.\d+", "layers.N", key) for key in written} == converted_keys(kind)
    # LeRobot prints these for lerobot/pi0_base and lerobot/pi05_base. It counts the tied embedding twice.
    assert len(written) == {"pi0": 777, "pi05": 812}[kind]
    counted = sum(tensor.numel() for tensor in written.values()) + internals.token_embedding(network).weight.numel()
    assert counted == 4_143_404_816 if kind == "pi05" else round(counted / 1e9, 2) == 4.03


@pytest.mark.parametrize(("kind", "train"), [("pi0", "expert"), ("pi05", "lora")])
def test_a_meta_policy_runs_at_liberos_shapes(kind, train):
    from benchmarks.pi0_stand_ins import meta_policy

    policy = meta_policy(kind, train, SPEC, chunk_size=10)
    context = policy.condition(encoded := policy.encode(observation()))
    assert train == "lora" or encoded.keys.dtype == torch.bfloat16
    assert context.keys.shape == (3, 18, 1, 2 * 256 + policy.text_length, 256)
    assert (context.keys.dtype, context.keys.requires_grad) == (torch.float32, train == "lora")
    velocity = policy(context, torch.zeros(3, 10, 32, device="meta"), torch.ones(3, device="meta"))
    assert (velocity.shape, velocity.dtype, velocity.requires_grad) == ((3, 10, 32), torch.float32, True)
    assert all(weight.is_meta for weight in policy.parameters())


def test_the_16_bit_arithmetic_meant_for_cuda_stays_close_to_float32_on_a_cpu(published05, monkeypatch):
    from vla_rl_policies.lerobot.weights import WeightsFile
    from vla_rl_policies.pi0.policy import PiPolicy

    exact, fill = act(load(published05, kind="pi05")), WeightsFile.load_into
    monkeypatch.setattr(WeightsFile, "load_into", lambda self, model, _: fill(self, model, torch.device("cpu")))
    monkeypatch.setattr(PiPolicy, "to", lambda self, _: self)
    policy = load(published05, kind="pi05", device=torch.device("cuda"), train="lora")
    assert 0 < (act(policy) - exact).abs().max() < 0.1
    context = policy.condition(policy.encode(observation()))
    policy(context, torch.ones(3, 12, 32), torch.ones(3)).sum().backward()
    assert all(weight.grad.dtype == torch.float32 for weight in policy.trainable().values())
