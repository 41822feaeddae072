"""Resuming equals not stopping, for the on-policy algorithms that `tests/runs/test_training.py` leaves out."""

from dataclasses import dataclass

import pytest

import vla_rl
from tests.runs.toy_runs import assert_same_run, rows
from tests.toy_heads import Bins, Constant, GaussianDiffusion
from tests.toys import ARGUMENTS
from vla_rl.policy import PolicyConfig

pytestmark = pytest.mark.slow
SMALL = (
    "algo.episodes=8",
    "algo.learning_rate=0.01",
    "eval.episodes=2",
    "eval.videos=0",
    "val.episodes=2",
    "val.every=2",
)
HEAD, WARM = "policy._target_=tests.survival.test_resuming.HeadConfig", "algo.critic_warmup=2"
JOBS = {
    "flow_noise": ("sampler=flow_noise", WARM, "algo.value_head=hl_gauss", "algo.curriculum=frontier"),
    "dppo": (HEAD, "policy.head=diffusion", "algo=dppo", "sampler=diffusion", WARM),
    "tokens": (HEAD, "policy.head=tokens", "sampler=tokens", WARM),
    "grpo": (HEAD, "policy.head=regression", "sampler=gaussian", "algo=grpo", "algo.group_size=4", "sim.goal=2.65"),
}


@dataclass
class HeadConfig(PolicyConfig):
    head: str = ""

    def load(self, spec, device):
        return {"diffusion": GaussianDiffusion, "tokens": Bins, "regression": Constant}[self.head](0.42)


@pytest.mark.parametrize("name", JOBS)
def test_stopping_before_at_and_after_the_critics_warm_up_changes_nothing(name, tmp_path):
    job = *ARGUMENTS, *SMALL, *JOBS[name]
    vla_rl.train(*job, "algo.iterations=4", f"run.dir={tmp_path / 'whole'}")
    vla_rl.train(*job, "algo.iterations=1", f"run.dir={tmp_path / 'parts'}")
    for length in (2, 3, 4):
        vla_rl.train("run.resume=true", f"algo.iterations={length}", f"run.dir={tmp_path / 'parts'}")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert all(row["policy_steps"] for row in rows(tmp_path / "whole/metrics.jsonl")[2:])
