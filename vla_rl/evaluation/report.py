"""A run's `report.html` and `tables/`, built from its folder's files alone."""

import yaml

from vla_rl.evaluation.board import Board, tabulate
from vla_rl.evaluation.reporting import learning, provenance
from vla_rl.evaluation.reporting.figure import learning_curve
from vla_rl.evaluation.reporting.films import choose_films
from vla_rl.evaluation.reporting.lengths import lengths
from vla_rl.evaluation.reporting.page import write_page
from vla_rl.evaluation.reporting.private import public_text, public_values
from vla_rl.evaluation.reporting.tables import side_title, table_files
from vla_rl.evaluation.results import Results, Suite, read_results
from vla_rl.evaluation.statistics import Score, score
from vla_rl.runs.folder import RunFolder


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
