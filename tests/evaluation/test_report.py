import base64
import csv
import html
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from pylatexenc.latex2text import LatexNodes2Text, MacroTextSpec, get_default_latex_context_db
from scipy.stats import binomtest

from tests.evaluation.made_up import AWKWARD, results, suite, write_run
from vla_rl import InputError
from vla_rl.reports.charts import Series, chart
from vla_rl.reports.run import write_report

ON_ONE_LINE = [" ".join(re.sub(r"[\x00\x1b]", " ", text).split()) for text in AWKWARD]


def report(path, *suites, **facts):
    write_report(folder := write_run(path / "run", *suites, **facts))
    return folder


def words(folder):
    """The page as a reader sees it."""
    page = re.sub(r"(?s)<style>.*</style>|<[^>]+>", " ", folder.report.read_text())
    return " ".join(html.unescape(page).split())


def table(folder, name):
    return (folder.path / "tables" / name).read_text()


def csv_rows(folder, name):
    with (folder.path / "tables" / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    tasks = suite(AWKWARD[3], *["10"] * len(AWKWARD), instructions=AWKWARD, names=AWKWARD, renderer=AWKWARD[0])
    policy = {"label": AWKWARD[0], "chunk": 1, "hash": None}
    return report(tmp_path_factory.mktemp("awkward"), tasks, caveats=AWKWARD, policy=policy)


@pytest.mark.parametrize(("second", "independent"), [("a", 10), ("b", 20)])
def test_a_total_counts_a_start_once_where_its_shifts_end_alike(tmp_path, second, independent):
    folder = report(tmp_path, suite("a", "1110000000"), suite(second, "1110000000", shift="vision"))
    total, expected = results(folder.path)["total"], binomtest(3 * independent // 10, independent)
    assert (total["eval_low"], total["eval_high"]) == pytest.approx(expected.proportion_ci(method="wilson"))


@pytest.mark.parametrize(
    ("before", "protocol", "claimed"), [("10", {}, True), ("1", {}, False), ("10", {"start_states": "loose"}, False)]
)
def test_both_stages_are_said_to_play_the_same_episodes_only_if_they_did(tmp_path, before, protocol, claimed):
    folder = report(tmp_path, suite("a", {"before": before, "after": "11"}, **protocol))
    assert ("Both stages played the same episodes" in words(folder)) == claimed


def test_every_format_gives_each_suite_shift_and_task_its_wilson_interval(tmp_path):
    folder = report(tmp_path, suite("a", "1111111000", "1000000000"), suite("b", "1100000000", shift="vision"))
    found, counts = results(folder.path), [(7, 10), (1, 10), (2, 10), (8, 20), (2, 10), (10, 30)]
    rows = csv_rows(folder, "tasks.csv") + csv_rows(folder, "suites.csv")
    readable = words(folder), table(folder, "tasks.md") + table(folder, "suites.md")
    for record, row, (wins, played) in zip(
        [*found["tasks"], *found["suites"], found["total"]], rows, counts, strict=True
    ):
        low, high = binomtest(wins, played).proportion_ci(method="wilson")
        for each in (record, row):
            figures = [float(each[name]) for name in ("episodes", "eval_success", "eval_low", "eval_high")]
            assert figures == pytest.approx([played, wins / played, low, high])
        rate, span = f"{100 * wins / played:.1f}", f"{100 * low:.1f}–{100 * high:.1f}"
        assert f"{played} {rate} {span}" in readable[0] and f"| {played} | {rate} ({span}) |" in readable[1]
        assert f"{rate} ({span.replace('–', '--')})" in table(folder, "tasks.tex") + table(folder, "suites.tex")
    assert [row["shift"] for row in rows] == ["", "", "vision", "", "vision", ""]
    assert re.search(r"No shift 40.0%.*Vision shift 20.0%.*Success by suite", readable[0])


def test_one_failure_in_thousands_is_not_rounded_away(tmp_path):
    assert "99.97%" in words(report(tmp_path, suite("a", "0" + "1" * 2999)))


def test_the_page_keeps_text_as_text(awkward):
    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img")
            assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))

    Tags().feed(page := awkward.report.read_bytes().decode())
    assert all(text in html.unescape(page) for text in AWKWARD)


def test_json_keeps_text_exactly_and_csv_starts_no_formula(awkward):
    assert [task["instruction"] for task in results(awkward.path)["tasks"]] == AWKWARD
    expected = [f"'{text}" if number in (1, 2, 4) else text for number, text in enumerate(AWKWARD)]
    for column in ("name", "instruction"):
        assert [row[column] for row in csv_rows(awkward, "tasks.csv")] == expected


def test_markdown_renders_text_as_text_in_its_cell(awkward):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table(awkward, "tasks.md"))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts[7:35:5] == ON_ONE_LINE and texts[-6:] == [f"Note: {text}" for text in ON_ONE_LINE]


def test_latex_typesets_text_as_text_in_its_cell(awkward):
    symbols, context = {"textbar": "|", "textless": "<", "textgreater": ">"}, get_default_latex_context_db()
    symbols |= {"textasciigrave": "`", "textasciicircum": "^"}
    context.add_context_category("symbols", [MacroTextSpec(*each) for each in symbols.items()], prepend=True)
    lines = table(awkward, "tasks.tex").replace(r"\texttt{\char34}", '"').split("\n")
    start = lines.index(r"\toprule")
    assert all(line.startswith("%") for line in lines[: start - 1]) and len(lines) == start + 4 + len(AWKWARD) + 3
    cells = [re.split(r"(?<!\\)&", line) for line in lines[start + 4 : -3]]
    assert all(len(row) == 4 for row in cells) and r"\textbf{{[}1{]} 50\% \& \#1" in lines[start + 3]
    assert [LatexNodes2Text(context).latex_to_text(row[1]).strip() for row in cells] == ON_ONE_LINE


def test_bytes_that_are_no_text_do_not_cost_the_report(tmp_path):
    assert "caf? noir" in words(report(tmp_path, suite("a", "1", instructions=["caf\udce9 noir"])))


def test_the_page_carries_its_tables(awkward):
    carried = re.findall(r'download="([^"]+)" href="data:[^,]+,([^"]+)"', awkward.report.read_text())
    files = {path.name: path.read_bytes() for path in (awkward.path / "tables").iterdir()}
    assert {name: base64.b64decode(content) for name, content in carried} == files and len(files) == 7


def test_the_page_states_protocol_versions_and_hash(tmp_path):
    suites = suite("a", "1", renderer="OSMesa", limit=220), suite("b", "0", renderer="OSMesa", limit=520)
    text = words(report(tmp_path, *suites, caveats=["Mind this."]))
    for fact in ("renderer OSMesa step limit 220 a 520 b", "mujoco 3.3.2", "abc123", "hash of run", "Mind this."):
        assert fact in text


@pytest.mark.parametrize(
    ("overlap", "said"), [("none", "held-out start"), ("some", "states overlap with"), ("unknown", "training unknown")]
)
def test_overlap_with_training_stands_above_the_score(tmp_path, overlap, said):
    folder = report(tmp_path, suite("a", "10"), overlap=overlap)
    assert said in words(folder).split("50.0%")[0] and results(folder.path)["overlap"] == overlap
    assert ("Overlap" in table(folder, "suites.tex")) == (overlap != "none")


def test_lengths_tell_time_outs_from_early_failures(tmp_path):
    described, rows = suite("a", "10101000")
    rows[1]["steps"] = 4
    folder = report(tmp_path, (described, rows))
    assert "Median success 3 actions; 4 timed out, 1 failed earlier" in words(folder)
    # Solved after 1, 3 and 5 of 20 actions, an eighth of the episodes each time.
    assert "5.0,100.0 5.0,87.5 15.0,87.5 15.0,75.0 25.0,75.0 25.0,62.5 100.0,62.5" in folder.report.read_text()


@pytest.mark.parametrize(("size", "shown"), [(10**6, 15), (10, 48)])
def test_too_many_videos_leave_failures_and_successes_of_every_suite(tmp_path, size, shown):
    suites = [suite(name, "1" * 24 + "0" * 6) for name in ("a", "b")]
    folder = write_run(tmp_path / "run", *suites)
    folder.videos.mkdir()
    for row in folder.rows(folder.episodes):
        with folder.video(row).open("wb") as file:
            file.truncate(size)
    write_report(folder)
    text = words(folder)
    kinds = re.findall(r"(Failure|Success) after \d+ actions? do task 0 \((.),", text)
    assert len(kinds) == shown and len(set(kinds)) == 4 and f"holds {60 - shown} more" in text
    assert folder.report.stat().st_size < 25e6


@pytest.mark.parametrize(
    ("logged", "titles"),
    [
        ({"kl": 0.01, "explained_variance": -0.5}, ["KL per update", "Explained variance"]),
        ({"groups_kept": 3, "skipped_steps": 2}, ["Groups kept", "was not finite: 4"]),
        ({"value": 1e9, "intervened": 0.2, "value_loss": float("nan")}, ["Critics' target", "Steps by a person"]),
    ],
)
def test_training_shows_the_change_what_was_logged_and_the_time(tmp_path, logged, titles):
    common = {"success": 0.5, "reward": 0.5, "simulate_s": 20.0, "update_s": 5.0, "wall_s": 70.0, **logged}
    metrics = [{"iteration": n, "env_steps": 100 * n, **common} for n in (1, 2)]
    tasks, facts = suite("a", {"before": "1100000000", "after": "1011111110"}), {"iterations": 2, "kept_iteration": 2}
    text = words(report(tmp_path, tasks, metrics=metrics, start_val=None, **facts))
    assert re.search(r"Before 20.0%.*After 80.0%.*\+60.0 points.*7 gained, 1 lost, p = 0.070", text)  # 2 × 9 / 2^8
    assert all(title in text for title in titles) and "Critic's loss" not in text
    assert "Environment 40.0%, 0:00:40 Updates 10.0%, 0:00:10 Start-up and tests 50.0%, 0:00:50" in text


def test_fine_tuning_shows_its_loss_and_no_score(tmp_path):
    metrics = [{"step": 100, "loss": 0.5}, {"step": 150, "loss": 0.125}]
    folder = report(tmp_path, suite("a", ""), metrics=metrics, settings={"sft": {}}, demonstrations=12)
    assert "Final loss 0.125 after 150 steps Demonstrations 12" in words(folder) and "%" not in words(folder)


def test_a_robots_run_shows_its_timing_and_only_the_tasks_it_reached(tmp_path):
    robot = {
        "actions": 90,
        "pauses": 0,
        "restarts": 1,
        "holds": {"stale": 2},
        "answer_ms": 7.5,
        "age_ms": {"wrist": 31},
    }
    text = words(report(tmp_path, suite("a", "10", ""), robot=robot))
    assert "actions waited for 0 episodes played again 1 safety holds stale 2" in text and "wrist, median 31 ms" in text
    assert "do task 1" not in text


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    points = [(n, 8.0 if n == 12_345 else 2.0) for n in range(20_001)]
    drawn = chart("", "", "", [Series("", points)]).series[0].line.split()
    assert len(drawn) <= 600 and {"0.0,75.0", "61.73,0.0", "100.0,75.0"} <= set(drawn)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda lines: lines[:1], "1 of the summary's 2"),
        (lambda lines: lines[:1] * 2, "line 2 repeats"),
        (lambda lines: [line.replace("false", '"no"') for line in lines], "neither true nor false in line 2"),
        (lambda lines: [line.replace('"task": 0', '"task": 5') for line in lines], "does not list"),
        (lambda lines: ["[]\n"], "damaged"),
    ],
)
def test_damaged_episodes_are_refused(tmp_path, damage, said):
    folder = write_run(tmp_path / "run", suite("a", "10"))
    folder.episodes.write_text("".join(damage(folder.episodes.read_text().splitlines(keepends=True))))
    with pytest.raises(InputError, match=f"episodes.jsonl.*{said}"):
        write_report(folder)
