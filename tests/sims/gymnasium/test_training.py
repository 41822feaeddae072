import json

import pytest

import vla_rl

pytestmark = pytest.mark.slow
REACH = ("sim=gymnasium", "sim.suite=tests.sims.gymnasium.user_envs:UserReach-v0", "sim.instruction=reach the goal")
SMALL = "algo.hidden=32", "algo.batch_size=64", "algo.actor_learning_rate=0.003", "algo.search_episodes=0"


def test_a_blind_policy_learns_a_users_vector_environment(tmp_path):
    task = ("sim.vector=true", "sim.slots=64", "sim.kwargs.radius=0.25", "sim.max_steps=8")
    job = ("algo.episodes=64", "algo.iterations=16", "algo.learning_rate=1e-3", "algo.critic_warmup=0")
    vla_rl.train(*REACH, *task, "policy=mini_blind", *job, "val.episodes=0", "device=cpu", f"run.dir={tmp_path}")
    scores = json.loads((tmp_path / "summary.json").read_text())
    assert scores["before"]["success"] < 0.5 and scores["after"]["success"] > 0.75


def test_single_environments_train_in_workers(tmp_path):
    job = ("sim.workers=1", "sim.slots=2", "sim.cameras.scene=render", "policy=mini_blind", "eval.episodes=1")
    summary = vla_rl.train(
        *REACH, *job, "algo.episodes=2", "algo.iterations=2", "val.episodes=0", f"run.dir={tmp_path}"
    )
    assert len((summary.dir / "metrics.jsonl").read_text().splitlines()) == 2
    assert "<video" in (summary.dir / "report.html").read_text()


@pytest.mark.parametrize(
    "job",
    [
        ("algo.episodes=64", "algo.iterations=10", "algo.learning_rate=1e-3", "algo.critic_warmup=1"),
        ("algo=residual", "algo.iterations=16", "algo.warmup_actions=300", "algo.critic_only_updates=100", *SMALL),
    ],
    ids=["ppo", "residual"],
)
def test_it_learns_an_environment_that_gives_only_a_reward(tmp_path, job):
    task = "sim.kwargs.key=null", "sim.kwargs.stops=false", "sim.max_steps=8", "sim.workers=0", "sim.slots=16"
    summary = vla_rl.train(*REACH, *task, "policy=mini_blind", "reward=env", *job, f"run.dir={tmp_path}")
    assert summary.before.success == summary.after.success == 0
    # A residual moves at most 0.03 m an action, which over 8 actions can earn 0.03 * (1 + ... + 8) = 1.08.
    assert summary.after.mean_return > summary.before.mean_return + 0.5
