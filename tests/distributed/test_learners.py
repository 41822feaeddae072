"""Several learners under torchrun, against one."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.distributed.launch import assert_close_run, last_state, train_together
from tests.distributed.layered import ARGUMENTS, Layered
from tests.rewards.dense import PAID
from tests.runs.toy_runs import rows
from tests.survival.test_fitting import stop

pytestmark = pytest.mark.slow
BASE = (*ARGUMENTS, "device=cpu", "algo.iterations=3", "algo.learning_rate=0.003", "algo.micro_batch=10")
BASE += ("algo.epochs=2", "algo.minibatches=2")
BASE += ("eval.episodes=5", "eval.videos=0", "val.episodes=3", "val.every=2")
PPO = ("algo.episodes=15", "algo.critic_warmup=1", "algo.critic_epochs=2")
JOBS = {
    "ppo": (*PPO, "algo.start_kl_weight=0.1", "algo.max_grad_norm=0.01", "algo.timeout=bootstrap"),
    "own noise": (*PPO, "sampler=flow_noise", "algo.normalise_length=true", "algo.curriculum=frontier"),
    "grpo": ("algo=grpo", "algo.episodes=15", "algo.group_size=3"),
    "early stop": (*PPO, "algo.target_kl=0.0003"),
    "skipped steps": (*PPO, "policy.poisoned=true", "algo.minibatches=5", "algo.epochs=1"),
    "minibatches of one": (
        "algo.episodes=3",
        "algo.critic_warmup=0",
        "algo.minibatches=9",
        "algo.critic_epochs=1",
        "algo.iterations=1",
    ),
}
PARALLEL = ("ddp", "fsdp")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`runs/KIND/JOB`, and runs that change their kind half way."""
    root = tmp_path_factory.mktemp("runs")

    def job(kind, name, *more):
        parallel = [f"runtime.parallel={kind}"] * (kind != "alone")
        return [*BASE, *JOBS[name], *parallel, f"run.dir={root / kind / name}", *more]

    for name in JOBS:
        vla_rl.train(*job("alone", name))
    vla_rl.train(*job("alone", "ppo", "algo.iterations=2", f"run.dir={root / 'grown'}"))
    train_together(
        2,
        [job(kind, name) for kind in PARALLEL for name in JOBS]
        + [job(kind, "ppo", "algo.host_cache_gib=3e-8", f"run.dir={root / kind / 'uncached'}") for kind in PARALLEL]
        + [job("fsdp", "ppo", "algo.iterations=2", f"run.dir={root / 'halfway'}")]
        + [job("fsdp", "ppo", "run.resume=true", f"run.dir={root / 'grown'}")],
    )
    return root


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("parallel", PARALLEL)
def test_two_learners_make_the_run_that_one_makes(runs, parallel, name):
    assert_close_run(runs / parallel / name, runs / "alone" / name)


def test_two_learners_make_the_ogpo_run_that_one_makes_and_one_resumes_it(tmp_path):
    job = *ARGUMENTS, "algo=ogpo", "device=cpu", "algo.episodes=5", "algo.iterations=3", "algo.warmup_actions=0"
    job += "algo.critic_only_updates=10", "algo.minibatch=3", "algo.micro_batch=2", "algo.groups_per_step=1"
    job += "algo.hidden=16", "algo.batch_size=16", "eval.episodes=5", "eval.videos=0", "val.episodes=0"
    vla_rl.train(*job, f"run.dir={tmp_path / 'alone'}")
    jobs = [[*job, f"runtime.parallel={kind}", f"run.dir={tmp_path / kind}"] for kind in PARALLEL]
    train_together(2, [*jobs, [*job, "algo.iterations=2", f"run.dir={tmp_path / 'shrunk'}"]])
    vla_rl.train(f"run.dir={tmp_path / 'shrunk'}", "run.resume=true", "algo.iterations=3")
    assert all(row["policy_steps"] > 1 and row["grad_norm"] > 0 for row in rows(tmp_path / "alone" / "metrics.jsonl"))
    for kind in (*PARALLEL, "shrunk"):
        assert_close_run(tmp_path / kind, tmp_path / "alone", tolerance=1e-3)


def test_the_jobs_meet_what_they_are_named_for(runs):
    metrics = {name: rows(runs / "alone" / name / "metrics.jsonl") for name in JOBS}
    assert all(2 < row["episode_steps"] < 6 for row in metrics["ppo"]), "episodes must differ in length"
    assert metrics["ppo"][-1]["grad_norm"] > 0.01 and metrics["ppo"][-1]["start_kl"] > 0
    assert any(row["groups_played"] > 5 and row["groups_kept"] for row in metrics["grpo"])
    assert any(0 < row["policy_steps"] < 4 for row in metrics["early stop"][1:])
    assert any(row["skipped_steps"] and row["policy_steps"] for row in metrics["skipped steps"][1:])


def test_learners_agree_when_their_contexts_do_not_fit(runs):
    assert rows(runs / "ddp/uncached/metrics.jsonl")[-1]["kept_contexts"] < 1
    assert_close_run(runs / "fsdp/uncached", runs / "ddp/uncached")
    torch.testing.assert_close(last_state(runs / "ddp/uncached"), last_state(runs / "alone/ppo"), atol=1e-4, rtol=1e-3)


def test_each_learner_writes_its_own_shard_of_the_moments(runs):
    files = {kind: sorted((runs / kind / "ppo/checkpoints/000003").glob("shard-*")) for kind in PARALLEL}
    assert [file.stem for file in files["fsdp"]] == ["shard-0-of-2", "shard-1-of-2"] and len(files["ddp"]) == 1
    assert all(file.stat().st_size < 0.8 * files["ddp"][0].stat().st_size for file in files["fsdp"])


def test_a_checkpoint_resumes_at_another_world_size(runs, tmp_path):
    for name in ("one", "three", "short"):
        shutil.copytree(runs / "halfway", tmp_path / name)
    more = "run.resume=true", "algo.iterations=3", "algo.micro_batch=7"
    vla_rl.train(*more, f"run.dir={tmp_path / 'one'}")
    train_together(3, [[*more, f"run.dir={tmp_path / 'three'}"]])
    for folder in (tmp_path / "one", tmp_path / "three", runs / "grown"):
        assert_close_run(folder, runs / "alone/ppo")

    (tmp_path / "short/checkpoints/000002/shard-1-of-2.safetensors").unlink()
    vla_rl.train(*more, f"run.dir={tmp_path / 'short'}")
    assert_close_run(tmp_path / "short", runs / "alone/ppo")
    assert "shard-1-of-2.safetensors is missing" in (tmp_path / "short/summary.json").read_text()


@pytest.mark.lerobot
@pytest.mark.openvla
def test_the_real_networks_get_the_same_gradients(tmp_path):
    """One step, after which Adam's first moment is a tenth of the gradient."""
    small = ["sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=2", "sim.max_steps=3", "policy.chunk=1"]
    small += ["algo=ppo", "algo.iterations=1", "algo.episodes=3", "algo.epochs=1", "algo.minibatches=1", "device=cpu"]
    small += ["algo.critic_warmup=0", "algo.micro_batch=4", "eval.episodes=1", "eval.videos=0", "val.episodes=0"]
    trained = {"mini": "expert", "pi05_tiny": "full", "diffusion_tiny": "full", "openvla_tiny": "lora"}
    together = [(policy, "fsdp") for policy in trained] + [("pi05_tiny", "ddp")]

    def job(policy, kind):
        part = [f"policy.train={trained[policy]}"] * (policy != "mini")
        return [f"policy={policy}", *part, *small, f"run.dir={tmp_path / policy / kind}"]

    train_together(2, [[*job(policy, kind), f"runtime.parallel={kind}"] for policy, kind in together])
    expected = {policy: first_moments(vla_rl.train(*job(policy, "alone")).dir) for policy in trained}
    for policy, kind in together:
        error = first_moments(tmp_path / policy / kind) - expected[policy]
        assert error.norm() < 1e-3 * expected[policy].norm(), (policy, kind)


def first_moments(folder):
    state = sorted(last_state(folder)[1].items())
    return torch.cat([each.flatten() for name, each in state if name.startswith("policy_") and name.endswith("avg")])


def test_sft_on_two_learners_makes_the_weights_that_one_makes(tmp_path):
    """Also with weights, with a learner that has no example, and from a checkpoint that one learner wrote."""
    data = vla_rl.collect(PAID, "data.episodes_per_task=4", f"data.path={tmp_path / 'data'}")
    weights = "sft.weights=tests.algorithms.test_own_algorithms.only_first"
    jobs = {"batch": ("sft.batch_size=7", "sft.micro_batch=3", weights), "one example": ("sft.batch_size=1",)}

    def job(kind, name):
        common = ARGUMENTS[1], f"data.path={data}", "sft.steps=6", "device=cpu", f"run.dir={tmp_path / kind / name}"
        return [*common, *jobs[name]]

    for name in jobs:
        vla_rl.sft(*job("alone", name))
    stop(tmp_path / "resumed/batch", 3, *job("resumed", "batch"))
    together = [[*job(kind, name), f"runtime.parallel={kind}"] for kind in PARALLEL for name in jobs]
    train_together(2, [*together, [*job("resumed", "batch"), "run.resume=true", "runtime.parallel=fsdp"]], "sft")
    for kind, name in [*((kind, name) for kind in PARALLEL for name in jobs), ("resumed", "batch")]:
        found, expected = (load_file(tmp_path / each / name / "policy/toy.safetensors") for each in (kind, "alone"))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        assert not torch.equal(found["mean"], Layered().mean)
