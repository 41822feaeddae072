import numpy as np
import pytest
import torch

from tests.policies.openvla.scene import KINDS, disturb, head_output, load
from tests.policies.pi0.scene import observation
from vla_rl.sampling import GaussianConfig, TokensConfig

pytestmark = [pytest.mark.openvla, pytest.mark.slow]


def gradients(policy):
    policy.zero_grad()
    head_output(policy).square().mean().backward()
    return {name: weight.grad for name, weight in policy.trainable().items()}


@pytest.mark.parametrize("train", ["expert", "lora", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_exactly_the_chosen_weights_train_in_float32_and_each_gets_a_gradient(published, kind, train):
    policy = disturb(load(kind, published[kind], train=train, precision="bfloat16"))
    found = gradients(policy)
    assert all(grad.dtype == torch.float32 and grad.any() for grad in found.values())
    assert not any(module.training for module in policy.modules())
    owners = {"lora" if ".lora_" in name else name.removeprefix("network.").split(".")[0] for name in found}
    more = {"expert": set(), "lora": {"lora"}, "full": {"vision_backbone", "projector", "language_model"}}[train]
    assert owners == {"head"} | more | ({"proprio"} if more and kind == "openvla_oft_l1" else set())


@pytest.mark.parametrize(("train", "runs"), [("expert", set()), ("lora", {"llama"}), ("full", {"llama", "towers"})])
def test_frozen_work_is_done_in_encode_alone(published, train, runs):
    policy = load("openvla_oft_l1", published["openvla_oft_l1"], train=train)
    encoded, ran = policy.encode(observation()), set()
    for name, module in (("llama", policy.network), ("towers", policy.network.projector)):
        module.register_forward_hook(lambda *_, name=name: ran.add(name))
    policy(policy.condition(encoded))
    assert ran == runs
    assert not any(tensor.requires_grad for tensor in encoded.tensors())


@pytest.mark.parametrize(("kind", "train"), [("openvla", "lora"), ("openvla", "full"), ("openvla_oft", "lora")])
def test_recomputing_layers_keeps_the_gradients_and_stores_fewer_activations(published, kind, train):
    policy, found, stored = disturb(load(kind, published[kind], train=train)), {}, {False: [], True: []}
    for thrifty, sizes in stored.items():
        policy.network.thrifty = thrifty
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            found[thrifty] = gradients(policy)
    torch.testing.assert_close(found[True], found[False])
    assert sum(stored[True]) < sum(stored[False]) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_critics_features_have_unit_scale_and_follow_the_picture_and_the_words(published, kind):
    policy, seen = load(kind, published[kind]), observation().take([0, 0, 0])
    seen.images["scene"][1] = 0
    seen = type(seen)(seen.images, seen.state, (*seen.instructions[:2], "push the plate"))
    features = policy.features(policy.condition(policy.encode(seen)))
    assert features.shape == (3, policy.feature_size)
    assert not features.requires_grad
    assert 0.5 < features.std() < 1.5
    assert ((features[1:] - features[0]).abs().amax(1) > 0.02).all()


@pytest.mark.parametrize(("train", "precision"), [("expert", "float32"), ("lora", "bfloat16"), ("full", "float32")])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ratio_is_1_on_unchanged_weights_at_any_batch_shape(published, kind, train, precision):
    policy = disturb(load(kind, published[kind], train=train, precision=precision))
    sampler = (GaussianConfig if kind == "openvla_oft_l1" else TokensConfig)().build(policy)
    encoded = policy.encode(observation())
    sample = sampler.explore(policy.condition(encoded), [np.random.default_rng(row) for row in range(3)], 0.0)
    for rows in (torch.tensor([1]), torch.tensor([2, 0]), torch.tensor([0, 1, 2, 2, 1])):
        for inputs in (encoded[rows], policy.encode(observation().take(rows.tolist()))):
            scored = sampler.score(policy.condition(inputs), sample.trace[rows])
            assert (scored.log_probs - sample.log_probs[rows]).abs().max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("train", ["expert", "lora", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_on_cuda_is_close_to_float32_and_has_gradients(published, kind, train):
    policy = load(kind, published[kind], device=torch.device("cuda"), train=train)
    assert policy.reduced_precision == (train != "full")
    expected = head_output(load(kind, published[kind]))
    torch.testing.assert_close(head_output(policy).cpu(), expected, atol=0.2, rtol=0)
    assert all(grad.isfinite().all() for grad in gradients(policy).values())
