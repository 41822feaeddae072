import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from tests.off_policy.toys import numbered_episode, start
from tests.toy_sims import LineConfig
from vla_rl.algorithms import DSRLConfig, ResidualConfig
from vla_rl.algorithms.losses import HLGauss
from vla_rl.algorithms.off_policy.agent import InputSpec, own_conventions, seeded
from vla_rl.algorithms.off_policy.critics import Critics
from vla_rl.algorithms.off_policy.learner import random_shift
from vla_rl.algorithms.off_policy.sac import squashed
from vla_rl.algorithms.ppo import Critic
from vla_rl.contracts import ActionSpec, EnvSpec, Observation, Task


def test_each_critic_of_the_batch_is_a_layer_norm_mlp_of_its_own():
    with seeded(0):
        critics, x = Critics(3, 5, 8, None), torch.randn(4, 5)
    found = critics(x[:, :3], x[:, 3:])
    for member in range(3):
        h = x.numpy()
        for depth, (weight, bias) in enumerate(zip(critics.weights, critics.biases, strict=True)):
            if depth:
                h = np.maximum((h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5), 0)
            h = h @ weight[member].detach().numpy() + bias[member].detach().numpy()
        np.testing.assert_allclose(found[member].detach(), h[:, 0], atol=1e-6)
    assert not torch.allclose(found[0], found[1])
    torch.testing.assert_close(critics(x[:, :3], x[:, 3:], torch.tensor([2, 0])), found[[2, 0]])


def test_a_shift_is_a_crop_of_the_frame_with_its_edges_repeated():
    frames = np.random.default_rng(0).integers(256, size=(100, 2, 5, 7, 3), dtype=np.uint8)
    shifted = random_shift(torch.from_numpy(frames), 1, torch.Generator().manual_seed(0)).numpy()
    padded, moves = np.pad(frames, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], mode="edge"), []
    for index in np.ndindex(100, 2):
        (move,) = (m for m in np.ndindex(3, 3) if (padded[index][m[0] :, m[1] :][:5, :7] == shifted[index]).all())
        moves.append(move)
    assert len(set(moves)) == 9 and moves[::2] != moves[1::2]


@pytest.mark.parametrize("outputs", [(0.0, 0.0), (0.8, 0.5), (-1.5, -2.0)])
def test_the_squashed_density_integrates_to_one(outputs):
    noise = torch.linspace(-7, 7, 20_001, dtype=torch.float64)[:, None]
    choices, log_density = squashed(torch.tensor(outputs, dtype=torch.float64).expand(len(noise), 2), noise)
    assert torch.trapezoid(log_density.exp(), choices[:, 0]) == pytest.approx(1, abs=1e-5)


def test_the_squashed_density_is_that_of_torch_and_stays_finite_at_the_bounds():
    outputs, noise = torch.tensor([[0.3, -0.9, 0.0, 0.0]]), torch.tensor([[1.2, -0.4]])
    choice, log_density = squashed(outputs, noise)
    theirs = TransformedDistribution(Normal(outputs[:, :2], np.exp(-0.7)), TanhTransform())
    torch.testing.assert_close(log_density, theirs.log_prob(choice).sum(dim=1).float())
    assert squashed(torch.tensor([[50.0, 0.0]]), torch.zeros(1, 1))[1].isfinite()


def test_large_frames_are_averaged_down_and_the_instruction_is_told_apart():
    tasks = Task(0, "a", "left", 5), Task(1, "b", "right", 5)
    spec = EnvSpec("toy", "toy", tasks, {"scene": (4, 4)}, {"x": 1}, ActionSpec())
    frames = np.arange(16, dtype=np.uint8).reshape(1, 4, 4, 1).repeat(3, axis=3) * 2
    observation = Observation({"scene": frames}, {"x": np.array([[0.25]])}, ("right",))
    encoded = InputSpec.own(spec, image_size=2).read(observation, own_conventions(spec), torch.device("cpu"))
    assert encoded.frames[0, 0, ..., 0].tolist() == [[5, 9], [21, 25]] and encoded.frames.dtype == torch.uint8
    assert encoded.vector.tolist() == [[0.25, 0, 1]]


@pytest.mark.parametrize("histogram", [None, HLGauss(0.0, 1.0), HLGauss(-1.0, 3.0)])
def test_new_critics_value_everything_near_zero(histogram):
    with seeded(0):
        x = torch.randn(100, 5)
        values = Critics(2, 5, 128, histogram)(x[:, :3], x[:, 3:]), Critic(4, 0, histogram)(x[:, :4], x[:, 4])
    assert all(each.abs().max() < 0.06 for each in values)


@pytest.mark.parametrize(
    ("config", "limit", "expected"),
    [
        (ResidualConfig(), 6, 0.95),
        (ResidualConfig(), 250, 0.99),
        (DSRLConfig(), 250, 0.98),  # the toy's chunk is 2
        (ResidualConfig(gamma=0.5), 250, 0.5),
    ],
)
def test_the_discount_follows_the_steps_of_an_episode_unless_it_is_given(tmp_path, config, limit, expected):
    algorithm = start(config, LineConfig(max_steps=limit).spec(), tmp_path)
    algorithm.buffers.online.store(0, numbered_episode(0, 5))
    algorithm.buffers.online.admit()
    discounts = algorithm.buffers.draw(100, torch.Generator().manual_seed(0)).discount
    assert discounts.max().item() == pytest.approx(expected)  # of the last step, which looks one step on
