"""What the trainer relies on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.policies.pi0.scene import SPEC, act, edit_tensors, load, noise, observation

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

PATCHES = 2 * (42 // 14) ** 2
TIMES = torch.tensor([1.0, 0.6, 0.25])


def gradients(policy, context):
    policy.zero_grad()
    policy(context, noise(policy), TIMES.to(policy.device)).square().sum().backward()
    return {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}


def test_each_sample_has_its_own_time(either, kind):
    policy = load(either, kind=kind)
    context, x = policy.encode(observation()), noise(policy)
    mixed = policy(context, x, TIMES)
    for row, time in enumerate(TIMES):
        shared = policy(context, x, time.expand(3))
        torch.testing.assert_close(mixed[row], shared[row])
        assert (mixed[row - 1] - shared[row - 1]).abs().max() > 1e-2


def test_a_sample_alone_has_the_shapes_and_velocity_it_has_in_a_batch(either, kind):
    policy = load(either, kind=kind)
    together, alone = policy.encode(observation()), policy.encode(observation().take([2]))
    assert [t.shape[1:] for t in alone.tensors()] == [t.shape[1:] for t in together.tensors()]
    x = noise(policy)
    expected = policy(together, x, TIMES)[2:]
    torch.testing.assert_close(policy(alone, x[2:], TIMES[2:]), expected)
    torch.testing.assert_close(policy(together[torch.tensor([2])], x[2:], TIMES[2:]), expected)


def test_the_context_leaves_out_the_empty_camera_and_all_padding_beyond_the_longest_prompt(policy):
    context = policy.encode(observation())
    assert context.keys.shape[3] == PATCHES + 12
    assert context.mask.sum(1).tolist() == [PATCHES + 4, PATCHES + 12, PATCHES + 4]  # the words and a newline


def test_pi05_leaves_room_for_the_longest_state_and_no_more(published05):
    policy, seen = load(published05, kind="pi05"), observation()
    longest = len(["Task", ":", *seen.instructions[1].split(), ",", "State", ":", *"255" * 8, ";", "\n", "Action", ":"])
    assert policy.encode(seen).mask.shape[1] == PATCHES + longest
    far = replace(policy.conventions, state=("joint_pos", "finger_pos"))
    policy.conventions = far
    extreme = {"joint_pos": np.full((3, 6), 100.0), "finger_pos": np.full((3, 2), 100.0)}
    mask = policy.encode(replace(seen, state=extreme)).mask
    assert mask.shape[1] == PATCHES + longest and mask[1].all()


def test_text_padding_changes_no_velocity_and_a_longer_instruction_still_works(either, kind):
    short, padded = (load(either, replace(SPEC, tasks=SPEC.tasks[:1]), kind=kind) for _ in range(2))
    padded.text_length = padded.network.config.tokenizer_max_length + 20
    assert short.encode(observation().take([0])).mask.shape[1] == PATCHES + short.text_length
    contexts = [each.encode(observation()) for each in (short, padded)]
    assert PATCHES + short.text_length < contexts[0].mask.shape[1] < contexts[1].mask.shape[1]
    torch.testing.assert_close(*(short(context, noise(short), TIMES) for context in contexts))
    torch.testing.assert_close(*(short.features(context) for context in contexts))


def test_a_constant_action_stays_bounded_both_ways(folder):
    for file in folder.glob("policy_*.safetensors"):
        with edit_tensors(file) as tensors:
            tensors["action.mean"][3], tensors["action.std"][3] = 0.25, 0.0
    policy = load(folder)
    context = policy.encode(observation())
    executed = policy.to_env(10 * noise(policy), context)
    assert (executed[..., 3] == 0.25).all()
    normalised = policy.from_env(executed + 0.01, context)
    assert normalised[..., 3].abs().max() <= 1 < normalised[..., 2].abs().max()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gradients_reach_the_whole_expert_and_nothing_else(either, kind, precision):
    policy = load(either, kind=kind, precision=precision)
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


def test_bfloat16_on_the_cpu_stays_close_to_float32(either, kind):
    check_reduced_precision(load(either, kind=kind, precision="bfloat16"), load(either, kind=kind))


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
