import pytest
import torch

from tests.toy_heads import Bins, Constant, GaussianDiffusion
from tests.toys import GaussianFlow, nowhere
from vla_rl.algorithms.sft import draw_noise, imitation_errors


@pytest.mark.parametrize(
    ("policy", "spread"),
    [
        (GaussianFlow(0.0, spread=0.2), 0.0),
        *((GaussianDiffusion(0.0, 0.2, prediction=kind), 0.0) for kind in ("epsilon", "sample", "v_prediction")),
        (Bins(0.0), 0.0),
        (Bins(0.0), 1.0),
        (Constant(0.0), 0.0),
    ],
)
def test_each_heads_loss_is_least_at_the_demonstrated_mean(policy, spread):
    generator = torch.Generator().manual_seed(0)
    actions, draws = -0.2 + 0.2 * torch.randn(3000, 3, 3, generator=generator), draw_noise(policy, 3000, generator)
    losses = []
    for mean in (-0.25, -0.2, -0.15):
        policy.mean.data.fill_(mean)
        losses.append(imitation_errors(policy, nowhere(3000), actions, draws, spread).mean().item())
    assert losses[1] < min(losses[0], losses[2])
