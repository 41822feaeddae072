import pytest
import torch
from torch.nn import functional

from vla_rl_policies.precision import FewRowsLinear, UpcastLinear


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
