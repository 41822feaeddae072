"""Writing a `ScoreTable` as JSON and CSV (fractions, and any returns), and as Markdown and LaTeX (percentages)."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from vla_rl.evaluation.statistics import Mean
from vla_rl.reports import formatting
from vla_rl.reports.formatting import encodable, for_latex, for_markdown, for_spreadsheet, one_line
from vla_rl.reports.scores import ScoreRow, ScoreTable
from vla_rl.storage import FORMAT_VERSION

Record = dict[str, Any]

_TITLES = {"before": "Before", "after": "After", "eval": "Success"}
_ROWS_ON_A_PAGE = 30
_MATHS = {"−": "$-$", "–": "--", "< ": "$<$\\,", "%": "\\%"}


def table_files(table: ScoreTable, notes: Sequence[str], facts: Mapping[str, Any]) -> dict[str, str]:
    """Return each file's text by its name. `notes` go below the tables that people read, and `facts` into the JSON."""
    files = {}
    for name, rows in {"suites": suite_rows(table), "tasks": list(table.tasks)}.items():
        files[f"{name}.csv"] = _csv([_record(table, row) for row in rows])
        files[f"{name}.md"] = _markdown(table, rows, notes)
        files[f"{name}.tex"] = _latex(table, rows, notes)
    values = {
        "format_version": FORMAT_VERSION,
        "total": table.total and _record(table, table.total),
        "suites": [_record(table, row) for row in table.suites],
        "tasks": [_record(table, row) for row in table.tasks],
        "notes": list(notes),
        **facts,
    }
    files["results.json"] = json.dumps(values, indent=2) + "\n"
    return {name: encodable(text) for name, text in files.items()}


def side_title(side: str) -> str:
    return _TITLES.get(side, side)


def difference_title(table: ScoreTable, number: int) -> str:
    return "Change" if table.sides[0] in _TITLES else f"{table.sides[number + 1]} − {table.sides[0]}"


def total_title(table: ScoreTable) -> str:
    return "All played alike" if any(row.flagged for row in table.suites) else "All"


def suite_rows(table: ScoreTable) -> list[ScoreRow]:
    """Return the suites' rows and then the total, unless that would repeat the only suite that it counts."""
    counted = sum(not row.flagged for row in table.suites)
    return [*table.suites, *([table.total] if table.total and counted > 1 else [])]


def _record(table: ScoreTable, row: ScoreRow) -> Record:
    """Return a row as it is stored in JSON and CSV. The total has no suite."""
    record: Record = {"suite": row.suite and row.suite.name, "shift": row.suite and row.suite.shift}
    if row.task:
        record |= {"task": row.task.index, "name": row.task.name, "instruction": row.task.instruction}
    record["episodes"] = row.episodes
    for side, score in zip(table.sides, row.scores, strict=True):
        values = {"success": score.success, "low": score.ci95[0], "high": score.ci95[1]}
        record |= {f"{side}_{name}": value for name, value in values.items()}
    for side, each in zip(table.sides[1:], row.differences, strict=True):
        change = {"difference": each.difference, "difference_low": each.ci95[0], "difference_high": each.ci95[1]}
        test = {"gained": each.gained, "lost": each.lost, "p_holm" if row.task else "p": each.p}
        record |= {f"{side}_{name}": value for name, value in (change | test).items()}
    for side, mean in zip(table.sides, row.returns, strict=False):
        record |= _mean_record(f"{side}_return", mean)
    for side, mean in zip(table.sides[1:], row.return_differences, strict=False):
        record |= _mean_record(f"{side}_return_difference", mean)
    return record if table.sides[0] in _TITLES else record | {"protocols_differ": row.flagged}


def _mean_record(name: str, mean: Mean) -> Record:
    low, high = mean.ci95 or (None, None)
    return {name: mean.mean, f"{name}_low": low, f"{name}_high": high}


def _csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    columns = dict.fromkeys(name for record in records for name in record)  # only some may have returns
    writer.writerow(columns)
    for record in records:
        writer.writerow(for_spreadsheet(each) if isinstance(each, str) else each for each in map(record.get, columns))
    # Without the mark, Excel reads UTF-8 as its local code page.
    return text.getvalue() if text.getvalue().isascii() else f"\ufeff{text.getvalue()}"


def _grid(
    table: ScoreTable, rows: Sequence[ScoreRow], text: Callable[[str], str], figure: Callable[[str], str]
) -> tuple[list[list[str]], int]:
    """Return the cells, headings first and escaped by `text` and `figure`, and the number of columns of names."""
    cells = []
    for row in rows:
        title = row.suite.title if row.suite else total_title(table)
        names = {"Suite": f"{title} (protocols differ)" if row.flagged else title}
        if row.task:
            names |= {"Task": str(row.task.index), "Instruction": row.task.instruction}
        figures = dict(_figures(table, row))
        cells.append([*map(text, names.values()), *map(figure, figures.values())])
    return [[*names, *map(figure, figures)], *cells], len(names)


def _figures(table: ScoreTable, row: ScoreRow) -> Iterator[tuple[str, str]]:
    yield "Episodes", str(row.episodes)
    for side, score in zip(table.sides, row.scores, strict=True):
        yield f"{side_title(side)}, %", f"{formatting.percent(score.success)} ({formatting.interval(score)})"
    for number, each in enumerate(row.differences):
        yield difference_title(table, number), f"{formatting.points(each.difference)} ({formatting.interval(each)})"
        if each.p is not None:
            which = f" of {table.sides[number + 1]}" if len(row.differences) > 1 else ""
            yield f"p{which} (Holm)" if row.task else f"p{which}", formatting.p_value(each.p)


def _markdown(table: ScoreTable, rows: Sequence[ScoreRow], notes: Sequence[str]) -> str:
    (headings, *cells), names = _grid(table, rows, for_markdown, str)
    rule = ["---"] * names + ["--:"] * (len(headings) - names)
    grid = "\n".join(f"| {' | '.join(each)} |" for each in (headings, rule, *cells))
    return "\n\n".join([grid, *(f"Note: {for_markdown(note)}" for note in notes)]) + "\n"


def _latex(table: ScoreTable, rows: Sequence[ScoreRow], notes: Sequence[str]) -> str:
    (headings, *cells), names = _grid(table, rows, for_latex, _latex_figure)
    kind = "tabular" if len(cells) <= _ROWS_ON_A_PAGE else "longtable"
    figures, crowded = "r" * (len(headings) - names), len(table.sides) > 1
    if rows[0].task:
        columns = f"rp{{{0.25 if crowded else 0.55}\\linewidth}}{figures}"
        headings, body = headings[1:], list(_under_suites(cells))
    else:
        columns, body = f"l{figures}", [_latex_row(each) for each in cells]
        if rows[-1].suite is None:  # the total
            body.insert(-1, r"\midrule")
    parts = [f"\\begin{{{kind}}}{{{columns}}}", r"\toprule", _latex_row(headings), r"\midrule"]
    packages = "booktabs"
    if kind == "longtable":
        parts.append(r"\endhead")
        packages += ",longtable"
    parts += [*body, r"\bottomrule", f"\\end{{{kind}}}"]
    if crowded:
        parts = [r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}", *parts, r"\endgroup"]
    comments = [f"% Needs \\usepackage{{{packages}}}.", *(f"% {one_line(note)}" for note in notes)]
    return "\n".join(comments + parts) + "\n"


def _under_suites(cells: Sequence[list[str]]) -> Iterator[str]:
    """Put each suite's name above its tasks, since paper is too narrow for a column of them."""
    for suite, tasks in groupby(cells, key=lambda each: each[0]):
        yield _latex_row([f"\\multicolumn{{{len(cells[0]) - 1}}}{{l}}{{\\textbf{{{suite}}}}}"])
        yield from (
            _latex_row([index, f"\\raggedright {instruction}", *rest]) for _, index, instruction, *rest in tasks
        )


def _latex_row(cells: Sequence[str]) -> str:
    return f"{' & '.join(cells)} \\\\"


def _latex_figure(text: str) -> str:
    for sign, command in _MATHS.items():
        text = text.replace(sign, command)
    return text
