"""Run from an environment that lacks MuJoCo Warp, after `vla-rl setup sim=tabletop_warp`."""

import json
import subprocess
import sys

import pytest

import vla_rl
from vla_rl.contracts import InputError
from vla_rl_sims.tabletop_warp import TabletopWarpConfig, unavailable


@pytest.mark.warp
@pytest.mark.slow
def test_mini_trains_through_a_worker(tmp_path):
    small = "algo.iterations=2", "algo.critic_warmup=1", "algo.episodes=8", "eval.episodes=1", "val.episodes=1"
    sim = "sim=tabletop_warp", "sim.suite=reach", "sim.slots=8", "sim.workers=1"
    summary = vla_rl.train(*sim, *small, "eval.videos=0", f"run.dir={tmp_path / 'run'}")
    assert len((summary.dir / "metrics.jsonl").read_text().splitlines()) == 2
    assert (
        "MuJoCo Warp 4.2.0"
        in json.loads((summary.dir / "summary.json").read_text())["suites"][0]["protocol"]["physics"]
    )


def test_without_warp_the_refusal_names_the_setup(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("vla_rl.envs.side_environment.installed_version", lambda name: None)
    with pytest.raises(InputError, match=r"mujoco-warp 4\.2\.0.*vla-rl setup sim=tabletop_warp") as refusal:
        TabletopWarpConfig().spec()
    assert unavailable() == str(refusal.value)


def test_the_settings_import_no_simulator():
    code = "import sys, vla_rl_sims.tabletop_warp as t; t.TabletopWarpConfig(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mujoco", "warp", "numba", "torch"} & set(imported)
