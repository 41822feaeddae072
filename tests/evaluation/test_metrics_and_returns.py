"""Reports of runs with a user's own metrics, iterations without episodes, and rewards other than success."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import vla_rl
from tests.evaluation.made_up import AWKWARD, results, suite, write_run
from tests.evaluation.test_report import csv_rows, report, table, words
from vla_rl import InputError
from vla_rl.evaluation.statistics import Mean, mean_return
from vla_rl.reports.comparison import pair_runs
from vla_rl.reports.formatting import describe_mean
from vla_rl.reports.learning import MOST_OTHER_CHARTS
from vla_rl.reports.results import read_run_stage

PPO = {"algo": {"_target_": "vla_rl.algorithms.PPOConfig"}}
BOTH = {"before": "10", "after": "11"}


def online(number, **more):
    return {"iteration": number, "env_steps": 100 * number, "episodes": 4, "success": 0.5, "reward": 0.5, **more}


def offline(number, **more):
    return {"iteration": number, "env_steps": 0, "episodes": 0, "update_s": 1.0, "wall_s": 9.0, **more}


def charts(folder):
    """Each chart's x label and the points of its lines, in percent of its box, by title."""
    found = re.findall(r'(?s)aria-label="([^"]*) against ([^"]*)">(.*?)</figure>', folder.report.read_text())
    return {title: (axis, re.findall(r'points="([^"]*)"', body)) for title, axis, body in found}


def with_returns(described_and_rows, returns):
    described, rows = described_and_rows
    return described, [
        row | ({} if each is None else {"return": each}) for row, each in zip(rows, returns, strict=True)
    ]


def test_a_users_metric_is_charted_under_its_name_wherever_it_is_logged(tmp_path):
    metrics = [online(1, mine=1.0, note="text"), online(2, loss=3.0, mine=None), online(4, mine=2.0, hold_s=1.0)]
    found = charts(report(tmp_path, suite("a", BOTH), metrics=metrics, settings=PPO))
    assert list(found) == ["Success", "a", "mine", "loss", "hold_s"]
    assert found["mine"] == ("actions spent on learning", ["25.0,50.0 100.0,0.0"])


def test_a_metrics_name_stays_text(tmp_path):
    folder = report(tmp_path, suite("a", BOTH), metrics=[online(1, **{AWKWARD[0]: 1.0})])
    assert AWKWARD[0] in words(folder) and "<script" not in folder.report.read_text()


def test_metrics_that_get_no_chart_are_named(tmp_path):
    many = {f"m{number}": number for number in range(MOST_OTHER_CHARTS + 2)}
    folder = report(tmp_path, suite("a", BOTH), metrics=[online(1, broken=float("nan"), **many)])
    assert sum(title in many for title in charts(folder)) == MOST_OTHER_CHARTS
    assert f"finite value: broken , m{MOST_OTHER_CHARTS} , m{MOST_OTHER_CHARTS + 1} ." in words(folder)


@pytest.mark.parametrize(
    ("last", "lines"),
    [(offline(4, td=2.0), ["0.0,75.0 100.0,50.0"]), (online(4, td=2.0), ["100.0,50.0", "0.0,75.0 50.0,50.0"])],
    ids=["offline", "mixed"],
)
def test_iterations_without_episodes_are_plotted_against_iterations(tmp_path, last, lines):
    metrics = [offline(1, td=1.0), offline(2, val_success=0.5), last]
    folder = report(tmp_path, suite("a", BOTH), metrics=metrics, settings=PPO, start_val=0.25)
    found = charts(folder)
    assert found["td"] == ("iterations", ["25.0,50.0 100.0,0.0"]) and "Reward" not in found
    assert found["Success"] == ("iterations", lines)
    assert "Iterations" in table(folder, "learning_curve.svg")
    assert vla_rl.compare(f"runs=[{folder.path}:before,{folder.path}]", f"run.dir={tmp_path}/c").scores[1].success == 1


def test_an_offline_run_without_validation_has_its_metrics_and_no_curve(tmp_path):
    facts = {"iterations": 1, "kept_iteration": 1, "start_val": None}
    folder = report(tmp_path, suite("a", BOTH), metrics=[offline(1, td=1.0)], settings=PPO, **facts)
    assert list(charts(folder)) == ["a", "td"] and "that of iteration 1, the last" in words(folder)
    assert not (folder.tables / "learning_curve.svg").exists()


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        ({"path": None}, "success alone."),
        ({"_target_": "vla_rl.rewards.RewardConfig", "path": "judge"}, "success alone, as a classifier judges it."),
        ({"_target_": "vla_rl.rewards.EnvRewardConfig"}, "the environment's own reward (reward=env)."),
        ({"_target_": "mine.Progress"}, "the reward that mine.Progress defines."),
    ],
)
def test_the_page_says_which_reward_was_learnt_from(tmp_path, reward, said):
    assert f"It learnt from {said}" in words(report(tmp_path, suite("a", BOTH), settings=PPO | {"reward": reward}))


def test_a_task_without_success_shows_the_return_that_was_gained(tmp_path):
    before = np.array([-900.0, -700.0, -500.0, -300.0])
    after = before + np.array([90, 110, 95, 105])
    tasks = with_returns(suite("a", {"before": "0000", "after": "0000"}), [*before, *after])
    metrics = [online(n, success=0.0, reward=-700.0 + 50 * n, val_return=-500.0) for n in (1, 2)]
    folder = report(tmp_path, tasks, metrics=metrics, settings=PPO, start_val=0.0, start_val_return=-600.0)
    total, paired = results(folder.path)["total"], stats.ttest_rel(after, before).confidence_interval()
    alone = stats.ttest_1samp(after, 0).confidence_interval()
    for record in (total, csv_rows(folder, "tasks.csv")[0]):
        assert [float(record[f"after_return{end}"]) for end in ("", "_low", "_high")] == pytest.approx([-500, *alone])
        change = [float(record[f"after_return_difference{end}"]) for end in ("", "_low", "_high")]
        assert change == pytest.approx([100, *paired])
    text = words(folder)
    assert re.search(r"After 0.0%.*Return before −600.*Return after −500.*Change in return \+100 95% CI \+85 to", text)
    assert "No evaluated episode succeeded" in text and "mean reward went from -650 to -600" in text
    assert list(charts(folder))[:3] == ["Reward", "Return on val", "Success"]
    assert charts(folder)["Return on val"][1][0].startswith("0.0,100.0 ")
    assert ElementTree.fromstring(table(folder, "learning_curve.svg")).tag.endswith("svg")


def test_only_episodes_with_a_return_in_every_stage_are_averaged(tmp_path):
    tasks = suite("a", {"before": "0", "after": "1"}, {"before": "00", "after": "11"})
    folder = report(tmp_path, with_returns(tasks, [None, 50, 1, None, 3, 70]))
    total = results(folder.path)["total"]
    assert (total["before_return"], total["after_return"], total["after_return_low"]) == (1, 3, None)
    assert [row["after_return"] for row in csv_rows(folder, "tasks.csv")] == ["", "3.0"]
    assert "mean of 1 episode " in words(folder)


def test_a_return_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(InputError, match="return is not a finite number in line 2"):
        report(tmp_path, with_returns(suite("a", "10"), [1.0, "2"]))


def test_compare_shows_returns_only_where_every_side_has_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, returns in {"a": [1, 2, 3], "b": [3, 4.5, 4.5], "c": [None] * 3}.items():
        write_run(tmp_path / name, with_returns(suite("s", "000"), returns))
    both, lacking = vla_rl.compare("runs=[a,b]").dir, vla_rl.compare("runs=[a,c]").dir
    assert "B earns a higher return than A" in (both / "report.html").read_text()
    assert results(both)["total"]["B_return_difference"] == 2 and "A_return" not in results(lacking)["total"]
    assert "the episodes of c have none" in (lacking / "report.html").read_text()
    lines = pair_runs({"A": [read_run_stage("a")], "B": [read_run_stage("b")]}).describe_returns()
    assert lines[2].startswith("Return of B - A: +2.00 (95% interval +0.76 to +3.24)")  # 2 ± 4.303 × 0.5 / √3


def test_a_side_that_a_users_detector_judged_is_flagged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a", suite("s", "00"))
    write_run(tmp_path / "b", suite("s", "11"), settings={"reward": {"_target_": "mine.Judge", "path": None}})
    (flag,) = vla_rl.compare("runs=[a,b]").flags
    assert "judge of success is 'the environment' in a and 'mine.Judge' in b" in flag


def test_shifts_that_repeat_a_start_do_not_narrow_a_returns_interval():
    returns, tasks = np.array([[1.0, 4.0, 2.0]]), np.zeros(3, int)
    once, twice = (mean_return(np.tile(returns, n), tasks, np.tile(np.arange(3), n)) for n in (1, 2))
    assert twice.ci95 == pytest.approx(once.ci95)


@pytest.mark.parametrize("episodes", [40, 1200])
def test_over_seeds_a_returns_interval_covers_the_seeds_and_the_episodes(episodes):
    tasks, clusters, levels = np.zeros(episodes, int), np.arange(episodes), np.array([[10.0], [20.0], [30.0]])
    by_seed = mean_return(np.tile(levels, episodes), tasks, clusters)
    assert by_seed.ci95 == pytest.approx(stats.ttest_1samp(levels[:, 0], 0).confidence_interval(), abs=1.5)
    noise = np.random.default_rng(0).normal(0, 0.01, episodes)
    low, high = mean_return(np.tile(noise, (3, 1)), tasks, clusters).ci95
    assert high - low == pytest.approx(2 * 1.96 * stats.sem(noise), rel=0.05)


@pytest.mark.parametrize(
    ("mean", "text"),
    [
        (Mean(-1234.56, 9, (-1300.0, -1169.1)), "-1,235 (95% interval -1,300 to -1,169)"),
        (Mean(0.01234, 9, (0.01, 0.01468)), "0.0123 (95% interval 0.0100 to 0.0147)"),
        (Mean(500.0, 9, (499.9, 500.1)), "500.00 (95% interval 499.90 to 500.10)"),
        (Mean(0.0, 1, None), "0.00 (95% interval none)"),
    ],
)
def test_a_return_is_rounded_to_suit_its_size_and_its_interval(mean, text):
    assert describe_mean(mean) == text


def test_harm_is_marked_by_the_summarys_flag(tmp_path):
    for harmed in (True, False):
        assert (
            "made the policy worse" in words(report(tmp_path / str(harmed), suite("a", BOTH), harmed=harmed))
        ) == harmed
