"""`train sim=libero policy=pi0` with its defaults, on machines of several sizes."""

import json
from collections import Counter

import pytest

import vla_rl
from vla_rl.config.settings import load_settings
from vla_rl.contracts.machine import Resources
from vla_rl.training.settings import TrainSettings

pytestmark = [pytest.mark.slow, pytest.mark.lerobot, pytest.mark.libero]
GIB = 2**30


@pytest.fixture(scope="module", params=["pi0", "pi05"])
def plan_on(request):
    """The plan of the full-size model, by the GPU's and the host's GiB."""
    from benchmarks import memory_plan

    settings = load_settings(TrainSettings, ["sim=libero", f"policy={request.param}"])
    measured = memory_plan.measure(settings, "expert")
    return lambda gpu, host: memory_plan.plan(settings, *measured, Resources(16, int(host * GIB), int(gpu * GIB)))


def test_80_gb_and_16_cores_act_and_learn_in_batches_of_at_least_32(plan_on):
    sim, _, plan = plan_on(79, 128)
    assert min(sim.slots // sim.groups, plan.acting_batch, plan.micro_batch) >= 32
    assert plan.capacity.total == plan.chunks, "no context is encoded twice"


def test_24_gb_hold_the_run_beside_its_renderers(plan_on):
    _, machine, plan = plan_on(22.3, 32)
    assert machine.simulator_gpu > 2 * GIB and plan.gpu + machine.simulator_gpu <= machine.gpu
    assert plan.host + machine.simulator_host <= machine.host


@pytest.mark.gpu
@pytest.mark.pretend
def test_the_command_runs_to_its_report_in_full_batches(tmp_path, monkeypatch):
    from benchmarks.gpu_models import policy_arguments, write_checkpoint
    from tests.gpu import pretend
    from vla_rl_policies.pi0.policy import PiPolicy

    sim = ["sim=libero", "sim.tasks=0", "sim.max_steps=5", "sim.renderer=fast", "sim.physics=lean", "sim.workers=1"]
    write_checkpoint(tmp_path / "pi0", "pi0", "small", load_settings(TrainSettings, sim).sim.spec())
    batches, condition = Counter(), PiPolicy.condition
    monkeypatch.setattr(
        PiPolicy, "condition", lambda self, rows: (batches.update([len(rows)]), condition(self, rows))[1]
    )
    short = ["algo.iterations=1", "algo.critic_warmup=0", "algo.minibatches=2", "algo.epochs=1", "sim.image_size=64"]
    short += ["eval.episodes=1", "eval.videos=0", "val.episodes=0", f"run.dir={tmp_path / 'run'}"]
    pretend.resize(79, 16, 128)
    try:
        vla_rl.train(*sim, *policy_arguments(tmp_path / "pi0", "pi0"), *short)
    finally:
        pretend.resize()
    # 64 episodes of one chunk: two groups act, one pass checks the likelihoods, and two minibatches learn.
    assert (batches[32], batches[64]) == (4, 1)
    assert (tmp_path / "run/report.html").is_file() and "plain path" not in (tmp_path / "run/summary.json").read_text()
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["policy_steps"] == 2
