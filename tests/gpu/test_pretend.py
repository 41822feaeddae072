"""The pretend GPU's counts, and the planted bugs that a real GPU would hide or not survive."""

import threading

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from tests.gpu import pretend
from tests.gpu.pretend import counting
from tests.gpu.pretend.streams import RaceError
from tests.gpu.test_cuda_rules import captured

pytestmark = [pytest.mark.gpu, pytest.mark.pretend]


@pytest.fixture(autouse=True)
def idle_device():
    yield
    torch.cuda.set_stream(torch.cuda.default_stream())  # a capture that fails leaves its stream current
    torch.cuda.synchronize()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_allocations_and_transfers_are_not_kernels(mode):
    with mode(), counting() as counts:
        values = torch.ones(4, 6).cuda()
        torch.empty_like(values).copy_(torch.ones(4, 6).pin_memory(), non_blocking=True)
        functional.linear(values.view(2, 2, 6), values[:3]).relu().cpu()
    assert counts.operators == {"mm": 1, "relu": 1} and counts.kernels == 2
    assert (counts.pageable_uploads, counts.pinned_uploads, counts.uploaded_bytes) == (1, 1, 2 * 96)
    assert (counts.downloads, counts.downloaded_bytes, counts.waits) == (1, 48, 2)


@pytest.mark.parametrize(
    ("dtype", "tf32", "fast"),
    [(torch.float32, False, False), (torch.float32, True, True), (torch.bfloat16, False, True)],
)
def test_tensor_cores_need_16_bits_or_tf32(dtype, tf32, fast):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    with counting() as counts:
        product = (ones(2, 3, dtype=dtype) + 2**-12) @ ones(3, 5, dtype=dtype)
    assert (counts.products, counts.flops) == (1, 60)
    assert (counts.tensor_core_products, counts.tensor_core_flops) == ((1, 60) if fast else (0, 0))
    assert product[0, 0].item() == (3 if fast else 3 + 3 * 2**-12)


def test_flops_equal_pytorchs_own_count():
    def work(device):
        layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ConvTranspose2d(4, 2, 2, stride=2), torch.nn.Linear(12, 5)
        result = torch.nn.Sequential(*layers).to(device)(torch.ones(2, 3, 8, 8, device=device))
        (result @ result.mT).sum().backward()

    with FlopCounterMode(display=False) as theirs:
        work("cpu")
    with counting() as ours:
        work("cuda")
    assert ours.flops == theirs.get_total_flops()


@pytest.mark.parametrize(
    ("dtype", "key_heads", "masked", "fused"),
    [
        (torch.bfloat16, 1, False, True),  # flash
        (torch.float32, 4, True, True),  # memory-efficient
        (torch.bfloat16, 1, True, False),
        (torch.float32, 1, False, False),
    ],
)
def test_attention_is_one_kernel_only_where_cuda_fuses_it(dtype, key_heads, masked, fused):
    query, key = ones(2, 4, 3, 16, dtype=dtype), ones(2, key_heads, 8, 16, dtype=dtype)
    mask = ones(2, 1, 3, 8, dtype=dtype) if masked else None
    with counting() as counts:
        functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
    assert (counts.kernels == 1) == fused and counts.flops == 2 * 2 * (2 * 4 * 3 * 8 * 16)


def test_a_graphs_results_are_unusable_until_its_one_launch():
    values = ones(2, 2)
    graph, result = captured(lambda: (values @ values).relu())
    assert result.isnan().all()
    with counting() as counts:
        graph.replay()
    assert (counts.kernels, counts.graph_launches, counts.products) == (0, 1, 1) and (result == 2).all()


@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: torch.cuda.synchronize()])
def test_a_wait_breaks_a_capture(wait):
    values = ones(2)
    with pytest.raises(RuntimeError, match="previous error during capture") as raised:
        captured(lambda: wait(values))
    assert "not permitted when stream is capturing" in str(raised.value.__context__)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_another_threads_wait_breaks_only_a_global_capture(mode):
    values, errors = ones(2), []

    def wait():
        try:
            values.cpu()
        except RuntimeError as error:
            errors.append(error)

    def work():
        thread = threading.Thread(target=wait)
        thread.start()
        thread.join()

    try:
        captured(work, capture_error_mode=mode)
    except RuntimeError as error:
        errors.append(error)
    assert len(errors) == (2 if mode == "global" else 0)


def test_a_graph_whose_input_was_freed_is_refused():
    inputs = {"x": ones(2)}
    graph, _ = captured(lambda: inputs["x"] * 2)
    inputs["x"] = ones(2)
    with pytest.raises(RaceError, match="freed after the capture"):
        graph.replay()


def test_a_replay_may_overwrite_the_results_of_a_later_graph_of_its_pool():
    values, pool = ones(2), torch.cuda.graph_pool_handle()
    (first, early), (second, late) = (captured(lambda: values + 1, pool=pool) for _ in range(2))
    first.replay()
    second.replay()
    assert early.tolist() == late.tolist() == [2, 2]
    first.replay()
    assert late.isnan().all()


def test_a_stream_that_does_not_wait_is_caught_only_at_the_same_bytes():
    rows, side = ones(2, 3), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        rows[:, 0].zero_()
    rows[:, 1].sum()
    with pytest.raises(RaceError, match="without waiting"):
        rows[0].sum()


def test_memory_freed_under_another_stream_is_caught():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = ones(2)
    torch.cuda.current_stream().wait_stream(side)
    values.sum()
    del values
    with torch.cuda.stream(side), pytest.raises(RaceError, match="record_stream"):
        ones(2)


def test_pinned_memory_may_not_be_touched_while_its_copy_is_in_flight():
    downloaded = ones(2).to("cpu", non_blocking=True)
    assert downloaded.isnan().all()
    torch.cuda.synchronize()
    assert downloaded.tolist() == [1, 1]
    downloaded.to("cuda", non_blocking=True)
    downloaded.numpy()[0] = 5
    with pytest.raises(RaceError, match="before it had waited"):
        torch.cuda.synchronize()


def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    pretend.resize(gib=(before + 6000) / 2**30)
    try:
        first = ones(1000)
        assert torch.cuda.mem_get_info()[0] == 2000
        with pytest.raises(torch.cuda.OutOfMemoryError):
            ones(1000)
        del first
        assert torch.cuda.memory_allocated() == before
    finally:
        pretend.resize()
