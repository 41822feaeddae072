"""What the pretend GPU must share with CUDA. On a real GPU, these tests check the model itself."""

import copy

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.gpu


def captured(work, **options):
    """A graph of `work`, and what it returned."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: here + there,
        lambda here, there: torch.cat([here, there]),
        lambda here, there: here[there.long()],
        lambda here, there: here.sum().add_(there.sum()),
        lambda here, there: functional.linear(there[None], here[None]),
    ],
)
def test_mixed_devices_are_refused(mistake):
    with pytest.raises(RuntimeError, match="device"):
        mistake(torch.zeros(3), torch.zeros(3, device="cuda"))


def test_host_scalars_and_indices_may_join_in():
    values = torch.arange(3.0, device="cuda")
    assert (values * torch.tensor(2.0))[torch.tensor([2, 1])].tolist() == [4, 2]


def test_numpy_needs_the_host():
    with pytest.raises(TypeError, match="cpu"):
        torch.zeros(3, device="cuda").numpy()


def test_pinned_memory_is_known_by_its_address():
    pinned = torch.empty(4, 3, pin_memory=True)
    assert pinned[1].is_pinned() and torch.from_numpy(pinned.numpy()[2:]).is_pinned()
    assert pinned.pin_memory() is pinned and torch.ones(2).pin_memory().is_pinned()
    assert not pinned.clone().is_pinned() and not pinned[[0, 1]].is_pinned()
    assert pinned.cuda().to("cpu", non_blocking=True).is_pinned()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_reruns_the_kernels_on_the_same_memory(mode):
    with mode():
        source, calls = torch.ones(2, 2, device="cuda"), torch.zeros((), device="cuda")
        scale = torch.tensor(3.0)

        def work():
            calls.add_(1)
            result = torch.empty(2, 2, device="cuda")
            result[:] = (source @ source).t() * scale
            return result

        graph, result = captured(work)
        assert calls.item() == 1  # the capture ran nothing
        source.fill_(2)
        scale.fill_(100)  # a host scalar is fixed at the capture
        graph.replay()
        assert result.tolist() == [[24, 24], [24, 24]] and calls.item() == 2


def test_a_replay_does_not_see_an_input_that_was_replaced_instead_of_filled():
    first = torch.ones(2, device="cuda")
    inputs = {"x": first}
    graph, result = captured(lambda: inputs["x"] * 2)
    inputs["x"] = torch.full((2,), 5.0, device="cuda")
    graph.replay()
    assert result.tolist() == [2, 2]


def test_a_replay_reads_pinned_memory_anew_and_draws_new_numbers():
    pinned = torch.zeros(2).pin_memory()
    graph, (copied, noise) = captured(lambda: (pinned.to("cuda", non_blocking=True), torch.randn(8, device="cuda")))
    graph.replay()
    earlier = noise.cpu()
    pinned.fill_(7)
    graph.replay()
    assert copied.tolist() == [7, 7] and not torch.equal(noise.cpu(), earlier)


@pytest.mark.parametrize("mistake", [lambda x: x + torch.tensor([1.0], device="cuda"), lambda x: x.cpu()])
def test_a_capture_refuses_pageable_memory(mistake):
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="unless the CPU tensor is pinned"):
        captured(lambda: mistake(values + 1))


def test_a_side_stream_hands_over_through_an_event():
    side, pinned = torch.cuda.Stream(), torch.arange(4.0).pin_memory()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        values = pinned.to("cuda", non_blocking=True)
        ready = side.record_event()
    torch.cuda.current_stream().wait_event(ready)
    values.record_stream(torch.cuda.current_stream())
    pinned.copy_(values * 2, non_blocking=True)
    torch.cuda.synchronize()
    assert pinned.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("key_heads", [1, 4])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_and_its_gradients_equal_the_hosts(dtype, masked, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, 16) for heads, length in ((4, 3), (key_heads, 5), (key_heads, 5))]
    mask = torch.ones(2, 1, 3, 5, dtype=torch.bool).tril(1)

    def attend(device, dtype):
        leaves = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
        result = functional.scaled_dot_product_attention(*leaves, mask.to(device) if masked else None, enable_gqa=True)
        return [each.float().cpu() for each in (result, *torch.autograd.grad(result.square().sum(), leaves))]

    tolerance = 0.01 if dtype == torch.float32 else 0.15
    torch.testing.assert_close(attend("cuda", dtype), attend("cpu", torch.float32), atol=tolerance, rtol=tolerance)


def test_a_copied_module_with_a_fused_norm_gives_the_hosts_gradients():
    host = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8, eps=1e-6))
    device, inputs = copy.deepcopy(copy.deepcopy(host).cuda()), torch.randn(3, 2, 8)
    for module, values in ((host, inputs), (device, inputs.cuda())):
        module(values).sin().sum().backward()
    for theirs, ours in zip(host.parameters(), device.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=0.02, rtol=0.02)


def test_the_device_has_its_own_random_numbers():
    torch.manual_seed(0)
    host_state, first = torch.get_rng_state(), torch.randn(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.manual_seed(0)
    assert torch.equal(torch.randn(4, device="cuda"), first)
