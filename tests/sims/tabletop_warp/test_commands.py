import importlib
import json
from dataclasses import replace

import pytest

import vla_rl
from vla_rl.contracts import InputError
from vla_rl_sims.tabletop import TabletopConfig
from vla_rl_sims.tabletop_warp import TabletopWarpConfig

pytestmark = [pytest.mark.warp, pytest.mark.slow]


def on(device):
    return "sim=tabletop_warp", f"sim.device={device}", "sim.slots=8"


def lines(file):
    return list(map(json.loads, file.read_text().splitlines()))


@pytest.mark.parametrize("arguments", [(), ("sim.randomise=true",)], ids=["plain", "varied"])
def test_it_conforms(device, arguments):
    outcomes = vla_rl.conform(*on(device), *arguments)
    assert outcomes.pop("stepping_apart").startswith("not applicable")
    assert len(outcomes) >= 10 and set(outcomes.values()) == {"passed"}


def test_mini_trains(device, tmp_path):
    small = "algo.iterations=2", "algo.critic_warmup=1", "algo.episodes=8", "eval.episodes=1", "val.episodes=1"
    summary = vla_rl.train(*on(device), *small, "sim.suite=reach", "eval.videos=1", f"run.dir={tmp_path / 'run'}")
    assert [row["iteration"] for row in lines(summary.dir / "metrics.jsonl")] == [1, 2]


def test_the_shipped_mini_succeeds_in_the_episodes_that_it_does_on_tabletop(device, tmp_path):
    outcomes = []
    for name, sim in (("warp", on(device)), ("c", ("sim=tabletop", "sim.workers=0", "sim.slots=8"))):
        summary = vla_rl.eval(*sim, "eval.episodes=5", "eval.videos=0", f"run.dir={tmp_path / name}")
        outcomes.append([row["success"] for row in lines(summary.dir / "episodes.jsonl")])
    assert sum(ours == theirs for ours, theirs in zip(*outcomes, strict=True)) >= 24 and 5 < sum(outcomes[1]) < 25


def test_the_expert_records_demonstrations(device, tmp_path):
    arguments = "sim.suite=stack", "sim.tasks=[0,4]", "sim.randomise=true", "data.episodes_per_task=2"
    folder = vla_rl.collect(*on(device), *arguments, f"data.path={tmp_path / 'data'}")
    assert json.loads((folder / "meta" / "info.json").read_text())["total_episodes"] == 4


def test_the_spec_is_tabletops_and_names_the_physics(device):
    settings = {"suite": "stack", "tasks": [1, 2], "randomise": "mass", "shift": "language"}
    ours, theirs = TabletopWarpConfig(device=device, **settings).spec(), TabletopConfig(**settings).spec()
    physics = f"MuJoCo Warp 4.2.0 on {'CUDA' if device == 'cuda' else 'the CPU'}"
    assert ours == replace(theirs, simulator="tabletop_warp", protocol={**theirs.protocol, "physics": physics})


def test_a_missing_gpu_is_refused_if_asked_for_and_mentioned_if_not(beside_the_trainer, monkeypatch):
    with pytest.raises(InputError, match="auto, cpu, cuda or cuda:N"):
        TabletopWarpConfig(device="gpu")
    with pytest.raises(InputError, match=r"cuda:99, but Warp finds \d+ CUDA devices.*sim.device=cpu"):
        TabletopWarpConfig(device="cuda:99").spec()
    monkeypatch.setattr("warp.get_cuda_device_count", lambda: 0)
    assert "runs on one CPU core" in TabletopWarpConfig().spec().caveats[0]


@pytest.mark.parametrize("module", ["control", "physics", "cameras"])
def test_the_kernels_compile_for_cuda(beside_the_trainer, tmp_path, module):
    import warp as wp

    module = importlib.import_module(f"vla_rl_sims.tabletop_warp.{module}")
    (file,) = wp.compile_aot_module(module, arch=80, module_dir=tmp_path, use_ptx=True)
    assert ".entry" in file.read_text()
