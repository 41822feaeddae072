import re
from dataclasses import replace

import pytest
import torch

from tests.toy_heads import Constant
from tests.toy_sims import LineConfig
from vla_rl.algorithms import GRPOConfig
from vla_rl.algorithms.memory import Machine, PolicyFootprint, measure_footprint, plan_memory
from vla_rl.contracts import InputError
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import GaussianConfig

GIB, MIB = 2**30, 2**20
LARGE = PolicyFootprint(
    7 * GIB,
    GIB,
    0,
    activations=100 * MIB,
    inference=150 * MIB,
    context=10 * MIB,
    observation=MIB // 2,
    record=MIB // 32,
)
WORKSTATION = Machine(host=64 * GIB, gpu=24 * GIB)


def plan(size=LARGE, machine=WORKSTATION, slots=8, **settings):
    return plan_memory(size, GRPOConfig(**{"episodes": 32, "micro_batch": 16} | settings), 50, slots, machine)


class Wide(Constant):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(1, 10_000).requires_grad_(False), torch.nn.Linear(10_000, 9)

    def encode(self, observation):
        return super().encode(observation).to(self.device)

    def forward(self, context):
        hidden = self.first(context.x)
        for _ in range(5):
            hidden = hidden + 1
        return self.second(hidden).view(-1, 3, 3)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_footprint_counts_what_the_backward_pass_keeps_and_no_weight_twice(device):
    size = measure_footprint(GaussianConfig().build(Wide().to(device)), probe_observation(LineConfig().spec(), 1))
    assert (size.weights, size.trained, size.context) == (4 * (20_000 + 90_009 + 9), 4 * (90_009 + 9), 4)
    assert size.activations == pytest.approx(4 * 10_000, rel=0.01) and size.pass_overhead < 100
    assert size.inference == pytest.approx(2 * 4 * 10_000, rel=0.01), "two of the many temporaries live at once"


def test_contexts_fill_the_gpu_then_the_host_then_go_by_blocks():
    small, medium, large = (plan(episodes=episodes) for episodes in (8, 32, 320))
    assert (small.capacity.device, small.capacity.host) == (400, 0)
    assert 0 < medium.capacity.device < medium.capacity.total == 1600
    assert large.capacity.device == medium.capacity.device and large.capacity.total < 16_000
    assert large.gpu == medium.gpu < WORKSTATION.gpu and large.host < WORKSTATION.host
    assert "encoded again" in str(large) and "encoded again" not in str(medium)


@pytest.mark.parametrize(("gpu_gib", "least", "most"), [(14, 1, 4), (24, 16, 32), (80, 128, 128)])
def test_passes_follow_the_memory_and_any_number_of_slots_fits(gpu_gib, least, most):
    machine = Machine(host=128 * GIB, gpu=gpu_gib * GIB, simulator_gpu=GIB)
    found = plan(replace(LARGE, graph=30 * MIB), machine, slots=1024, micro_batch=None, episodes=64)
    assert least <= found.micro_batch <= most and least / 2 <= found.acting_batch <= most
    assert found.gpu <= (gpu_gib - 1) * GIB


@pytest.mark.parametrize("holder", ["simulator_gpu", "gpu_taken"])
def test_contexts_leave_the_gpus_memory_to_whoever_else_needs_it(holder):
    shared = plan(machine=replace(WORKSTATION, **{holder: 6 * GIB}))
    assert shared.gpu <= 18 * GIB < plan().gpu
    with pytest.raises(InputError, match=r"lower sim\.workers, or stop them"):
        plan(machine=replace(WORKSTATION, **{holder: 20 * GIB}))


def test_the_simulators_share_of_the_gpu_comes_on_top_of_other_programs():
    assert plan(machine=replace(WORKSTATION, simulator_gpu=4 * GIB, gpu_taken=4 * GIB)).gpu <= 16 * GIB


def test_contexts_leave_the_hosts_memory_to_the_simulator():
    assert plan(machine=replace(WORKSTATION, simulator_host=30 * GIB), episodes=320).host <= 34 * GIB
    assert plan(episodes=320).host > 34 * GIB


def test_a_given_budget_is_kept():
    capacity = plan(device_cache_gib=1.0, host_cache_gib=2.0).capacity
    assert (capacity.device, capacity.host) == (102, 204)


@pytest.mark.parametrize("machine", [WORKSTATION, Machine(host=32 * GIB)])
@pytest.mark.parametrize(("key", "value"), [("micro_batch", 400), ("episodes", 10_000)])
def test_the_refusal_names_a_value_that_fits(machine, key, value):
    with pytest.raises(InputError, match=rf"Lower \w+\.{key} to") as refusal:
        plan(machine=machine, **{key: value})
    advised = plan(machine=machine, **{key: int(re.search(r"to (\d+)", str(refusal.value))[1])})
    assert advised.gpu <= WORKSTATION.gpu and advised.host <= machine.host


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"size": replace(LARGE, weights=13 * GIB, trained=13 * GIB)}, "policy.train=lora"),
        ({"device_cache_gib": 20.0}, "algo.device_cache_gib is 20"),
        ({"host_cache_gib": 70.0}, "algo.host_cache_gib is 70"),
        ({"device_cache_gib": 0.0, "host_cache_gib": 0.001}, "Raise algo.host_cache_gib"),
    ],
)
def test_other_plans_that_cannot_fit_name_their_setting(arguments, advice):
    with pytest.raises(InputError, match=advice):
        plan(**arguments)
