"""What the trainer relies on."""

from dataclasses import replace

import pytest
import torch

from tests.policies.pi0.scene import act, load, noise, observation
from vla_rl_policies.precision import choose_dtype

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

TIMES = torch.tensor([1.0, 0.6, 0.25])


def gradients(policy, context):
    policy.zero_grad()
    policy(context, noise(policy), TIMES.to(policy.device)).square().sum().backward()
    return {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}


def test_each_sample_has_its_own_time(policy):
    context, x = policy.encode(observation()), noise(policy)
    mixed = policy(context, x, TIMES)
    for row, time in enumerate(TIMES):
        shared = policy(context, x, time.expand(3))
        torch.testing.assert_close(mixed[row], shared[row])
        assert (mixed[row - 1] - shared[row - 1]).abs().max() > 1e-2


def test_a_sample_alone_has_the_shapes_and_velocity_it_has_in_a_batch(policy):
    together, alone = policy.encode(observation()), policy.encode(observation().take([2]))
    assert [t.shape[1:] for t in alone.tensors()] == [t.shape[1:] for t in together.tensors()]
    x = noise(policy)
    expected = policy(together, x, TIMES)[2:]
    torch.testing.assert_close(policy(alone, x[2:], TIMES[2:]), expected)
    torch.testing.assert_close(policy(together[torch.tensor([2])], x[2:], TIMES[2:]), expected)


def test_the_context_leaves_out_the_empty_camera_and_masks_text_padding(policy):
    context = policy.encode(observation())
    patches = 2 * (42 // 14) ** 2
    assert context.keys.shape[3] == patches + 14
    assert context.mask.sum(1).tolist() == [patches + 3, patches + 11, patches + 3]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gradients_reach_the_whole_expert_and_nothing_else(published, precision):
    policy = load(published, precision=precision)
    found = gradients(policy, policy.encode(observation()))
    expert = {name for name, _ in policy.named_parameters() if ".paligemma." not in name}
    assert found.keys() == policy.trainable().keys() == expert
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in found.values())
    assert not any(module.training for module in policy.modules())


def test_a_context_serves_two_backward_passes_unchanged(policy):
    context = policy.encode(observation())
    before = context.map(torch.clone)
    torch.testing.assert_close(gradients(policy, context), gradients(policy, context), atol=0, rtol=0)
    for tensor, original in zip(context.tensors(), before.tensors(), strict=True):
        assert torch.equal(tensor, original)
        assert not tensor.requires_grad


def test_features_follow_every_input_and_no_trainable_weight(policy):
    seen, other = observation(), observation(seed=1)
    features = policy.features(policy.encode(seen))
    assert features.shape == (3, policy.feature_size)
    assert 0.5 < features.std() < 2
    for change in (
        {"images": other.images},
        {"state": other.state},
        {"instructions": seen.instructions[::-1]},
    ):
        assert (policy.features(policy.encode(replace(seen, **change))) - features).abs().max() > 1e-2
    for weight in policy.trainable().values():
        weight.data.add_(1.0)
    assert torch.equal(policy.features(policy.encode(seen)), features)


def check_reduced_precision(reduced, exact):
    assert reduced.reduced_precision
    assert not exact.reduced_precision
    frozen = [weight for weight in reduced.parameters() if not weight.requires_grad]
    in_16_bits = sum(weight.numel() for weight in frozen if weight.dtype == torch.bfloat16)
    assert in_16_bits > 0.8 * sum(weight.numel() for weight in frozen)
    context = reduced.encode(observation())
    assert context.keys.dtype == torch.bfloat16
    assert reduced.features(context).dtype == torch.float32
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients(reduced, context).values())
    assert 0 < (act(reduced).cpu() - act(exact)).abs().max() < 0.05


def test_bfloat16_on_the_cpu_stays_close_to_float32(published, policy):
    check_reduced_precision(load(published, precision="bfloat16"), policy)


@pytest.mark.gpu
def test_cuda_uses_bfloat16_and_stays_close_to_float32(published, policy):
    check_reduced_precision(load(published, device=torch.device("cuda")), policy)


def test_the_cpu_never_multiplies_in_bfloat16(published):
    policy, dtypes = load(published, precision="bfloat16"), set()

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("linear", "matmul", "conv2d", "scaled_dot_product_attention"):
                dtypes.update(argument.dtype for argument in args[:2])
            return function(*args, **(kwargs or {}))

    with Products():
        act(policy)
    assert dtypes == {torch.float32}


def test_the_full_size_model_has_the_published_size_and_is_kept_in_bfloat16(stock):
    from vla_rl_policies.pi0 import internals

    network = internals.build_on_meta(stock.PI0Config(device="cpu"), None)
    assert all(weight.is_meta for weight in network.parameters())
    assert not any(buffer.is_meta for buffer in network.buffers())
    assert len(network.state_dict()) == 777 - 1  # published files add the expert's text head
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e9, 2) == 3.24
    assert choose_dtype("auto", internals.backbone(network), torch.device("cpu")) == torch.bfloat16
