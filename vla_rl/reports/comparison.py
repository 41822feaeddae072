"""Runs side by side, on the episodes that they share, and the page and tables that show them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.evaluation.statistics import Difference, Score, score
from vla_rl.reports.board import Board, shared_starts, tabulate
from vla_rl.reports.page import write_page
from vla_rl.reports.protocols import mismatches, unexplained
from vla_rl.reports.provenance import facts, public_summary, public_text, public_values
from vla_rl.reports.results import Entrant, Side, Start
from vla_rl.reports.tables import Record, table_files
from vla_rl.runs.folder import RunFolder


@dataclass(frozen=True)
class Comparison:
    """The totals of the report in `dir`: a score for each entry of `runs`, and each later one's difference from the
    first. They leave out suites whose protocols differ, as `flags` tells, and are empty if all do."""

    dir: Path
    scores: tuple[Score, ...]
    differences: tuple[Difference, ...]
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Contest:
    """`flags` are the differences between protocols, and `notes` whatever else a reader should know."""

    sides: Mapping[str, Side]
    board: Board
    flags: tuple[str, ...]
    notes: tuple[str, ...]

    def caveats(self) -> list[str]:
        """The runs' own, each once, after the letters of the sides that have it."""
        letters: dict[str, dict[str, None]] = {}
        for letter, side in self.sides.items():
            for caveat in (caveat for run in side for caveat in run.results.summary.get("caveats", ())):
                letters.setdefault(caveat, {})[letter] = None
        return [f"{', '.join(sides)}: {caveat}" for caveat, sides in letters.items()]


def hold_contest(sides: Mapping[str, Side]) -> Contest:
    runs = [run for side in sides.values() for run in side]
    shared = shared_starts([run.outcomes for run in runs])
    if not shared:
        raise InputError(
            f"The runs have no episode in common: {'; '.join(dict.fromkeys(map(_played, runs)))}. "
            "Evaluate them on the same suite, shift, tasks and split."
        )
    for side in sides.values():
        _require_seeds(side)
    differing = mismatches(runs)
    first, *others = sides.values()
    for side in others:
        if len(first) == len(side) == 1:
            alike = [start for start in shared if (start.suite, start.shift) not in differing]
            differing |= unexplained(first[0], side[0], alike) if alike else {}
    outcomes = {letter: [run.outcomes for run in side] for letter, side in sides.items()}
    board = tabulate(runs[0].results.suites, outcomes, differing)
    flags = tuple(sentence for sentences in differing.values() for sentence in sentences)
    return Contest(sides, board, flags, tuple(dict.fromkeys(_notes(sides, runs, shared))))


def _require_seeds(side: Side) -> None:
    for one, other in combinations(side, 2):
        if one.results.folder.path.samefile(other.results.folder.path):
            raise InputError(f"{one.name} and {other.name} are one run, so they are not two seeds. Leave out one.")
    if differing := mismatches(side):
        raise InputError(
            f"Runs with different protocols are not averaged as seeds. {next(iter(differing.values()))[0]} "
            "Evaluate them alike, or list them as separate entries of runs."
        )


def _played(run: Entrant) -> str:
    suites = [f"{suite.title} (tasks {_span([task.index for task in suite.tasks])})" for suite in run.results.suites]
    splits = "/".join(sorted({start.split for start in run.outcomes}))
    return f"{run.name} played the {splits} split of {' and '.join(suites[:3])}{' and more' * (len(suites) > 3)}"


def _span(indices: list[int]) -> str:
    return ", ".join(map(str, indices[:5])) + ", ..." * (len(indices) > 5)


def _notes(sides: Mapping[str, Side], runs: Sequence[Entrant], shared: Sequence[Start]) -> Iterator[str]:
    for run in runs:
        if (played := len(run.outcomes)) > len(shared):
            yield f"Only {len(shared)} of the {played} episodes of {run.name} count: not every run played the others."
        if run.overlap == "some":
            yield f"The policy of {run.name} has met evaluated start states in training, so its score is not held out."
    for letter, side in sides.items():
        for weights in dict.fromkeys(run.weights for run in side):
            if weights and len(names := [run.name for run in side if run.weights == weights]) > 1:
                yield (
                    f"{' and '.join(names)} have the same weights, so they are not separate seeds of training, "
                    f"and the interval of {letter} understates how much training varies."
                )
        if len(side) == 1 and len(runs) > len(sides):
            yield f"{letter} is one run, so it counts as a fixed policy."
    if len(chunks := {str(run.results.summary["policy"].get("chunk")) for run in runs}) > 1:
        yield f"The policies execute different numbers of actions per observation: {', '.join(sorted(chunks))}."
    if any("robot" in run.results.settings and not run.results.setting("robot", "virtual") for run in runs):
        yield "On a real robot, episodes of the same number start alike only if the scene was set alike."
    suites = {(start.suite, start.shift) for start in shared}
    for suite in (suite for run in runs for suite in run.results.suites):
        if suite.key in suites and (how := suite.protocol.get("start_states")):
            yield f"The start states of {suite.name} are {how}, so paired episodes need not have started alike."
    if len(sides) > 2:
        yield "Each side is compared with A. Intervals and p-values are not adjusted for the number of sides."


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
