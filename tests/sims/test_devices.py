import pytest

from vla_rl.contracts import InputError
from vla_rl_sims.devices import torch_device
from vla_rl_sims.isaac import IsaacConfig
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
