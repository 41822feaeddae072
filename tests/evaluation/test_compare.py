import html
import random
from pathlib import Path

import pytest

import vla_rl
from tests.evaluation.made_up import AWKWARD, results, suite, write_run
from tests.toys import ARGUMENTS
from vla_rl.cli.main import main


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, *suites, **facts):
    return write_run(Path(name), *suites, **facts)


def page(found):
    return html.unescape((found.dir / "report.html").read_text())


def test_episodes_pair_by_identity_and_only_shared_ones_count(capsys):
    run("a", suite("s", "0000000011", "1100"), suite("only", "1"))
    second = run("b", suite("s", "111111111000", "1100"))
    lines = second.episodes.read_text().splitlines(keepends=True)
    second.episodes.write_text("".join(random.Random(0).sample(lines, len(lines))))
    found = vla_rl.compare("runs=[a,b]")
    (change,) = found.differences
    assert [(each.success, each.episodes) for each in found.scores] == [(4 / 14, 14), (11 / 14, 14)]
    assert (change.gained, change.lost, change.difference) == (8, 1, 0.5) and change.p == pytest.approx(2 * 10 / 2**9)
    said = capsys.readouterr().out
    assert "B is better than A" in said and "Only 14 of the 15 episodes of a" in said and "of the 16" in page(found)


def test_tasks_that_got_worse_are_listed_worst_first_with_holms_correction(capsys):
    run("a", suite("s", "1111111100", "1111111111", "0000000000", instructions=AWKWARD[:2]))
    run("b", suite("s", "1111111000", "0000000011", "1111111110", instructions=AWKWARD[:2]))
    found = vla_rl.compare("runs=[a,b]")
    assert [task["B_p_holm"] for task in results(found.dir)["tasks"]] == pytest.approx([1, 2 * 2 / 2**8, 3 * 2 / 2**9])
    listed = page(found).split("Tasks that got worse")[1].split("By task")[0]
    for text in (capsys.readouterr().out, listed):
        assert text.index(AWKWARD[1]) < text.index(AWKWARD[0]) and "do task 2" not in text
    assert listed.count('number bad"') == 1 and "<script" not in (found.dir / "report.html").read_text()


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"renderer": "fast"}, "renderer is 'not stated' in a and 'fast' in b"),
        ({"limit": 40}, "step limit is '20' in a and '40' in b"),
        ({"instructions": ["do task 0", "else"]}, "instruction of task 1 is 'do task 1' in a and 'else' in b"),
    ],
)
def test_a_suite_with_another_protocol_is_flagged_and_left_out_of_the_total(other, said):
    run("a", suite("alike", "10"), suite("unlike", "11", "11"))
    run("b", suite("alike", "11", train_states="official test states"), suite("unlike", "00", "00", **other))
    found = vla_rl.compare("runs=[a,b]")
    assert found.flags == (f"In unlike, the {said}.",) and said in page(found)
    assert (found.scores[1].episodes, found.differences[0].difference) == (2, 0.5)
    assert [each["protocols_differ"] for each in results(found.dir)["suites"]] == [False, True]
    assert "unlike (protocols differ)" in (found.dir / "tables" / "suites.tex").read_text()


@pytest.mark.parametrize("settings", [{"eval": {"shuffle_instructions": True}}, {"reward": {"path": "judge"}}])
def test_without_a_suite_played_alike_there_is_no_total_and_no_verdict(settings, capsys):
    run("a", suite("s", "0" * 20))
    run("b", suite("s", "1" * 20), settings=settings)
    found = vla_rl.compare("runs=[a,b]")
    assert found.scores == found.differences == () and len(found.flags) == 1
    assert "better" not in capsys.readouterr().out + page(found) and results(found.dir)["total"] is None


def test_seeds_aggregate_and_their_spread_widens_the_interval():
    for name, wins in {"a": 40, "s1": 59, "s2": 60, "s3": 61, "w1": 30, "w2": 60, "w3": 90}.items():
        run(name, suite("s", "1" * wins + "0" * (100 - wins)))
    found = vla_rl.compare("runs=[a,[s1,s2,s3],[w1,w2,w3]]")
    steady, wild = found.differences
    assert [each.success for each in found.scores] == pytest.approx([0.4, 0.6, 0.6]) and found.scores[1].episodes == 300
    assert steady.ci95[0] > 0.1 and wild.ci95[0] < 0 and steady.p is None
    assert "B is better than A" in page(found) and "C is better" not in page(found)
    alone = vla_rl.compare("runs=[[w1,w2,w3]]")
    assert alone.scores == found.scores[2:] and alone.differences == ()


def test_folders_keep_their_names_whatever_they_look_like():
    names = ["010", "no", "2026-01-02", "mes essais/été", "x:after", "a,b"]
    for name in names:
        run(name, suite("s", "10"))
    found = vla_rl.compare("runs=[010,no, 2026-01-02,mes essais/été,x:after,'a,b']", "run.dir=à part")
    assert [side[0]["name"] for side in results(Path("à part"))["runs"].values()] == names and len(found.scores) == 6


def test_real_runs_compare_by_stage():
    small = (*ARGUMENTS, "eval.episodes=10", "eval.videos=0")
    learning = ("algo.iterations=4", "algo.episodes=32", "algo.learning_rate=0.03", "algo.critic_warmup=1")
    trained = vla_rl.train(*small, *learning, "val.episodes=0", "run.dir=trained")
    vla_rl.eval(*small, "run.dir=start")
    found = vla_rl.compare("runs=[start,trained:before,trained]")
    assert found.scores == (trained.before, trained.before, trained.after) and not found.flags
    assert found.differences[0].gained == found.differences[0].lost == 0 < found.differences[1].gained
    start, before, after = (side[0] for side in results(found.dir)["runs"].values())
    assert start["hash"] == before["hash"] != after["hash"]


def test_the_runs_caveats_reach_the_output_the_page_and_the_tables(capsys):
    run("a", suite("s", "10"), caveats=["A dry run.", "Fast frames."])
    run("b", suite("s", "11"), caveats=["Fast frames."])
    found = vla_rl.compare("runs=[a,b]")
    tables = [(found.dir / "tables" / name).read_text().replace("\\:", ":") for name in ("suites.md", "tasks.tex")]
    for text in (capsys.readouterr().out, page(found), *tables):
        assert text.count("A: A dry run.") == text.count("A, B: Fast frames.") == 1


def test_a_checkpoint_that_is_listed_twice_among_the_seeds_is_noted(capsys):
    for name, weights in {"a": "one", "b": "two", "c": "one"}.items():
        run(name, suite("s", "10"), policy={"label": "toy", "chunk": 2, "hash": weights})
    vla_rl.compare("runs=[[a,b]]")
    assert "same weights" not in capsys.readouterr().out
    vla_rl.compare("runs=[[a,b,c]]")
    assert "a and c have the same weights" in capsys.readouterr().out


def test_pairs_that_need_not_start_alike_are_noted():
    for name in "ab":
        run(name, suite("seeded", "10"), suite("loose", "10", start_states="not seeded"))
    text = page(vla_rl.compare("runs=[a,b]"))
    assert text.count("start states of loose are not seeded") == 1 and "start states of seeded" not in text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "No runs are named"),
        (["rusn=[a,b]"], "Did you mean 'runs'"),
        (["runs=[a,b]", "run.dri=x"], "Did you mean 'run.dir'"),
        (["runs=[a,", "b]"], "quotes around an argument that has spaces"),
        *(
            ([f"runs={text}"], "not a list of folders")
            for text in ("a", "[]", "[a,[]]", "[a,b", "[[[a]],b]", "[{a: b}]")
        ),
        (["runs=[a]"], "names one run"),
        ([f"runs=[{'a,' * 27}]"], "at most 26"),
        (["runs=[a,nowhere]"], "not a folder"),
        (["runs=[a,.]"], "no finished run"),
        (["runs=[a,sft]"], "evaluated no episode"),
        (["runs=[a,stopped]"], "stopped:before"),
        (["runs=[a,b:evl]"], "Did you mean 'eval'"),
        (["runs=[a,shifted]"], "no episode in common: a played the test split of s (tasks 0); shifted played"),
        (["runs=[[a,./a],b]"], "are one run"),
        (["runs=[[a,b]]"], "not averaged as seeds. In s, the step limit is '20' in a and '30' in b"),
        (["runs=[a,b]", "run.dir=a"], "nothing is ever overwritten"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(arguments, said, capsys):
    run("a", suite("s", "10"))
    run("b", suite("s", "10", limit=30))
    run("sft", suite("s", ""))
    run("stopped", suite("s", {"before": "10"}))
    run("shifted", suite("s", "10", shift="vision"))
    assert main(["compare", *arguments]) == 2
    assert said in capsys.readouterr().err and not Path("runs").exists()


PADS = {"_target_": "pads.PadsConfig", "suite": "s", "radius": 0.2, "workers": 0, "slots": 8, "kwargs": {"size": 1}}


@pytest.mark.parametrize(
    ("group", "change", "said"),
    [
        ("sim", {"radius": 0.6}, "sim.radius is '0.2' in a and '0.6' in b"),
        ("sim", {"_target_": "easy.Pads"}, "sim._target_ is 'pads.PadsConfig' in a and 'easy.Pads' in b"),
        ("sim", {"suite": "easy:s"}, "sim.suite is 's' in a and 'easy:s' in b"),
        ("sim", {"suite": ["other", "easy:s"]}, "sim.suite is 's' in a and 'easy:s' in b"),
        ("sim", {"kwargs": {"size": 1, "help": True}}, "sim.kwargs.help is 'not stated' in a and 'true' in b"),
        ("robot", {"radius": 0.6}, "robot.radius is '0.2' in a and '0.6' in b"),
    ],
)
def test_a_side_in_another_environment_is_flagged_and_not_called_better(group, change, said, capsys):
    run("a", suite("s", "0" * 20), settings={group: PADS})
    run("b", suite("s", "1" * 20), settings={group: PADS | change})
    found = vla_rl.compare("runs=[a,b]")
    assert found.flags == (f"In s, {said}.",) and found.differences == ()
    assert said in (out := " ".join(capsys.readouterr().out.split())) and "better" not in out + page(found)


def test_sizes_chosen_tasks_and_keys_of_another_release_are_no_other_environment():
    run("a", suite("s", "0" * 20), settings={"sim": PADS})
    sizes = {"workers": 4, "slots": 2, "suite": ["s", "t"], "tasks": [0], "added_later": None}
    run("b", suite("s", "1" * 20), settings={"sim": PADS | sizes})
    assert vla_rl.compare("runs=[a,b]").differences[0].difference == 1


@pytest.mark.parametrize(
    ("outcomes", "sampler", "flagged"), [("1" * 20, 0.5, True), ("1" + "0" * 19, 0.5, False), ("1" * 20, 0.1, False)]
)
def test_one_policy_that_scores_differently_is_flagged_unless_it_is_sampled_otherwise(outcomes, sampler, flagged):
    policy = {"label": "toy", "chunk": 2, "hash": "same"}
    run("a", suite("s", "0" * 20), policy=policy, settings={"sampler": {"noise": 0.5}, "policy": {"path": "x"}})
    run("b", suite("s", outcomes), policy=policy, settings={"sampler": {"noise": sampler}, "policy": {"path": "y"}})
    found = vla_rl.compare("runs=[a,b]")
    assert ("have the same weights and settings" in "".join(found.flags)) == flagged == (not found.differences)


def test_real_runs_in_an_easier_world_are_flagged():
    for name, goal in (("a", 2.5), ("b", 0.5)):
        vla_rl.eval(*ARGUMENTS, "eval.episodes=10", "eval.videos=0", f"sim.goal={goal}", f"run.dir={name}")
    assert vla_rl.compare("runs=[a,b]").flags == ("In line, sim.goal is '2.5' in a and '0.5' in b.",)


def test_shifts_that_repeat_each_other_add_no_evidence():
    shifts = [None, "vision", "language", "layout"]
    for name, outcomes in {"a": "1100000000", "b": "1111110000", "c": "1111100000"}.items():
        run(name, *(suite("s", outcomes, shift=shift) for shift in shifts))
        run(f"{name}1", suite("s", outcomes))
    for runs, single in {"[a,b]": "[a1,b1]", "[a,[b,c]]": "[a1,[b1,c1]]"}.items():
        many, one = vla_rl.compare(f"runs={runs}"), vla_rl.compare(f"runs={single}")
        for ours, theirs in zip(many.scores + many.differences, one.scores + one.differences, strict=True):
            assert ours.ci95 == pytest.approx(theirs.ci95)
        assert many.differences[0].p == one.differences[0].p
