"""What the trainer relies on, for each family and each choice of `policy.train`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.policies.lerobot.acting import CONFIGS, act, head_loss, load, sampler_of, seen_at
from tests.policies.pi0.scene import CPU, SPEC, TABLETOP, observation
from tests.toys import rngs
from vla_rl.contracts import Observation
from vla_rl.policy import Motion
from vla_rl_policies.diffusion import DiffusionTinyConfig
from vla_rl_policies.lerobot.policy import Frames
from vla_rl_policies.smolvla import SmolVLATinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

CASES = [("diffusion", "expert"), ("diffusion", "full"), *(("smolvla", train) for train in ("expert", "lora", "full"))]
BACKBONES = (".rgb_encoder.", ".vlm.")


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def case(request, published):
    kind, train = request.param
    return load(kind, published[kind], train=train), train


def test_exactly_the_trained_weights_get_gradients(case):
    policy, train = case
    policy.zero_grad()
    encoded = policy.encode(seen_at(1, policy))
    assert not any(tensor.requires_grad for tensor in encoded.tensors())
    head_loss(policy, policy.condition(encoded)).backward()
    trained = policy.trainable()
    assert [name for name, weight in trained.items() if weight.grad is None] == []
    assert {weight.dtype for weight in trained.values()} == {torch.float32}
    assert not any(module.training for module in policy.modules())

    backbone = {name for name, _ in policy.named_parameters() if any(part in name for part in BACKBONES)}
    assert set(dict(policy.named_parameters())) - backbone <= set(trained)
    adapters = {name for name in backbone if ".lora_" in name}
    if train == "full":
        assert len(backbone & set(trained)) > 0.8 * len(backbone)
    else:
        assert backbone & set(trained) == adapters
        assert bool(adapters) == (train == "lora")


def test_a_second_backward_pass_on_one_observation_gives_the_same_gradients(case):
    policy, _ = case
    encoded, weights = policy.encode(seen_at(1, policy)), list(policy.trainable().values())
    first, second = (torch.autograd.grad(head_loss(policy, policy.condition(encoded)), weights) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)

    context = policy.condition(encoded).map(torch.Tensor.detach)
    before = context.map(torch.clone)
    for _ in range(2):
        head_loss(policy, context).backward()
    torch.testing.assert_close(list(context.tensors()), list(before.tensors()), atol=0, rtol=0)


def test_the_ratio_is_one_on_unchanged_weights_at_other_batch_shapes(case):
    policy, _ = case
    sampler, seen = sampler_of(policy), seen_at(1, policy)
    with torch.no_grad():
        sample = sampler.explore(policy.condition(policy.encode(seen)), rngs(len(seen)), 0.0)
    for rows in ([2], [1, 0]):
        scored = sampler.score(policy.condition(policy.encode(seen.take(rows))), sample.trace[torch.tensor(rows)])
        assert (scored.log_probs - sample.log_probs[rows]).abs().max() < 1e-3


def test_shapes_do_not_depend_on_the_task_and_features_have_their_size(case):
    policy, _ = case
    short, long = (policy.encode(observation().take([row])) for row in (0, 1))
    assert [tensor.shape for tensor in short.tensors()] == [tensor.shape for tensor in long.tensors()]
    assert policy.features(policy.condition(short)).shape == (1, policy.feature_size)


def test_from_env_inverts_to_env(case):
    policy, _ = case
    context, actions = policy.encode(observation()), torch.rand(3, policy.horizon, policy.width)
    actions[..., 7:] = 0
    executed = policy.to_env(actions, context)
    assert (executed - actions[..., :7]).abs().max() > 0.1
    torch.testing.assert_close(policy.from_env(executed, context), actions, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "tiny"), [("diffusion", DiffusionTinyConfig), ("smolvla", SmolVLATinyConfig)])
def test_a_tiny_model_takes_the_demonstrations_statistics_and_keeps_them(kind, tiny, tmp_path):
    actions = np.random.default_rng(0).uniform(0.2, 0.6, (3, 7)).astype(np.float32)
    actions[:, 6] = -1
    policy = tiny(train="full").load_for_sft(TABLETOP, CPU, [Motion(replace(observation(), images={}), actions)])
    context = policy.encode(observation())
    normalised = policy.from_env(torch.from_numpy(actions)[:, None], context)[:, 0, :6]
    if kind == "diffusion":
        torch.testing.assert_close(normalised.aminmax(dim=0), (-torch.ones(6), torch.ones(6)), check_dtype=False)
    else:
        torch.testing.assert_close(normalised.std(0, correction=0), torch.ones(6))
    assert (act(policy)[..., 6] + 1).abs().max() < 1e-2

    policy.save(tmp_path)
    again = CONFIGS[kind](path=str(tmp_path)).load(TABLETOP, CPU)
    torch.testing.assert_close(act(again), act(policy), atol=1e-6, rtol=0)
    assert again.label.startswith(f"{kind}_tiny")
    assert any("random weights" in caveat for caveat in again.caveats)


@pytest.mark.parametrize("tiny", [DiffusionTinyConfig, SmolVLATinyConfig])
def test_a_tiny_model_does_not_depend_on_the_global_seed(tiny):
    assert torch.equal(*(act(tiny().load(SPEC, CPU)) for _ in range(2)))


def test_frames_of_different_sizes_come_back_as_they_were(published):
    conventions, seen = load("smolvla", published["smolvla"]).conventions, observation()
    images = {"scene": seen.images["scene"][:, :20], "wrist": seen.images["wrist"][:, :, :30]}
    kept = Frames.from_history([Observation(images, seen.state, seen.instructions)], conventions)
    for image, frames in zip(kept[1:].images(), images.values(), strict=True):
        np.testing.assert_allclose(image[:, 0].permute(0, 2, 3, 1) * 255, frames[1:, :, ::-1], atol=1e-4)
