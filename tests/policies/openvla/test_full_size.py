"""The 7B model on the meta device.

The totals are those that users of the released checkpoints report from their index files and training logs.
"""

import json
from collections import Counter

import pytest
import torch

from tests.policies.openvla.scene import load
from vla_rl.contracts import InputError

pytestmark = [pytest.mark.openvla, pytest.mark.slow]


@pytest.fixture
def full_size(upstream, l1_folder):
    (l1_folder / "config.json").write_text(json.dumps(upstream.full_size_config()))
    return l1_folder


def test_the_full_size_model_has_the_published_names_shapes_and_counts(full_size, monkeypatch):
    from vla_rl_policies.openvla import policy as loader
    from vla_rl_policies.openvla.checkpoint import published_name

    monkeypatch.setattr(loader, "load_policy", lambda plan, rank, device: loader.build_on_meta(plan, device))
    policy = load("openvla_oft_l1", full_size)
    tensors = {published_name(name): tensor for name, tensor in policy.network.state_dict().items()}

    def count(prefix):
        return sum(tensor.numel() for name, tensor in tensors.items() if name.startswith(prefix))

    owners = Counter(name.split(".")[0] for name in tensors)
    assert owners == {"vision_backbone": 685, "projector": 6, "language_model": 291}
    assert count("") == 7_541_237_184
    assert count("vision_backbone.featurizer.") == 303_230_976
    assert count("vision_backbone.fused_featurizer.") == 427_680_704
    assert count("projector.") == 71_385_600
    assert sum(weight.numel() for weight in policy.head.parameters()) == 151_117_831
    assert sum(weight.numel() for weight in policy.proprio.parameters()) == 16_818_176
    shapes = {
        "vision_backbone.featurizer.pos_embed": (1, 256, 1024),
        "vision_backbone.featurizer.reg_token": (1, 4, 1024),
        "vision_backbone.featurizer.blocks.23.ls2.scale_factor": (1024,),
        "vision_backbone.fused_featurizer.blocks.26.mlp.fc1.weight": (4304, 1152),
        "vision_backbone.fused_featurizer.attn_pool.latent": (1, 1, 1152),
        "projector.fc1.weight": (8704, 2176),
        "projector.fc3.bias": (4096,),
        "language_model.model.embed_tokens.weight": (32064, 4096),
        "language_model.model.layers.31.mlp.down_proj.weight": (4096, 11008),
        "language_model.lm_head.weight": (32064, 4096),
    }
    assert {name: tensors[name].shape for name in shapes} == shapes
    assert policy.network.architecture.action_ids == range(31744, 32000)
    assert policy.network.thrifty
    assert tensors["projector.fc1.weight"].dtype == torch.bfloat16


def test_weights_that_cannot_fit_are_refused_before_they_are_read(full_size, monkeypatch):
    monkeypatch.setattr("vla_rl.policy.memory.total_memory", lambda device: 24 * 2**30)
    with pytest.raises(InputError, match=r"take 28\.7 GiB.*policy\.train="):  # 7,709,173,191 weights of 4 bytes
        load("openvla_oft_l1", full_size, train="full")
