"""The page and tables of `compare`."""

from dataclasses import asdict, replace

from vla_rl.evaluation.board import shared_starts
from vla_rl.evaluation.comparison import Contest
from vla_rl.evaluation.entrants import Entrant
from vla_rl.evaluation.reporting.page import write_page
from vla_rl.evaluation.reporting.private import public_text, public_values
from vla_rl.evaluation.reporting.provenance import facts, public_summary
from vla_rl.evaluation.reporting.tables import Record, table_files
from vla_rl.evaluation.results import Start
from vla_rl.evaluation.statistics import score
from vla_rl.runs.folder import RunFolder


def write_comparison(folder: RunFolder, contest: Contest) -> None:
    sides, board = contest.sides, contest.board
    counted = {line.suite.key for line in board.suites if line.suite and not line.flagged}
    shared = shared_starts([run.outcomes for side in sides.values() for run in side])
    starts = [start for start in shared if (start.suite, start.shift) in counted]
    runs = {letter: [_describe(run, starts) for run in side] for letter, side in sides.items()}
    quoted = [[run.name, run.results.settings] for side in sides.values() for run in side]
    flags, remarks = (
        [public_text(text, quoted) for text in texts] for texts in (contest.flags, [*contest.notes, *contest.caveats()])
    )
    seeded = any(len(side) > 1 for side in sides.values())
    notes = [
        *(f"{letter} is {', '.join(run['name'] for run in side)}." for letter, side in runs.items()),
        "Brackets hold 95% Wilson intervals, and Tango's for a difference."
        + " Over seeds they come from a stratified bootstrap." * seeded,
        *(f"Protocols differ. {flag}" for flag in flags),
        *remarks,
    ]
    files = table_files(board, notes, {"runs": runs, "flags": flags})
    public = replace(contest, flags=tuple(flags), notes=tuple(remarks))
    write_page(folder, "comparison.html", files, contest=public, board=board, runs=runs, seeded=seeded, facts=facts)


def _describe(run: Entrant, starts: list[Start]) -> Record:
    summary = public_summary(run.results)
    return {
        "name": public_values(run.name),
        "stage": run.stage,
        "policy": summary["policy"].get("label"),
        "hash": run.weights,
        "seed": run.results.settings.get("seed"),
        "overlap": run.overlap,
        "total": asdict(score(run.outcomes[start] for start in starts)) if starts else None,
        "caveats": summary.get("caveats", []),
    }
