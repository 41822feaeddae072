import copy
from functools import partial

import numpy as np
import pytest
import torch

from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow, Position, rngs
from vla_rl.config.values import build
from vla_rl.contracts import InputError
from vla_rl.policy import Memory, Overlap
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import FlowNoiseConfig, FlowSDEConfig
from vla_rl.sampling.deployment import SampledPolicy
from vla_rl.sampling.fast_head import padded_size


class Placed(GaussianFlow):
    """Its velocity depends on the context."""

    capturable = True

    def forward(self, context, x, time):
        return super().forward(context, x, time) + context.x[:, :, None]


class Waiting(Placed):
    def forward(self, context, x, time):
        return super().forward(context, x, time) * float(time[0])


class Forgetful(Placed):
    """It reads a copy of its first input, so a graph of it replays that one."""

    def forward(self, context, x, time):
        if torch.cuda.is_current_stream_capturing():
            x = self.earlier
        else:
            self.earlier = x.clone()
        return super().forward(context, x, time)


def context(rows, device="cuda"):
    return Position(torch.randn(rows, 1, generator=torch.Generator().manual_seed(rows)).to(device))


def samplers(policy, config=FlowSDEConfig):
    return config().build(policy), config(fast_path="plain").build(policy)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [FlowSDEConfig, FlowNoiseConfig])
def test_graphs_follow_the_batch_the_context_and_the_weights(config):
    fast, plain = samplers(policy := Placed().cuda(), config)
    for rows in (5, 7, 1, 20, 5, 3):
        policy.mean.data.add_(0.1)
        if rows == 3:
            policy.load_state_dict({"mean": policy.mean.data + 1}, assign=True)  # at another address
        ours, expected = (each.explore(context(rows), rngs(rows), 0.0) for each in (fast, plain))
        torch.testing.assert_close((ours.actions, ours.log_probs), (expected.actions, expected.log_probs))
    assert fast.head.enabled and not policy.caveats


@pytest.mark.gpu
@pytest.mark.pretend
def test_each_denoising_step_is_one_launch_and_the_host_waits_for_none():
    from tests.gpu.pretend import counting

    fast, seen = FlowSDEConfig().build(Placed().cuda()), context(6)
    fast.explore(context(8), rngs(8), 0.0)
    with counting() as counts:
        fast.explore(seen, rngs(6), 0.0)
    assert (counts.graph_launches, counts.waits, counts.pageable_uploads) == (4, 0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("head", "cause"), [(Waiting, "it waits for the GPU"), (Forgetful, "away from the plain")])
def test_a_head_that_cannot_be_captured_acts_by_the_plain_path_with_one_note(head, cause):
    fast, plain = samplers(policy := head().cuda())
    for rows in (3, 2):
        torch.testing.assert_close(fast.act(context(rows), rngs(rows)), plain.act(context(rows), rngs(rows)))
    assert len(policy.caveats) == 1 and cause in policy.caveats[0]


@pytest.mark.gpu
def test_a_copy_of_a_sampler_calls_its_own_weights():
    fast = FlowSDEConfig().build(Placed().cuda())
    before = fast.act(context(2), rngs(2))
    twin = copy.deepcopy(fast)
    fast.policy.mean.data.add_(1)
    torch.testing.assert_close(twin.act(context(2), rngs(2)), before)


def test_a_head_that_has_used_up_the_compilers_shapes_goes_on_by_the_plain_path(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 1)
    compiled, plain = (FlowSDEConfig(fast_path=path).build(Placed()) for path in ("compile", "plain"))
    for rows in (1, 2):
        seen = context(rows, "cpu")
        torch.testing.assert_close(compiled.act(seen, rngs(rows)), plain.act(seen, rngs(rows)))
        assert len(compiled.policy.caveats) == rows - 1


def test_batches_are_padded_to_few_sizes_with_little_waste():
    sizes = {rows: padded_size(rows) for rows in range(1, 1025)}
    assert len(set(sizes.values())) == 17
    assert all(rows <= size < (1.5 if rows > 16 else 2) * rows for rows, size in sizes.items())


def test_an_unknown_path_is_refused():
    with pytest.raises(InputError, match=r"sampler\.fast_path 'graph'"):
        build(FlowSDEConfig, {"fast_path": "graph"}, "sampler.")


@pytest.mark.parametrize("method", ["act", "plan"])
def test_a_deployed_policy_acts_alike_in_the_micro_batches_that_its_memory_allows(method, monkeypatch):
    observation = probe_observation(LineConfig().spec(), 9)
    overlaps = [[Overlap(np.ones((2, 2), np.float32), 1) if row == 7 else None for row in range(9)]] * (
        method == "plan"
    )

    def actions(agent):
        return getattr(agent, method)(observation, [Memory(rng) for rng in rngs(9)], *overlaps)

    whole = actions(SampledPolicy(FlowSDEConfig().build(Placed())))
    monkeypatch.setattr("vla_rl.sampling.base.total_memory", lambda device: 10_000)
    split = SampledPolicy(FlowSDEConfig().build(Placed()))
    np.testing.assert_allclose(actions(split), whole, atol=1e-6)
    assert split.sampler.acting_batch < 9
