"""A run that made its policy worse says so, and hands back the start unless only `test` shows it."""

import json

import pytest

import vla_rl
from tests.toys import ARGUMENTS
from vla_rl.algorithms import GRPOConfig, PPOConfig, ResidualConfig
from vla_rl.training.harm import Fall, describe_harm, find_fall

pytestmark = pytest.mark.slow
# A first step of Adam moves every weight by the rate, and a cliff lies just behind the start.
RUINOUS = "policy.mean=0.6 algo.learning_rate=50 algo.critic_warmup=2 algo.episodes=48 sim.cliff=-1 eval.episodes=20"


@pytest.fixture(autouse=True)
def learning_the_opposite(monkeypatch):
    monkeypatch.setattr("vla_rl.algorithms.ppo.standardise", lambda advantages, among: among.mean() - advantages)


def train(folder, arguments):
    run = vla_rl.train(*ARGUMENTS, "eval.videos=0", *f"{RUINOUS} {arguments}".split(), f"run.dir={folder}")
    return run, json.loads((folder / "summary.json").read_text())


def explored(*successes, updates_from=1, episodes=48):
    return [
        {"success": success, "episodes": episodes} | ({"policy_loss": 0.0} if number >= updates_from else {})
        for number, success in enumerate(successes, start=1)
    ]


@pytest.mark.parametrize(
    ("arguments", "where"),
    [
        ("algo.iterations=4 val.episodes=20 val.every=2", "on val"),  # the warm-up's iteration ties with the start
        ("algo.iterations=4 val.episodes=20 val.every=5", "on val"),
        ("algo.iterations=4 val.episodes=0", "while exploring"),
        ("algo.iterations=20 val.episodes=0 algo.patience=2", "while exploring"),
    ],
)
def test_a_collapse_is_reported_and_the_start_is_kept(tmp_path, capsys, arguments, where):
    run, summary = train(tmp_path, arguments)
    assert run.after == run.before and summary["policy"]["hash"] == summary["base_hash"]
    assert summary["harmed"] and summary["kept_start"]
    for text in (capsys.readouterr().out, " ".join(summary["caveats"]), (tmp_path / "report.html").read_text()):
        text = " ".join(text.split())
        assert f"Training did harm: success {where} fell" in text and "the starting policy, unchanged" in text
        assert "Lower algo.learning_rate, which is 50." in text
    ruinous = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[2])
    assert ruinous["stopping_kl"] > ruinous["kl"] > 0.2


def test_harm_that_only_test_shows_is_reported_and_chooses_nothing(tmp_path):
    run, summary = train(tmp_path, "algo.iterations=3 val.episodes=0")  # no episode follows its only update
    assert run.after.success < run.before.success and summary["kept_iteration"] == 3 and summary["harmed"]
    assert "since test episodes never choose" in summary["caveats"][-1]


def test_a_resumed_run_without_val_can_still_go_back_to_its_start(tmp_path):
    train(tmp_path, "algo.iterations=3 val.episodes=0")
    resumed = vla_rl.train("run.resume=true", f"run.dir={tmp_path}", "algo.iterations=4")
    assert resumed.after == resumed.before


@pytest.mark.parametrize(
    ("metrics", "algo", "fell"),
    [
        (explored(0.5, 0.1), PPOConfig(), True),
        (explored(0.5, 0.4), PPOConfig(), False),  # chance
        (explored(0.5, 0.1, 0.1, 0.1, 0.6), PPOConfig(), False),  # it has recovered
        (explored(*[0.5] * 8, *[0.375] * 8, updates_from=8), PPOConfig(), True),  # slowly
        (explored(0.5, 0.1, updates_from=2), PPOConfig(), False),  # both are the starting policy's
        (explored(0.5, 0.1), PPOConfig(curriculum="hardest"), False),
        (explored(0.5, 0.125), GRPOConfig(), False),  # six groups are too few
    ],
)
def test_what_counts_as_a_fall_while_exploring(metrics, algo, fell):
    assert (find_fall(metrics, algo, None, None, 0, 1) is not None) == fell


def test_iterations_that_play_different_tasks_show_no_fall():
    easy_then_hard, algo = explored(1.0, 0.25), PPOConfig()
    tasks = 2 * easy_then_hard[0].get("episodes", algo.episodes)  # each iteration has half of them
    assert find_fall(easy_then_hard, algo, None, None, 0, 1) is not None
    assert find_fall(easy_then_hard, algo, None, None, 0, tasks) is None
    assert find_fall(explored(1.0, 0.0, 0.0), algo, None, None, 0, tasks) is not None


def test_a_policy_that_never_changed_did_no_harm():
    assert find_fall(explored(0.9, 0.1, 0.1, updates_from=9), PPOConfig(), None, None, 0, 1) is None


def test_a_gain_on_val_outweighs_noisy_exploration_and_a_tie_does_not():
    falls = [find_fall(explored(0.5, 0.1), PPOConfig(), 0.5, val, 2, 1) for val in (1.0, 0.5)]
    assert falls == [None, Fall("while exploring", 0.5, pytest.approx(0.1))]


def test_an_off_policy_run_is_told_its_own_key():
    assert "Lower algo.actor_learning_rate" in describe_harm(Fall("on val", 0.5, 0.1), 4, False, [], ResidualConfig())
