"""OGPO on the toy line, whose best policy goes right as fast as it may."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.off_policy.test_takeovers import RESCUED
from tests.off_policy.toys import COUNTING, FLOW, LINE, interrupt_after, numbered_episode, start
from tests.runs.toy_runs import assert_same_run, rows
from tests.toy_sims import LineConfig
from tests.toys import Position
from vla_rl.algorithms import OGPOConfig
from vla_rl.algorithms.off_policy.critics import Critics
from vla_rl.algorithms.off_policy.replay import Experience, Replay, ReplayBuffers
from vla_rl.algorithms.off_policy.window import ContextWindow
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl.distributed.group import SINGLE_RANK, LearnerGroup
from vla_rl.training.loop import run_iteration
from vla_rl.training.settings import TrainSettings

QUICK = "algo=ogpo device=cpu eval.videos=0 eval.episodes=20 val.episodes=10 val.every=3 algo.episodes=16"
QUICK += " algo.hidden=32 algo.batch_size=32 algo.warmup_actions=150 algo.critic_only_updates=100 algo.update_ratio=0.5"
QUICK += " algo.minibatch=32 algo.learning_rate=0.01"
# With one slot, no batch depends on which episodes an interruption left to play. The window holds 107 of the steps.
JOB = f"{QUICK} {LINE} {FLOW} sim.slots=1 algo.max_actions=800 algo.window_gib=4e-7"


def train(folder, arguments):
    return vla_rl.train(*arguments.split(), f"run.dir={folder}")


def evaluate(folder, policy, *arguments):
    short = LINE, "device=cpu", "eval.videos=0", "eval.episodes=20"
    return vla_rl.eval(f"policy.path={policy}", *short, f"run.dir={folder}", *arguments)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), JOB)


@pytest.mark.slow
def test_it_learns_within_its_budget_and_the_result_is_the_policys_own_checkpoint(finished, tmp_path):
    assert finished.before.success < 0.3 and finished.after.success > 0.9 and 800 - 16 * 6 < finished.env_steps <= 800
    mean = load_file(finished.dir / "policy" / "toy.safetensors")["mean"]
    assert (mean[:2, 0] > 0.6).all() and (mean[2] == 0.3).all() and (mean[:, 2] == 0.3).all()  # the executed ones
    again = evaluate(tmp_path, finished.dir / "policy", FLOW)
    after = [row | {"stage": "eval"} for row in rows(finished.dir / "episodes.jsonl") if row["stage"] == "after"]
    assert rows(again.dir / "episodes.jsonl") == after
    assert (
        len({json.loads((each.dir / "summary.json").read_text())["policy"]["hash"] for each in (again, finished)}) == 1
    )


@pytest.mark.slow
def test_the_critics_alone_improve_a_policy_by_choosing_among_its_chunks(tmp_path):
    job = f"{QUICK} {LINE} {FLOW} algo.max_actions=600 algo.learning_rate=1e-9 val.episodes=0"
    policy = train(tmp_path / "run", job).dir / "policy"
    plain = evaluate(tmp_path / "plain", policy, FLOW)
    one, many = (evaluate(tmp_path / str(count), policy, f"policy.best_of={count}") for count in (1, 16))
    assert rows(one.dir / "episodes.jsonl") == rows(plain.dir / "episodes.jsonl")
    assert plain.eval.success < 0.3 and many.eval.success > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [20, 85])
def test_an_interruption_loses_no_finished_episode_and_changes_nothing(finished, tmp_path, monkeypatch, episodes):
    stored = interrupt_after(episodes, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, JOB)
    train(tmp_path, "run.resume=true")
    assert sorted(stored) == list(range(16 * len(rows(tmp_path / "metrics.jsonl"))))
    assert_same_run(tmp_path, finished.dir)


@pytest.mark.slow
def test_contexts_stay_within_their_window_while_the_critics_keep_every_step(finished):
    last, replay = rows(finished.dir / "metrics.jsonl")[-1], finished.dir / "replay" / "episodes"
    assert 107 - 3 < last["window_steps"] <= 107 < last["replay_steps"] / 3
    assert not (replay / "contexts" / "00000000.safetensors").exists() and (replay / "00000000.safetensors").exists()


@pytest.mark.slow
def test_it_learns_beside_a_rescuer_and_from_demonstrations(tmp_path):
    data = vla_rl.collect(RESCUED, "sim.slow=-2", f"data.path={tmp_path / 'data'}", "data.episodes_per_task=3")
    job = f"{QUICK} {RESCUED} {FLOW} policy.mean=0.15 algo.max_actions=1000 data.path={data}"
    summary = train(tmp_path / "run", job)
    assert summary.before.success < 0.4 and summary.after.success > 0.9
    first, *_, last = rows(summary.dir / "metrics.jsonl")
    assert first["intervened"] > 0.3 and last.get("intervened", 0) < 0.1 and last["window_steps"] > last["replay_steps"]


@pytest.mark.slow
def test_it_learns_from_the_failures_and_successes_that_another_run_recorded(tmp_path):
    train(
        tmp_path / "ppo",
        f"{LINE} {FLOW} algo.iterations=1 algo.episodes=96 val.episodes=0 eval.episodes=1 run.record_gib=1",
    )
    job = f"{QUICK} {LINE} {FLOW} algo.iterations=1 algo.episodes=2 algo.warmup_actions=0 algo.groups_per_step=200"
    summary = train(tmp_path / "run", f"{job} algo.critic_only_updates=300 data.path={tmp_path / 'ppo'}")
    assert summary.env_steps <= 12 and summary.after.success > summary.before.success + 0.3


def test_the_actions_after_an_episodes_end_do_not_tell_the_critics_that_it_ended(tmp_path):
    sim = LineConfig(goal=-0.5, cliff=-0.5)  # the first action ends it, one way or the other
    with sim.open() as env:
        run_iteration(algorithm := start(OGPOConfig(episodes=1), sim.spec(), tmp_path), env, 0)
    episode = Experience.read(algorithm.buffers.online.path(0))
    assert episode.actions == 1 and not episode.executed[0, 1].any()
    assert episode.choices[0, :2].equal(episode.executed[0, 0]) and episode.choices[0, 2:].all()


def test_the_critics_see_the_time_left_and_the_step_limit_ends_an_episode_for_good(tmp_path):
    sim = LineConfig(goal=100)
    with sim.open() as env:
        run_iteration(algorithm := start(OGPOConfig(episodes=1), sim.spec(), tmp_path), env, 0)
    episode = Experience.read(algorithm.buffers.online.path(0))
    assert episode.seen.vector[:, -1].tolist() == pytest.approx([1, 2 / 3, 1 / 3, 0])
    assert episode.terminated and not episode.success


def window_of(folder, lengths, capacity, ranks=SINGLE_RANK):
    buffers = ReplayBuffers(OGPOConfig(replay_steps=100), folder, learns_from_people=True)
    for number, steps in enumerate(lengths):
        episode = numbered_episode(number, steps)
        buffers.online.store(number, replace(episode, contexts=Position(10 * episode.seen.vector[:-1])))
        buffers.online.admit()
    return ContextWindow(buffers, Position(torch.zeros(0, 2)), capacity, ranks)


def test_the_window_draws_every_step_of_its_newest_episodes_alike_with_its_own_context(tmp_path):
    (window := window_of(tmp_path, [2, 3, 1, 4], capacity=7)).catch_up()
    places = window.draw(2000, torch.Generator().manual_seed(0))
    found, counts = places[:, 1:].unique(dim=0, return_counts=True)
    assert found.tolist() == [[2, 0], [3, 0], [3, 1], [3, 2], [3, 3]] and (counts - 400).abs().max() < 60
    assert window.features(places).equal(places[:, 1:].float()) and window.contexts(places).x.equal(
        10.0 * places[:, 1:]
    )


def test_ranks_draw_the_same_steps_and_hold_each_once_and_a_lost_context_is_left_out(tmp_path):
    windows = [window_of(tmp_path, [2, 3, 1, 4], 20, LearnerGroup(rank, 2)) for rank in range(2)]
    (tmp_path / "episodes" / "contexts" / "00000001.safetensors").write_bytes(b"cut")
    for window in windows:
        window.catch_up()
    first, second = (window.draw(100, torch.Generator().manual_seed(0)) for window in windows)
    assert first.equal(second) and set(first[:, 1].tolist()) == {0, 2, 3}
    assert (windows[0].holds(first) ^ windows[1].holds(first)).all()


def test_lookahead_learns_what_an_action_does_from_steps_that_earn_nothing():
    torch.manual_seed(0)
    critics = Critics(2, 2, 32, None, lookahead=1)
    optimizer = torch.optim.Adam(critics.parameters(), 0.01)
    for _ in range(200):
        x, action = torch.randn(2, 64, 1)
        changes = (0.5 * action).where(torch.rand(64, 1) < 0.7, torch.nan)
        critics.loss(x, action, torch.zeros(64), changes).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert critics.dynamics(torch.tensor([[0.3, 1.0], [0.3, -1.0]]))[:, 0].tolist() == pytest.approx(
        [0.5, -0.5], abs=0.08
    )
    again = Critics.like(critics.state_dict())
    again.load_state_dict(critics.state_dict())
    assert again(x, action).equal(critics(x, action))


def test_replay_gives_no_change_of_features_where_a_person_overruled_the_choice(tmp_path):
    replay = Replay(tmp_path, 20, 0.9, 2, on_disk=False)
    episode = numbered_episode(7, 4, success=True, intervened=(2,))
    replay.store(0, replace(episode, proposed=-episode.choices))
    replay.admit()
    change = replay.newest(4).change
    assert change[0].tolist() == [0.0, 1.0] and change[2:].isnan().all()


def test_only_its_learning_rate_follows_a_policys_tuning_for_ppo():
    algo = load_settings(TrainSettings, ["policy=pi0", "algo=ogpo"]).algo
    assert algo == OGPOConfig(learning_rate=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (COUNTING, "counting with its sampler is neither. algo=residual takes any policy"),
        (f"{FLOW} sampler=flow_noise", "under sampler=flow_sde"),
        (f"{FLOW} sampler.stochastic=one", "explores otherwise"),
        (f"{FLOW} algo.group_size=5", "even"),
        (f"{FLOW} algo.encoder=trained", "the policy's features"),
        (f"{FLOW} algo.window_gib=1e-8", "the contexts of two episodes"),
        (f"{FLOW} algo.replay_on_disk=true", "would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", f"algo=ogpo {LINE} {arguments}")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        "mini",
        "mini_diffusion",
        *(pytest.param(name, marks=pytest.mark.lerobot) for name in ("pi0_tiny", "diffusion_tiny", "smolvla_tiny")),
    ],
)
def test_each_family_trains_chooses_and_exports(tmp_path, policy):
    sim = "sim.suite=reach sim.tasks=0 sim.workers=0 sim.max_steps=4 device=cpu eval.episodes=1 eval.videos=0"
    job = f"{sim} policy={policy} algo=ogpo algo.iterations=2 algo.episodes=2 algo.warmup_actions=0 val.episodes=0"
    folder = train(tmp_path / "run", f"{job} algo.critic_only_updates=4 algo.minibatch=4 algo.group_size=2").dir
    assert all(row["grad_norm"] > 0 and row["kl"] < 1 for row in rows(folder / "metrics.jsonl"))
    exported = vla_rl.export(f"policy.path={folder / 'policy'}", f"run.dir={tmp_path / 'exported'}")
    loaded = [vla_rl.load_policy(each, sim={"workers": 0}) for each in (folder / "policy", exported)]
    loaded += [vla_rl.load_policy(folder / "policy", f"policy.best_of={n}", sim={"workers": 0}) for n in (1, 8)]
    with vla_rl.make_env(loaded[0]) as env:
        observation = env.reset()[0]
    own, as_exported, one, best = (each.infer(observation)["actions"] for each in loaded)
    np.testing.assert_allclose(as_exported, own, atol=1e-5)
    assert (one == own).all() and best.shape == own.shape and np.isfinite(best).all()
    with pytest.raises(InputError, match=r"policy\.best_of needs critics, and .*exported has none"):
        vla_rl.load_policy(exported, "policy.best_of=8")
