import importlib.util
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from vla_rl.contracts import InputError
from vla_rl.contracts.machine import Footprint
from vla_rl_sims.devices import GIB, BatchMemory, torch_device
from vla_rl_sims.isaac import IsaacConfig
from vla_rl_sims.isaac.batch import seeded
from vla_rl_sims.isaac.launch import has_ray_tracing
from vla_rl_sims.maniskill import ManiSkillConfig
from vla_rl_sims.tabletop_warp import TabletopWarpConfig


@pytest.mark.parametrize("config", [IsaacConfig, ManiSkillConfig, TabletopWarpConfig])
def test_the_simulators_take_the_same_devices(config):
    assert (config().device, config(device="cuda:1").device) == ("auto", "cuda:1")
    with pytest.raises(InputError, match="auto, cpu, cuda or cuda:N"):
        config(device="cuda:")


@pytest.mark.parametrize(
    ("count", "meanings"),
    [
        (0, {"auto": "cpu", "cpu": "cpu", "cuda": None}),
        (2, {"auto": "cuda:1", "cpu": "cpu", "cuda": "cuda:1", "cuda:0": "cuda:0", "cuda:2": None}),
    ],
)
def test_only_auto_falls_back_to_the_cpu(monkeypatch, count, meanings):
    monkeypatch.setattr("torch.cuda.is_available", lambda: count > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 1)
    for name, meaning in meanings.items():
        if meaning is None:
            with pytest.raises(InputError, match=f"finds {count} CUDA devices.*sim.device=cpu"):
                torch_device(name)
        else:
            assert torch_device(name) == meaning


def test_a_batch_counts_only_what_it_takes_of_the_policys_gpu(monkeypatch):
    appetite = BatchMemory(process=1000, fixed=500, per_slot=10, per_pixel=2)
    spec = SimpleNamespace(cameras={"scene": (2, 3), "wrist": (2, 2)})  # so a slot takes 30
    monkeypatch.setenv("VLA_RL_GPU", "1")
    assert appetite.footprint("auto", True, spec, slots=4, workers=0) == Footprint(1000, 620)
    assert appetite.footprint("cuda:1", True, spec, slots=4, workers=2) == Footprint(2000, 1120 + GIB)
    assert appetite.footprint("cuda:0", True, spec, slots=4, workers=0) == Footprint(1000, 0)
    assert appetite.footprint("auto", False, spec, slots=4, workers=0) == Footprint(1120, 0)


def test_a_simulator_computes_without_the_policys_tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        with seeded(0, "cpu"):
            assert not matmul.allow_tf32
        assert matmul.allow_tf32
    finally:
        matmul.allow_tf32 = before


@pytest.mark.parametrize(("installed", "expected"), [(True, 1), (False, 0)])
def test_isaac_sim_gets_a_worker_outside_the_main_thread(monkeypatch, installed, expected):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object() if installed else None)
    monkeypatch.setattr(IsaacConfig, "find_interpreter", lambda _: None)
    with ThreadPoolExecutor(1) as aside:
        assert aside.submit(IsaacConfig().count_workers).result() == expected
    assert IsaacConfig().count_workers() == 0


def test_data_centre_gpus_are_not_taken_for_rtx_ones():
    gpus = {"V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "L40": (8, 9), "H100": (9, 0), "B200": (10, 0)}
    gpus["RTX 5090"] = (12, 0)
    assert [name for name, capability in gpus.items() if has_ray_tracing(*capability)] == ["T4", "L40", "RTX 5090"]
