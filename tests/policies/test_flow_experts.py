"""What π0, π0.5 and SmolVLA share: attention to a kept prefix, at fixed shapes."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.policies.pi0.scene import SPEC
from tests.toys import rngs
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import FlowSDEConfig
from vla_rl_policies.attention import AttentionBias, attend_to_prefix
from vla_rl_policies.pi0 import Pi0TinyConfig, Pi05TinyConfig
from vla_rl_policies.smolvla import SmolVLATinyConfig

MARKS = [pytest.mark.lerobot, pytest.mark.slow]


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=MARKS) for each in (Pi0TinyConfig, Pi05TinyConfig, SmolVLATinyConfig)],
)
def policy(request):
    return request.param().load(SPEC, torch.device("cpu"))


def context_of(policy, rows):
    return policy.condition(policy.encode(probe_observation(SPEC, rows)))


@pytest.mark.parametrize("key_heads", [1, 3])
@pytest.mark.parametrize("samples", [1, 2])
def test_attention_to_a_prefix_equals_pytorchs_on_joined_and_expanded_keys(key_heads, samples):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(2 * samples, 4, 6, 8, generator=generator)
    prefix = torch.randn(2, 2, key_heads, 5, 8, generator=generator).unbind()
    own = torch.randn(2, 2 * samples, 4, key_heads, 8, generator=generator).unbind()
    prefix_mask, own_mask = torch.arange(5) < torch.tensor([[3], [5]]), torch.ones(4, 4).tril().bool()
    found = attend_to_prefix(query, prefix, own, AttentionBias.from_masks(prefix_mask, own_mask, 6, key_heads))

    joined = (
        torch.cat([a.repeat_interleave(samples, 0), b.transpose(1, 2)], 2) for a, b in zip(prefix, own, strict=True)
    )
    seen = prefix_mask.repeat_interleave(samples, 0)[:, None, None].expand(-1, 1, 4, -1)
    mask = torch.cat([seen, own_mask.expand(len(query), 1, -1, -1)], dim=3)
    expected = functional.scaled_dot_product_attention(query.transpose(1, 2), *joined, mask, enable_gqa=True)
    torch.testing.assert_close(found, expected.transpose(1, 2).flatten(2))


def test_several_samples_of_one_context_get_the_velocities_that_each_gets_alone(policy):
    context, generator = context_of(policy, 3), torch.Generator().manual_seed(0)
    x, time = (
        torch.randn(3, 2, policy.horizon, policy.width, generator=generator),
        torch.rand(3, 2, generator=generator),
    )
    alone = torch.stack([policy(context, x[:, sample], time[:, sample]) for sample in range(2)], dim=1)
    torch.testing.assert_close(policy.velocities(context, x, time), alone, atol=1e-5, rtol=0)


def test_a_longer_prompt_changes_no_other_rows_features_and_its_width_is_kept(policy):
    seen = probe_observation(SPEC, 2)
    longer = replace(seen, instructions=(seen.instructions[0], "put it on the plate " * 12))
    usual, beside, afterwards = (policy.condition(policy.encode(each)) for each in (seen, longer, seen))
    assert usual.mask.shape[1] < beside.mask.shape[1] == afterwards.mask.shape[1]
    torch.testing.assert_close(policy.features(beside)[0], policy.features(usual)[0], atol=1e-4, rtol=0)


def test_only_matrix_products_read_the_kept_keys_and_values(policy):
    context, readers = context_of(policy, 3), set()
    kept = {each.untyped_storage().data_ptr() for each in (context.keys, context.values)}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            tensors = [each for each in torch.utils._pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
            if not operator.is_view and kept & {each.untyped_storage().data_ptr() for each in tensors}:
                readers.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    with Watch():
        policy.velocities(context, torch.zeros(3, 2, policy.horizon, policy.width), torch.ones(3, 2))
    assert readers == {"baddbmm", "bmm"}


def test_the_head_compiles_whole_and_once_however_many_slots_are_left(policy, monkeypatch):
    counter, compile_ = CompileCounter(), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda head, **options: compile_(head, backend=counter, **options))
    compiled, plain = (FlowSDEConfig(fast_path=path).build(policy) for path in ("compile", "plain"))
    for rows in (7, 5, 2, 1, 6):
        context = context_of(policy, rows)
        torch.testing.assert_close(compiled.act(context, rngs(rows)), plain.act(context, rngs(rows)), atol=1e-5, rtol=0)
    assert counter.frame_count == 1 and compiled.head.enabled
