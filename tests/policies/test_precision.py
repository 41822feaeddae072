from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from vla_rl_policies.precision import FewRowsLinear, UpcastLinear, use_onednn_linear


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("learns", [False, True])
def test_upcasting_block_by_block_equals_upcasting_at_once(bias, learns, monkeypatch):
    monkeypatch.setattr("vla_rl_policies.precision._BLOCK", 20)
    layer = UpcastLinear(6, 7, bias, dtype=torch.bfloat16).requires_grad_(False)
    given = torch.linspace(-1, 1, 60).view(2, 5, 6).requires_grad_(learns)
    expected = functional.linear(given, layer.weight.float(), layer.bias.float() if bias else None)
    torch.testing.assert_close(found := layer(given), expected)
    assert found.requires_grad == learns


@pytest.mark.parametrize("bias", [False, True])
def test_acting_through_onednn_equals_learning_through_pytorchs_own_product(bias):
    layer, given = FewRowsLinear(6, 7, bias), torch.linspace(-1, 1, 120).view(2, 10, 6)[:, 5:]
    with torch.no_grad():
        acted = layer(given)
    torch.testing.assert_close(acted, learned := layer(given))
    assert learned.requires_grad


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_only_large_layers_use_onednn_and_none_if_pytorch_drops_its_private_operator(monkeypatch):
    def layer_types():
        expert = torch.nn.Sequential(torch.nn.Linear(1024, 1024, device="meta"), torch.nn.Linear(8, 8, device="meta"))
        use_onednn_linear(expert, torch.device("cpu"))
        return [type(layer) for layer in expert]

    assert layer_types() == [FewRowsLinear, torch.nn.Linear]
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert layer_types() == [torch.nn.Linear, torch.nn.Linear]
