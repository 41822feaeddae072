from dataclasses import dataclass

import pytest
import torch

from tests.toys import GaussianFlow, Position
from vla_rl.contracts import Observation
from vla_rl.policy import Batch
from vla_rl.rollout.contexts import Capacity, ContextCache, PinnedRows

pytestmark = pytest.mark.gpu
ROWS = 40


@dataclass(frozen=True)
class Mixed(Batch):
    """Its columns do not lie at multiples of their sizes."""

    mask: torch.Tensor
    keys: torch.Tensor
    number: torch.Tensor


def contexts(rows):
    numbers = torch.as_tensor(rows)
    return Mixed(
        numbers[:, None] % torch.tensor([2, 3, 5]) == 0, (numbers[:, None, None] + torch.eye(3)).bfloat16(), numbers
    )


class Numbering(GaussianFlow):
    def encode(self, observation):
        return contexts([int(text) for text in observation.instructions]).to(self.device)


def filled(capacity):
    cache = ContextCache(policy := Numbering().cuda(), ROWS, capacity)
    for rows in torch.arange(ROWS).split(7):
        observation = Observation({}, {}, tuple(map(str, rows.tolist())))
        cache.put(rows.tolist(), policy.encode(observation), observation)
    return cache


@pytest.mark.parametrize("capacity", [Capacity(0, ROWS), Capacity(15, 25), Capacity(9, 12)], ids=str)
@pytest.mark.parametrize("announced", [False, True])
def test_every_row_comes_back_in_order_from_the_gpu_the_host_or_the_encoder(capacity, announced, monkeypatch):
    monkeypatch.setattr("vla_rl.rollout.contexts._SLAB_BYTES", 256)
    cache, shuffler = filled(capacity), torch.Generator().manual_seed(0)
    for wanted in (ROWS, ROWS // 2):
        chosen = torch.randperm(ROWS, generator=shuffler)[:wanted]
        assert cache.fill(chosen) == min(capacity.total / wanted, 1)
        batches = chosen.split(9)
        cache.announce(batches if announced else ())
        for rows in batches:
            found = cache.get(rows)
            assert all(tensor.is_cuda for tensor in found.tensors())
            torch.testing.assert_close([each.cpu() for each in found.tensors()], list(contexts(rows).tensors()))


def test_one_number_that_is_a_column_of_others_comes_back():
    column = Position(torch.arange(6.0, device="cuda").view(2, 3)[1:, 1])
    rows = PinnedRows(column, 1, column.x.device)
    rows.write([0], column)
    assert rows.fetch([0])().x.tolist() == [4.0]


def test_a_batch_with_an_expanded_tensor_goes_to_the_gpu():
    assert Position(torch.ones(1, 2).expand(3, 2)).to(torch.device("cuda")).x.sum() == 6


@pytest.mark.pretend
def test_the_next_batch_is_on_its_way_from_pinned_memory_before_it_is_asked_for():
    from tests.gpu.pretend import counting

    cache, (first, second) = filled(Capacity(0, ROWS)), torch.arange(ROWS).split(25)
    cache.announce([first, second])
    with counting() as early:
        cache.get(first)
    with counting() as late:
        cache.get(second)
    assert (early.pinned_uploads, late.pinned_uploads) == (ROWS, 0)
    assert not (early.waits or early.pageable_uploads or late.waits)
