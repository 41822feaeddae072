"""Rewards apart from success: what an environment pays, and that every algorithm learns from it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.off_policy.toys import FLOW, numbered_episode, start
from tests.rewards.dense import DISTANCE, PAID, Distance, PaidLineConfig, PaidLinesConfig
from tests.runs.toy_runs import assert_same_run, rows
from tests.toy_sims import LineConfig
from tests.toys import ARGUMENTS
from vla_rl.algorithms import ResidualConfig
from vla_rl.algorithms.off_policy.replay import Experience, targets_of
from vla_rl.contracts import Episode
from vla_rl.rewards import RewardModel, SuccessDetector
from vla_rl.rewards.base import ClassifiedEnv, ModelRewardEnv, OwnRewardEnv

TOY = FLOW, "device=cpu", "eval.episodes=10", "eval.videos=0", "val.episodes=10", "sim.slots=32"
UNREACHABLE = PAID, "sim.goal=100"  # no episode ever succeeds
PPO = "algo.iterations=8", "algo.episodes=32", "algo.learning_rate=0.02", "algo.critic_warmup=1", "val.every=4"
GRPO = "algo=grpo", "algo.iterations=6", "algo.episodes=32", "algo.learning_rate=0.02", "val.every=3"
OFF_POLICY = "algo.iterations=8", "algo.warmup_actions=150", "algo.critic_only_updates=100", "algo.batch_size=32"
OFF_POLICY += "algo.hidden=32", "algo.actor_learning_rate=0.003", "val.every=4"
RESIDUAL = "algo=residual", *OFF_POLICY, "algo.search_episodes=0", "algo.drift_steps=null"


def play(env, *chunks):
    """The start, and the steps of one episode that moves along x by these chunks."""
    start = env.reset([0], [Episode("line", 0, "train", 0)]).state["x"][0, 0]
    return start, [env.step([0], np.array([[[x, 0] for x in chunk]], np.float32)) for chunk in chunks]


def returns(folder, stage):
    return np.mean([row["return"] for row in rows(folder / "episodes.jsonl") if row["stage"] == stage])


@pytest.mark.parametrize(
    "sim",
    [PaidLineConfig(), PaidLineConfig(workers=1), PaidLinesConfig(), PaidLinesConfig(together=False)],
    ids=["world", "worker", "batch", "batches of one"],
)
def test_a_step_holds_the_simulators_reward_for_each_action_beside_that_of_success(sim):
    with sim.open() as env:
        start, (first, last) = play(env, [1, 1], [1, 1])
    assert first.env_rewards[0] == pytest.approx([start + 1, start + 2]) and not first.rewards.any()
    assert last.env_rewards[0] == pytest.approx([start + 3, 0]) and last.rewards.tolist() == [[1, 0]]


@pytest.mark.parametrize("chunks", [([1, 1], [1, 1]), ([1, 1, 1],), ([1], [1], [1])])
def test_reaching_the_goal_pays_at_least_what_waiting_beside_it_would(chunks):
    def earned(*chunks, pays_rest=True, wage=0.0):
        with PaidLineConfig(wage=wage).open() as env:
            start, steps = play(OwnRewardEnv(env, pays_rest), *chunks)
        return sum(step.rewards.sum() for step in steps), start

    (reached, start), (waited, _) = earned(*chunks), earned([1, 1, 0, 0, 0, 0])
    assert reached == pytest.approx(3 * start + 6 + 2 * 3 * (start + 2)) and reached > waited
    assert earned(*chunks, pays_rest=False)[0] == pytest.approx(3 * start + 6)
    assert earned(*chunks, wage=-5.0)[0] == pytest.approx(3 * start + 6 - 15), "costs end with the episode"


def test_a_model_pays_for_changes_of_progress_so_that_waiting_and_circling_earn_nothing():
    with LineConfig().open() as env:
        _, steps = play(ModelRewardEnv(env, Distance()), [0], [0.5, -0.5], [1, 1], [1])
    assert [float(step.rewards.sum()) for step in steps] == pytest.approx([0, 0, 2, 1 + 1], abs=1e-6)
    assert [bool(step.success[0]) for step in steps] == [False, False, False, True]


@pytest.mark.parametrize(
    ("value", "message"), [([[1.0]], r"shape \[1, 1\]"), (0.5, r"shape \[\]"), ([np.nan], "finite")]
)
def test_a_model_that_returns_something_else_is_named(value, message):
    class Wrong(RewardModel):
        def rewards(self, step):
            return value

    with LineConfig().open() as env, pytest.raises(vla_rl.RunError, match=f"Wrong.rewards.*{message}"):
        play(ModelRewardEnv(env, Wrong()), [0])


def test_n_step_targets_add_up_dense_rewards_and_a_takeover_is_no_way_out_of_costs():
    episode = replace(numbered_episode(0, 4), rewards=torch.tensor([-1.0, -2.0, -4.0, -8.0]))
    targets = targets_of(episode, 0.5, 2, True)
    assert targets.rewards.tolist() == [-2, -4, -8, -8] and targets.discounts.tolist() == [0.25, 0.25, 0.25, 0.5]
    helped = targets_of(replace(episode, intervened=torch.tensor([False, False, True, True])), 0.5, 2, True)
    assert helped.rewards.tolist() == [-1 + 0.5 * (-2 - 16), -2 - 16, -8, -8] and not helped.discounts[:2].any()
    rescued = replace(numbered_episode(0, 20, True, intervened=range(5, 20)), rewards=-torch.ones(20))
    assert targets_of(rescued, 0.99, 100, True).rewards[0] < -100, "which is the worst that any policy can earn alone"


@pytest.mark.parametrize("chunk", [1, 2])
def test_a_success_pays_twice_what_waiting_is_worth_to_a_critic_that_looks_past_the_step_limit(chunk):
    with PaidLineConfig(scale=0, wage=1, goal=1.5).open() as env:
        _, steps = play(OwnRewardEnv(env, True, lambda: 0.95), *[[1] * chunk] * (2 // chunk))
    assert steps[-1].success[0] and steps[-1].rewards.sum() == pytest.approx(chunk + 2 * chunk / 0.05)


@pytest.mark.slow
def test_a_critic_that_looks_past_the_step_limit_does_not_learn_to_wait_beside_the_goal(tmp_path):
    job = "algo=dsrl", *OFF_POLICY, "algo.iterations=10", "algo.update_ratio=1", "algo.target_rate=0.05"
    vla_rl.train(*TOY, PAID, "sim.wage=1", "sim.goal=1", "reward=env", *job, f"run.dir={tmp_path}")
    last = rows(tmp_path / "metrics.jsonl")[-4:]
    assert np.mean([row["success"] for row in last]) > 0.9 and not last[-1]["returns_to_base"]


class Effort(RewardModel):
    def progress(self, observation):
        return np.where(observation.state["x"][:, 0] == 0, np.nan, 0.0)  # a diverged state is zeroed

    def rewards(self, step):
        return -1.0 * step.steps


@pytest.mark.parametrize("wrap", [lambda env: OwnRewardEnv(env, True), lambda env: ModelRewardEnv(env, Effort())])
def test_breaking_the_physics_costs_as_much_as_playing_on(wrap):
    with PaidLineConfig(scale=0, wage=-1, cliff=-0.5, diverges=True).open() as env:
        rewarded = wrap(env)
        for chunks in ([[0]] * 6, [[0], [0, -1]], [[-1]]):
            assert sum(step.rewards.sum() for step in play(rewarded, *chunks)[1]) == pytest.approx(-6)


def test_a_detector_cannot_accept_an_episode_that_diverged():
    class Always(SuccessDetector):
        def verdicts(self, observation):
            return np.ones(len(observation), bool)

    with PaidLineConfig(cliff=-0.5, diverges=True).open() as env:
        (step,) = play(ClassifiedEnv(env, Always()), [-1])[1]
    assert step.diverged[0] and not step.success[0] and not step.rewards.any()


@pytest.mark.slow
def test_a_policy_with_costs_does_not_learn_to_break_the_physics(tmp_path):
    task = "sim.scale=0.05", "sim.wage=-1", "sim.cliff=-0.7", "sim.diverges=true"
    summary = vla_rl.train(*TOY, *UNREACHABLE, *task, "reward=env", *PPO, f"run.dir={tmp_path}")
    assert not any(row.get("diverged") for row in rows(tmp_path / "episodes.jsonl") if row["stage"] == "after")
    assert summary.after.mean_return > summary.before.mean_return


@pytest.mark.slow
def test_a_reward_that_pays_for_failing_is_blamed_and_not_the_learning_rate(tmp_path, capsys):
    task = PAID, "sim.scale=-1", "sim.wage=-3", "sim.cliff=-0.3", "sim.goal=1.5"
    vla_rl.train(*TOY, *task, "reward=env", *PPO, "val.episodes=30", f"run.dir={tmp_path}")
    said = " ".join(capsys.readouterr().out.split())
    assert "Training did harm" in said and "the reward rose" in said and "Lower algo." not in said


def test_a_misspelt_method_of_a_model_is_refused():
    class Singular(Distance):
        def reward(self, step):
            return step.success

    with LineConfig().open() as env, pytest.raises(vla_rl.InputError, match=r"Singular.reward is never.*rewards"):
        ModelRewardEnv(env, Singular())


def test_the_critics_values_keep_their_meaning_when_a_larger_return_arrives(tmp_path):
    algorithm = start(ResidualConfig(value_head="scalar"), LineConfig().spec(), tmp_path)
    learner = algorithm.updater.schedule.learner
    learner.updates, learner.largest_return = 1, 0.5
    inputs = torch.ones(1, learner.network.encoder.size), torch.ones(1, learner.network.choices)
    before = 0.5 * learner.critics(*inputs)
    learner.widen_scale(50.0)
    learner.widen_scale(2.0)
    assert learner.largest_return == 50
    for critics in (learner.critics, learner.targets):
        torch.testing.assert_close(50 * critics(*inputs), before)


def test_grpo_leaves_out_groups_whose_returns_differ_only_by_rounding(tmp_path):
    job = "reward._target_=tests.rewards.dense.RoundTripConfig", *GRPO, "algo.iterations=1", "algo.sampling_rounds=1"
    vla_rl.train(*TOY, *UNREACHABLE, *job, f"run.dir={tmp_path}")
    assert rows(tmp_path / "metrics.jsonl")[0]["groups_kept"] == 0


@pytest.mark.parametrize(
    "job",
    [
        ("reward=env", *PPO),
        (DISTANCE, *PPO),
        ("reward=env", *GRPO),
        pytest.param(("reward=env", *RESIDUAL), marks=pytest.mark.slow),
        pytest.param((DISTANCE, "algo=dsrl", *OFF_POLICY), marks=pytest.mark.slow),
    ],
    ids=["ppo", "ppo with a model", "grpo", "residual", "dsrl with a model"],
)
def test_it_learns_a_task_that_has_only_a_dense_reward(tmp_path, job):
    summary = vla_rl.train(*TOY, *UNREACHABLE, *job, f"run.dir={tmp_path}")
    assert summary.before.success == summary.after.success == 0
    assert summary.after.mean_return == pytest.approx(returns(tmp_path, "after"))
    assert summary.after.mean_return > summary.before.mean_return + 3


@pytest.mark.parametrize("job", [PPO, RESIDUAL], ids=["ppo", "residual"])
@pytest.mark.slow
def test_the_rewards_unit_changes_nothing_and_a_resumed_run_is_the_same(tmp_path, job):
    def train(name, *more):
        vla_rl.train(*TOY, *UNREACHABLE, "reward=env", *job, f"run.dir={tmp_path / name}", *more)
        return rows(tmp_path / name / "metrics.jsonl")

    whole, scaled = train("whole"), train("scaled", "sim.scale=1024")
    assert [row["reward"] for row in scaled] == pytest.approx([1024 * row["reward"] for row in whole], rel=1e-4)
    train("parts", "algo.iterations=4")
    vla_rl.train(f"run.dir={tmp_path / 'parts'}", "run.resume=true", "algo.iterations=8")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_a_run_that_lowers_the_return_keeps_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr("vla_rl.algorithms.PPOConfig.advantages", lambda self, rollout, estimates: -estimates)
    vla_rl.train(*TOY, *UNREACHABLE, "reward=env", *PPO, f"run.dir={tmp_path}")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert rows(tmp_path / "metrics.jsonl")[-1]["val_return"] < summary["start_val_return"] - 3
    assert summary["kept_start"] and returns(tmp_path, "after") == returns(tmp_path, "before")


def test_a_model_labels_demonstrations_as_it_labels_episodes(tmp_path):
    data = vla_rl.collect(PAID, "data.episodes_per_task=1", f"data.path={tmp_path / 'data'}")
    job = *TOY, PAID, "algo=residual", "algo.iterations=1", f"data.path={data}"
    vla_rl.train(*job, DISTANCE, f"run.dir={tmp_path / 'run'}")
    stored = Experience.read(tmp_path / "run/replay/demonstrations/00000000.safetensors")
    assert stored.rewards.tolist() == pytest.approx([1, 1, 1 + 1], abs=1e-6), "the last move also succeeds"


def test_demonstrations_without_the_simulators_rewards_are_refused_for_reward_env(tmp_path):
    data = vla_rl.collect(*ARGUMENTS, "sim.goal=0.9", "data.episodes_per_task=1", f"data.path={tmp_path / 'data'}")
    with pytest.raises(vla_rl.InputError, match="holds none of the simulator's rewards"):
        vla_rl.train(*TOY, PAID, "algo=residual", "reward=env", f"data.path={data}", f"run.dir={tmp_path / 'run'}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sim._target_=tests.toy_sims.LineConfig",), "gives none"),
        ((PAID, "algo=residual", "algo.value_head=hl_gauss"), "scalar or null"),
        ((PAID, "algo=grpo", "algo.min_group_success=0"), "not success alone"),
    ],
)
def test_what_cannot_learn_from_it_is_refused_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(vla_rl.InputError, match=message):
        vla_rl.train(*TOY, "reward=env", *arguments, f"run.dir={tmp_path / 'run'}")
    assert not list(tmp_path.iterdir())
