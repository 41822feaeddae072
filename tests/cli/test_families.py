"""The whole way of the large families, at their tiny sizes: demonstrations, `sft`, RL short of room, and `export`."""

import json

import pytest
import torch
from safetensors.torch import load_file

import vla_rl

pytestmark = pytest.mark.slow
SIM = ("sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=4")
BRIEF = ("algo.iterations=1", "algo.episodes=4", "algo.epochs=1", "algo.learning_rate=1e-3", "algo.target_kl=null")
RL = (*SIM, *BRIEF, "algo=ppo", "algo.critic_warmup=0", "policy.chunk=1", "eval.episodes=1", "eval.videos=0")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return vla_rl.collect(*SIM, "data.episodes_per_task=2", f"data.path={tmp_path_factory.mktemp('data') / 'reach'}")


@pytest.mark.parametrize(
    ("policy", "train"),
    [
        pytest.param("pi05_tiny", "lora", marks=pytest.mark.lerobot),
        pytest.param("diffusion_tiny", "expert", marks=pytest.mark.lerobot),
        pytest.param("openvla_tiny", "lora", marks=pytest.mark.openvla),
    ],
)
def test_a_path_alone_carries_a_policy_from_command_to_command(policy, train, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vla_rl.sft(f"policy={policy}", f"data.path={data}", "sft.steps=2", "sft.batch_size=2", "run.dir=sft")
    monkeypatch.setattr("vla_rl.algorithms.memory.Capacity.total", 15)
    vla_rl.train("policy.path=sft/policy", f"policy.train={train}", *RL, "val.episodes=0", "run.dir=rl")
    metrics = json.loads((tmp_path / "rl/metrics.jsonl").read_text())
    assert metrics["kept_contexts"] < 1 and metrics["policy_steps"] > 0 and metrics["likelihood_gap"] < 1e-3

    before, after = (vla_rl.export(f"policy.path={run}/policy", f"run.dir={run}-export") for run in ("sft", "rl"))
    assert not list(after.glob("*adapters*")) and weights(before).keys() == weights(after).keys()
    assert not all(map(torch.equal, weights(before).values(), weights(after).values()))


def weights(folder):
    found = {}
    for file in sorted([*folder.glob("model*.safetensors"), *folder.glob("*.pt")]):
        found |= torch.load(file, weights_only=True) if file.suffix == ".pt" else load_file(file)
    return dict(sorted(found.items()))
