"""A run's `report.html` and `tables/`, built from its folder's files alone."""

import io
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import median

import yaml

from vla_rl.contracts import Task
from vla_rl.evaluation.statistics import Score, score
from vla_rl.reports import learning, provenance
from vla_rl.reports.board import Board, tabulate
from vla_rl.reports.charts import Chart, Point, Series, chart
from vla_rl.reports.learning import learning_curve
from vla_rl.reports.page import write_page
from vla_rl.reports.provenance import public_text, public_values
from vla_rl.reports.results import Played, Results, Suite, read_results
from vla_rl.reports.tables import side_title, table_files
from vla_rl.runs.folder import RunFolder

MOST_BYTES = 15 * 10**6  # base64 adds a third, which leaves 5 of the page's 25 MB for the rest
MOST_VIDEOS = 48  # a browser refuses to create many more players
_POSTER_SIZE = (320, 320)


@dataclass(frozen=True)
class Film:
    suite: Suite
    task: Task
    played: Played
    path: Path

    def poster(self) -> bytes | None:
        """The first frame as JPEG, for print and for a video that has not started. None if the file is damaged."""
        import av  # a run without videos needs none

        try:
            with av.open(str(self.path.absolute())) as container:
                picture = next(container.decode(video=0)).to_image()
        except (av.FFmpegError, IndexError, StopIteration):
            return None
        picture.thumbnail(_POSTER_SIZE)
        picture.save(buffer := io.BytesIO(), "JPEG")
        return buffer.getvalue()


def choose_films(results: Results) -> tuple[dict[str, list[Film]], int]:
    """Those that fit, by heading, and the number left out. Outcomes, stages and suites take turns."""
    films = _films(results)
    queues: dict[tuple[int, str, bool], list[Film]] = defaultdict(list)
    for film in films:
        queues[results.suites.index(film.suite), film.played.stage, film.played.success].append(film)
    turns = {(turn, *key): film for key, queue in queues.items() for turn, film in enumerate(queue)}

    chosen: set[Path] = set()
    room = MOST_BYTES
    for _, film in sorted(turns.items()):
        if (size := film.path.stat().st_size) <= room and len(chosen) < MOST_VIDEOS:
            chosen.add(film.path)
            room -= size
    shown = defaultdict(list)
    for film in sorted(films, key=lambda film: (results.stages.index(film.played.stage), film.played.success)):
        if film.path in chosen:
            shown[_heading(film.played)].append(film)
    return dict(shown), len(films) - len(chosen)


def _films(results: Results) -> list[Film]:
    tasks = {(*suite.key, task.index): (suite, task) for suite in results.suites for task in suite.tasks}
    files = set(results.folder.videos.glob("*.mp4"))
    return [
        Film(*tasks[played.suite, played.shift, played.task], played, path)
        for played in results.episodes
        if played.stage in results.stages and (path := results.folder.video(vars(played))) in files
    ]


def _heading(played: Played) -> str:
    if played.stage == "eval":
        return "Successes" if played.success else "Failures"
    return f"{played.stage.capitalize()} training"


@dataclass(frozen=True)
class Lengths:
    """Of one stage in one suite."""

    stage: str
    median_success: float | None
    timed_out: int
    failed_early: int


def lengths(results: Results) -> list[tuple[Chart, list[Lengths]]]:
    """For each suite, the share of episodes solved within each number of actions, and how the others ended."""
    found = []
    for suite in results.suites:
        series, counts = [], []
        for stage in results.stages:
            if played := [e for e in results.episodes if (e.suite, e.shift) == suite.key and e.stage == stage]:
                label = side_title(stage) * (len(results.stages) > 1)
                tone = "main" if stage == results.stages[-1] else "quiet"
                series.append(Series(label, _solved_within(played, suite), tone, stairs=True))
                counts.append(_count(label, played, suite))
        if drawn := chart(suite.title, "", "Actions", series, share=True):
            found.append((drawn, counts))
    return found


def _solved_within(played: list[Played], suite: Suite) -> list[Point]:
    end = max(*(task.max_steps for task in suite.tasks), *(each.steps for each in played))
    solved = Counter(each.steps for each in played if each.success)
    steps = sorted({0, *solved, end})
    return list(zip(steps, (count / len(played) for count in accumulate(solved[n] for n in steps)), strict=True))


def _count(stage: str, played: list[Played], suite: Suite) -> Lengths:
    limits = {task.index: task.max_steps for task in suite.tasks}
    solved = [each.steps for each in played if each.success]
    timed_out = sum(not each.success and each.steps >= limits[each.task] for each in played)
    return Lengths(stage, median(solved) if solved else None, timed_out, len(played) - len(solved) - timed_out)


def write_report(folder: RunFolder) -> None:
    results = read_results(folder)
    summary, metrics = provenance.public_summary(results), results.metrics
    board = tabulate(results.suites, {stage: [results.outcomes(stage)] for stage in results.stages})
    films, left_out = choose_films(results)
    write_page(
        folder,
        "run.html",
        _files(results, board),
        summary=summary,
        subject=_subject(results),
        algorithm=provenance.algorithm(results),
        split="/".join(sorted({each.split for each in results.episodes})),
        board=board,
        headlines=_headlines(results, board),
        overlap=provenance.overlap(results),
        played_alike=len(results.stages) > 1 and provenance.played_alike(results),
        films=films,
        left_out=left_out,
        lengths=lengths(results),
        losses=[row for row in metrics if "loss" in row],
        curves=learning.curves(results),
        health=learning.health(results),
        skipped=sum(row.get("skipped_steps", 0) for row in metrics),
        phases=learning.phases(results),
        facts=provenance.facts(results),
        settings=yaml.safe_dump(public_values(results.settings), sort_keys=False, allow_unicode=True),
    )


def _subject(results: Results) -> str:
    names = list(dict.fromkeys(suite.name for suite in results.suites))
    suites = results.suites[0].title if len(results.suites) == 1 else ", ".join(names)
    simulators = ", ".join(dict.fromkeys(suite.simulator for suite in results.suites))
    return f"{simulators} / {suites if len(names) <= 3 else f'{len(names)} suites'}"


def _headlines(results: Results, board: Board) -> list[tuple[str, Score]]:
    """A score for each stage. Where shifts are mixed, for each shift: their mean would describe no condition."""
    shifts = dict.fromkeys(line.suite.shift for line in board.suites if line.suite)
    if len(shifts) > 1 and len(board.sides) == 1:
        return [
            (
                f"{shift.capitalize()} shift" if shift else "No shift",
                score(e.success for e in results.episodes if e.shift == shift),
            )
            for shift in shifts
        ]
    return list(zip(map(side_title, board.sides), board.total.scores, strict=True)) if board.total else []


def _files(results: Results, board: Board) -> dict[str, str]:
    summary, overlap, files = provenance.public_summary(results), provenance.overlap(results), {}
    if board.total:
        notes = [
            "Brackets hold 95% Wilson intervals" + ", and Tango's for a change" * (len(board.sides) > 1) + ".",
            *([] if overlap == "none" else [f"Overlap with training: {overlap}."]),
            *summary.get("caveats", ()),
        ]
        protocols = [_protocol(suite, results) for suite in results.suites]
        facts = {"policy": summary["policy"], "overlap": overlap, "protocols": protocols}
        files = table_files(board, notes, facts | {"environment": results.environment})
    if any("success" in row for row in results.metrics):
        files["learning_curve.svg"] = learning_curve(results.metrics, summary.get("start_val")).decode()
    return files


def _protocol(suite: Suite, results: Results) -> dict[str, object]:
    stated = {key: public_text(str(value), results.settings) for key, value in suite.protocol.items()}
    return {"simulator": suite.simulator, "name": suite.name, "shift": suite.shift, "protocol": stated}
