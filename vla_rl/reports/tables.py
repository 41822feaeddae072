"""A board as JSON, CSV, Markdown and LaTeX. The first two hold fractions, and the others percentages."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from vla_rl.reports import wording
from vla_rl.reports.board import Board, Line
from vla_rl.reports.wording import encodable, for_latex, for_markdown, for_spreadsheet, one_line
from vla_rl.storage import FORMAT_VERSION

Record = dict[str, Any]

_TITLES = {"before": "Before", "after": "After", "eval": "Success"}
_ROWS_ON_A_PAGE = 30
_MATHS = {"−": "$-$", "–": "--", "< ": "$<$\\,", "%": "\\%"}


def side_title(side: str) -> str:
    return _TITLES.get(side, side)


def difference_title(board: Board, number: int) -> str:
    return "Change" if board.sides[0] in _TITLES else f"{board.sides[number + 1]} − {board.sides[0]}"


def total_title(board: Board) -> str:
    return "All played alike" if any(line.flagged for line in board.suites) else "All"


def suite_lines(board: Board) -> list[Line]:
    """With the total, unless it would repeat the one suite that it counts."""
    counted = sum(not line.flagged for line in board.suites)
    return [*board.suites, *([board.total] if board.total and counted > 1 else [])]


def table_files(board: Board, notes: Sequence[str], facts: Mapping[str, Any]) -> dict[str, str]:
    """Each file's content by its name. `notes` go with the tables that people read, and `facts` into the JSON."""
    files = {}
    for name, lines in {"suites": suite_lines(board), "tasks": list(board.tasks)}.items():
        files[f"{name}.csv"] = _csv([_record(board, line) for line in lines])
        files[f"{name}.md"] = _markdown(board, lines, notes)
        files[f"{name}.tex"] = _latex(board, lines, notes)
    values = {
        "format_version": FORMAT_VERSION,
        "total": board.total and _record(board, board.total),
        "suites": [_record(board, line) for line in board.suites],
        "tasks": [_record(board, line) for line in board.tasks],
        "notes": list(notes),
        **facts,
    }
    files["results.json"] = json.dumps(values, indent=2) + "\n"
    return {name: encodable(text) for name, text in files.items()}


def _record(board: Board, line: Line) -> Record:
    """The total has no suite."""
    record: Record = {"suite": line.suite and line.suite.name, "shift": line.suite and line.suite.shift}
    if line.task:
        record |= {"task": line.task.index, "name": line.task.name, "instruction": line.task.instruction}
    record["episodes"] = line.episodes
    for side, score in zip(board.sides, line.scores, strict=True):
        values = {"success": score.success, "low": score.ci95[0], "high": score.ci95[1]}
        record |= {f"{side}_{name}": value for name, value in values.items()}
    for side, each in zip(board.sides[1:], line.differences, strict=True):
        change = {"difference": each.difference, "difference_low": each.ci95[0], "difference_high": each.ci95[1]}
        test = {"gained": each.gained, "lost": each.lost, "p_holm" if line.task else "p": each.p}
        record |= {f"{side}_{name}": value for name, value in (change | test).items()}
    return record if board.sides[0] in _TITLES else record | {"protocols_differ": line.flagged}


def _csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(records[0])
    for record in records:
        writer.writerow(for_spreadsheet(each) if isinstance(each, str) else each for each in record.values())
    # Without the mark, Excel reads UTF-8 as its local code page.
    return text.getvalue() if text.getvalue().isascii() else f"\ufeff{text.getvalue()}"


def _grid(
    board: Board, lines: Sequence[Line], text: Callable[[str], str], figure: Callable[[str], str]
) -> tuple[list[list[str]], int]:
    """The headings and rows, and how many columns come before the figures."""
    rows = []
    for line in lines:
        names = {
            "Suite": (line.suite.title if line.suite else total_title(board)) + " (protocols differ)" * line.flagged
        }
        names |= {"Task": str(line.task.index), "Instruction": line.task.instruction} if line.task else {}
        figures = dict(_figures(board, line))
        rows.append([*map(text, names.values()), *map(figure, figures.values())])
    return [[*names, *map(figure, figures)], *rows], len(names)


def _figures(board: Board, line: Line) -> Iterator[tuple[str, str]]:
    yield "Episodes", str(line.episodes)
    for side, score in zip(board.sides, line.scores, strict=True):
        yield f"{side_title(side)}, %", f"{wording.percent(score.success)} ({wording.interval(score)})"
    for number, each in enumerate(line.differences):
        yield difference_title(board, number), f"{wording.points(each.difference)} ({wording.interval(each)})"
        if each.p is not None:
            which = f" of {board.sides[number + 1]}" * (len(line.differences) > 1)
            yield f"p{which}{' (Holm)' * bool(line.task)}", wording.p_value(each.p)


def _markdown(board: Board, lines: Sequence[Line], notes: Sequence[str]) -> str:
    (headings, *rows), names = _grid(board, lines, for_markdown, str)
    rule = ["---"] * names + ["--:"] * (len(headings) - names)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))
    return "\n\n".join([table, *(f"Note: {for_markdown(note)}" for note in notes)]) + "\n"


def _latex(board: Board, lines: Sequence[Line], notes: Sequence[str]) -> str:
    (headings, *rows), names = _grid(board, lines, for_latex, _latex_figure)
    kind = "tabular" if len(rows) <= _ROWS_ON_A_PAGE else "longtable"
    figures, crowded = "r" * (len(headings) - names), len(board.sides) > 1
    if lines[0].task:
        columns = f"rp{{{0.25 if crowded else 0.55}\\linewidth}}{figures}"
        headings, body = headings[1:], list(_under_suites(rows))
    else:
        columns, body = f"l{figures}", [_latex_row(row) for row in rows]
        body[-1:-1] = [r"\midrule"] * (lines[-1].suite is None)
    parts = [
        f"% Needs \\usepackage{{booktabs{',longtable' * (kind == 'longtable')}}}.",
        *(f"% {one_line(note)}" for note in notes),
        *[r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}"] * crowded,
        *(f"\\begin{{{kind}}}{{{columns}}}", r"\toprule", _latex_row(headings), r"\midrule"),
        *[r"\endhead"] * (kind == "longtable"),
        *(*body, r"\bottomrule", f"\\end{{{kind}}}"),
        *[r"\endgroup"] * crowded,
    ]
    return "\n".join(parts) + "\n"


def _under_suites(rows: Sequence[list[str]]) -> Iterator[str]:
    """Paper is narrow, so a suite's name heads its tasks instead of taking a column."""
    for suite, tasks in groupby(rows, key=lambda row: row[0]):
        yield _latex_row([f"\\multicolumn{{{len(rows[0]) - 1}}}{{l}}{{\\textbf{{{suite}}}}}"])
        yield from (_latex_row([index, f"\\raggedright {told}", *rest]) for _, index, told, *rest in tasks)


def _latex_row(cells: Sequence[str]) -> str:
    return f"{' & '.join(cells)} \\\\"


def _latex_figure(text: str) -> str:
    for sign, command in _MATHS.items():
        text = text.replace(sign, command)
    return text
