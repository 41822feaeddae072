import json

import pytest

import vla_rl
from tests.rewards.made import beyond
from tests.runs.test_training import rows
from tests.toys import ARGUMENTS
from vla_rl.contracts import InputError

JOB = (*ARGUMENTS, "algo.iterations=1", "algo.episodes=20", "eval.episodes=10", "eval.videos=0", "val.episodes=5")


@pytest.fixture
def lenient(tmp_path):
    """It accepts x > 0.3, which nearly every episode passes. The simulator wants 2.5, and few get there."""
    beyond(0.3).save(tmp_path / "lenient")
    return f"reward.path={tmp_path / 'lenient'}"


@pytest.mark.parametrize("algo", ["ppo", "residual"])
def test_the_classifier_rewards_exploration_and_the_simulator_still_scores(lenient, tmp_path, algo):
    summary = vla_rl.train(*JOB, lenient, f"algo={algo}", f"run.dir={tmp_path / 'run'}")
    (row,) = rows(summary.dir / "metrics.jsonl")
    assert row["success"] > 0.9 and summary.before.success < 0.4
    assert row["reward_true_positives"] + row["reward_false_positives"] == round(20 * row["success"])


def test_it_can_also_be_the_judge_and_the_report_then_says_so(lenient, tmp_path):
    trained = vla_rl.train(*JOB, lenient, "reward.evaluates=true", f"run.dir={tmp_path / 'run'}")
    scored = vla_rl.eval(*ARGUMENTS, lenient, "eval.episodes=10", "eval.videos=0", f"run.dir={tmp_path / 'eval'}")
    assert trained.before == scored.eval and scored.eval.success > 0.9
    for each in (trained, scored):
        assert "classifier's verdict" in " ".join(json.loads((each.dir / "summary.json").read_text())["caveats"])


def test_a_resumed_run_finds_its_classifier_moved_and_refuses_another(lenient, tmp_path):
    vla_rl.train(*JOB, lenient, f"run.dir={tmp_path / 'run'}")
    resume = ("run.resume=true", "algo.iterations=2", f"run.dir={tmp_path / 'run'}")
    moved = (tmp_path / "lenient").rename(tmp_path / "moved")
    beyond(1.0).save(tmp_path / "lenient")
    for other in ((), ("reward.path=null",)):
        with pytest.raises(InputError, match="was trained with another reward"):
            vla_rl.train(*resume, *other)
    assert len(rows(vla_rl.train(*resume, f"reward.path={moved}").dir / "metrics.jsonl")) == 2


@pytest.mark.parametrize(("beyond_x", "warned"), [(0.3, True), (2.5, False)])
def test_a_run_says_when_most_rewards_are_undeserved(tmp_path, beyond_x, warned):
    beyond(beyond_x).save(tmp_path / "classifier")
    job = (*JOB, f"reward.path={tmp_path / 'classifier'}", "policy.mean=0.6", "algo.episodes=80")
    summary = vla_rl.train(*job, f"run.dir={tmp_path / 'run'}")
    assert rows(summary.dir / "metrics.jsonl")[0]["success"] > 50 / 80
    assert ("learn to fool it" in (summary.dir / "report.html").read_text()) == warned
