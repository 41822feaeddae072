"""A run says "held out" only where that is known, and counts the episodes whose simulation diverged."""

import json

import pytest

import vla_rl
from tests.evaluation.worlds import FLAWED
from tests.off_policy.toys import COUNTING, FLOW, LINE

pytestmark = pytest.mark.slow
BRIEF = "eval.episodes=5", "eval.videos=0"
LEARNING = "algo.iterations=1", "algo.episodes=4", "val.episodes=1"


def summary(run):
    return json.loads((run.dir / "summary.json").read_text())


@pytest.mark.parametrize(
    ("flaw", "expected", "said"),
    [
        ("sim.starts=null", "none", "held-out start states"),
        ("sim.starts=1", "some", "begin with the very observations"),
        ("sim.starts=30", "some", "begin with the very observations"),
        ("sim.flaw=one test start", "unknown", "has few start states"),
        ("sim.flaw=ignores its seed", "unknown", "need not have started alike"),
    ],
)
def test_the_first_observations_decide_whether_starts_are_held_out(tmp_path, flaw, expected, said):
    trained = vla_rl.train(*FLAWED, *BRIEF, *LEARNING, flaw, f"run.dir={tmp_path / 'train'}")
    recorded = trained.dir / "policy" / "vla_rl_env.json"
    values = json.loads(recorded.read_text())
    values["start_states"]["unrecorded"] = []  # as if the toy policy had begun from random weights
    recorded.write_text(json.dumps(values))
    given = *FLAWED, FLOW, *BRIEF, flaw, f"policy.path={recorded.parent}"
    scored = vla_rl.eval(*given, f"run.dir={tmp_path / 'eval'}")
    assert summary(scored)["overlap"] == expected
    assert summary(trained)["overlap"] == ("unknown" if expected == "none" else expected)
    assert said in (trained.dir / "report.html").read_text() + (scored.dir / "report.html").read_text()
    assert ("have seeds of their own" in (scored.dir / "report.html").read_text()) == (expected == "none")


def test_a_black_box_refuses_the_settings_of_a_sampler(tmp_path):
    with pytest.raises(vla_rl.InputError, match="sampler would have no effect, since counting chooses"):
        vla_rl.eval(LINE, COUNTING, "sampler=tokens", f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_diverged_episodes_are_counted_in_the_output_the_summary_and_the_report(tmp_path, capsys):
    scored = vla_rl.eval(*FLAWED, *BRIEF, "sim.flaw=diverges", f"run.dir={tmp_path / 'eval'}")
    said = "The simulation diverged in 4 of the 10 episodes"
    assert summary(scored)["diverged"] == 4
    assert said in capsys.readouterr().out and said in (scored.dir / "report.html").read_text()
    trained = vla_rl.train(*FLAWED, *BRIEF, *LEARNING, "sim.flaw=diverges", f"run.dir={tmp_path / 'train'}")
    assert f"{said} after training" in (trained.dir / "report.html").read_text()
