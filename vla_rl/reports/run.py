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
from vla_rl.reports import provenance
from vla_rl.reports.charts import Chart, Point, Series, chart
from vla_rl.reports.learning import MetricCharts
from vla_rl.reports.page import write_page
from vla_rl.reports.provenance import public_text, public_values
from vla_rl.reports.results import EpisodeRecord, RunResults, RunStage, SuiteRecord, read_results
from vla_rl.reports.scores import ScoreTable, tabulate
from vla_rl.reports.tables import side_title, table_files
from vla_rl.runs.folder import RunFolder

MOST_BYTES = 15 * 10**6  # base64 adds a third, which leaves 5 of the page's 25 MB for the rest
MOST_VIDEOS = 48  # a browser refuses to create many more players
_POSTER_SIZE = (320, 320)


def write_report(folder: RunFolder) -> None:
    """Write `report.html` and `tables/` into a run's folder. Raises `InputError` if its files are damaged."""
    results = read_results(folder)
    summary, metrics = provenance.public_summary(results), results.metrics
    table = tabulate(results.suites, {stage: [RunStage(stage, results, stage)] for stage in results.stages})
    videos, left_out = fit_videos(results)
    charts = MetricCharts(results)
    other_charts, uncharted = charts.others()
    files = _table_files(results, table)
    if figure := charts.figure():
        files["learning_curve.svg"] = figure
    write_page(
        folder,
        "run.html",
        files,
        summary=summary,
        subject=_subject(results),
        algorithm=provenance.algorithm(results),
        split="/".join(sorted({each.split for each in results.episodes})),
        table=table,
        headlines=_headlines(results, table),
        overlap=provenance.overlap(results),
        played_alike=len(results.stages) > 1 and provenance.played_alike(results),
        videos=videos,
        left_out=left_out,
        lengths=_length_charts(results),
        reward_source=provenance.reward_source(results),
        any_success=any(each.success for each in results.episodes),
        rewards=charts.rewards(),
        losses=charts.losses(),
        curves=charts.curves(),
        health=charts.health(),
        other_charts=other_charts,
        uncharted=uncharted,
        skipped=sum(row.get("skipped_steps", 0) for row in metrics),
        phases=charts.phases(),
        facts=provenance.facts(results),
        settings=yaml.safe_dump(public_values(results.settings), sort_keys=False, allow_unicode=True),
    )


def _subject(results: RunResults) -> str:
    """Name the simulators and suites, for the page's title."""
    names = list(dict.fromkeys(suite.name for suite in results.suites))
    suites = results.suites[0].title if len(results.suites) == 1 else ", ".join(names)
    simulators = ", ".join(dict.fromkeys(suite.simulator for suite in results.suites))
    return f"{simulators} / {suites if len(names) <= 3 else f'{len(names)} suites'}"


def _headlines(results: RunResults, table: ScoreTable) -> list[tuple[str, Score]]:
    """Return a score for each stage or, where shifts are mixed, for each shift: their mean describes no condition."""
    shifts = dict.fromkeys(row.suite.shift for row in table.suites if row.suite)
    if len(shifts) > 1 and len(table.sides) == 1:
        return [
            (
                f"{shift.capitalize()} shift" if shift else "No shift",
                score(e.success for e in results.episodes if e.shift == shift),
            )
            for shift in shifts
        ]
    return list(zip(map(side_title, table.sides), table.total.scores, strict=True)) if table.total else []


def _table_files(results: RunResults, table: ScoreTable) -> dict[str, str]:
    if table.total is None:
        return {}
    summary, overlap = provenance.public_summary(results), provenance.overlap(results)
    for_change = ", and Tango's for a change" if len(table.sides) > 1 else ""
    notes = [f"Brackets hold 95% Wilson intervals{for_change}."]
    if overlap != "none":
        notes.append(f"Overlap with training: {overlap}.")
    protocols = [_protocol(suite, results) for suite in results.suites]
    facts = {"policy": summary["policy"], "overlap": overlap, "protocols": protocols}
    return table_files(table, notes + summary["caveats"], facts | {"environment": results.environment})


def _protocol(suite: SuiteRecord, results: RunResults) -> dict[str, object]:
    stated = {key: public_text(str(value), results.settings) for key, value in suite.protocol.items()}
    return {"simulator": suite.simulator, "name": suite.name, "shift": suite.shift, "protocol": stated}


@dataclass(frozen=True)
class EpisodeVideo:
    suite: SuiteRecord
    task: Task
    episode: EpisodeRecord
    path: Path

    def poster(self) -> bytes | None:
        """Return the first frame as JPEG, for print and for a video that has not started. None if it is damaged."""
        import av  # a run without videos needs none

        try:
            with av.open(str(self.path.absolute())) as container:
                picture = next(container.decode(video=0)).to_image()
        except (av.FFmpegError, IndexError, StopIteration):
            return None
        picture.thumbnail(_POSTER_SIZE)
        picture.save(buffer := io.BytesIO(), "JPEG")
        return buffer.getvalue()


def fit_videos(results: RunResults) -> tuple[dict[str, list[EpisodeVideo]], int]:
    """Return the videos that fit the page, by heading, and how many do not. Outcomes, stages and suites take turns."""
    videos = _videos(results)
    queues: dict[tuple[int, str, bool], list[EpisodeVideo]] = defaultdict(list)
    for video in videos:
        queues[results.suites.index(video.suite), video.episode.stage, video.episode.success].append(video)
    turns = {(turn, *key): video for key, queue in queues.items() for turn, video in enumerate(queue)}

    chosen: set[Path] = set()
    room = MOST_BYTES
    for _, video in sorted(turns.items()):
        if (size := video.path.stat().st_size) <= room and len(chosen) < MOST_VIDEOS:
            chosen.add(video.path)
            room -= size
    shown = defaultdict(list)
    for video in sorted(videos, key=lambda video: (results.stages.index(video.episode.stage), video.episode.success)):
        if video.path in chosen:
            shown[_heading(video.episode)].append(video)
    return dict(shown), len(videos) - len(chosen)


def _videos(results: RunResults) -> list[EpisodeVideo]:
    tasks = {(*suite.key, task.index): (suite, task) for suite in results.suites for task in suite.tasks}
    files = set(results.folder.videos.glob("*.mp4"))
    return [
        EpisodeVideo(*tasks[played.suite, played.shift, played.task], played, path)
        for played in results.episodes
        if played.stage in results.stages and (path := results.folder.video(vars(played))) in files
    ]


def _heading(played: EpisodeRecord) -> str:
    if played.stage == "eval":
        return "Successes" if played.success else "Failures"
    return f"{played.stage.capitalize()} training"


@dataclass(frozen=True)
class LengthCounts:
    """How the episodes of one stage ended in one suite. `median_success` counts actions."""

    stage: str
    median_success: float | None
    timed_out: int
    failed_early: int


def _length_charts(results: RunResults) -> list[tuple[Chart, list[LengthCounts]]]:
    """For each suite, chart the share of episodes solved within each number of actions, and count the others."""
    found = []
    for suite in results.suites:
        series, counts = [], []
        for stage in results.stages:
            if played := [e for e in results.episodes if (e.suite, e.shift) == suite.key and e.stage == stage]:
                label = side_title(stage) if len(results.stages) > 1 else ""
                tone = "main" if stage == results.stages[-1] else "quiet"
                series.append(Series(label, _solved_within(played, suite), tone, stairs=True))
                counts.append(_count(label, played, suite))
        if drawn := chart(suite.title, "", "Actions", series, share=True):
            found.append((drawn, counts))
    return found


def _solved_within(played: list[EpisodeRecord], suite: SuiteRecord) -> list[Point]:
    end = max(*(task.max_steps for task in suite.tasks), *(each.steps for each in played))
    solved = Counter(each.steps for each in played if each.success)
    steps = sorted({0, *solved, end})
    return list(zip(steps, (count / len(played) for count in accumulate(solved[n] for n in steps)), strict=True))


def _count(stage: str, played: list[EpisodeRecord], suite: SuiteRecord) -> LengthCounts:
    limits = {task.index: task.max_steps for task in suite.tasks}
    solved = [each.steps for each in played if each.success]
    timed_out = sum(not each.success and each.steps >= limits[each.task] for each in played)
    return LengthCounts(stage, median(solved) if solved else None, timed_out, len(played) - len(solved) - timed_out)
