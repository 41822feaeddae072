"""Comparing runs on the episodes that they share, and writing the comparison's page and tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.evaluation.statistics import Difference, Score, score
from vla_rl.reports.formatting import describe_mean, return_verdict
from vla_rl.reports.page import write_page
from vla_rl.reports.protocols import mismatches, unexplained_differences
from vla_rl.reports.provenance import facts, public_summary, public_text, public_values
from vla_rl.reports.results import RunStage, Side, StartState
from vla_rl.reports.scores import ScoreTable, shared_starts, tabulate
from vla_rl.reports.tables import Record, table_files
from vla_rl.runs.folder import RunFolder


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns: the totals of the report that it wrote into `dir`.

    `scores` has one entry for each entry of `runs`, and `differences` compares each later one with the first. `flags`
    names the suites whose protocols differ. Both totals leave those out, and are empty if no suite is left.
    """

    dir: Path
    scores: tuple[Score, ...]
    differences: tuple[Difference, ...]
    flags: tuple[str, ...]


@dataclass(frozen=True)
class PairedRuns:
    """Runs by side, and their scores. `flags` are differences of protocol, and `notes` are other remarks."""

    sides: Mapping[str, Side]
    table: ScoreTable
    flags: tuple[str, ...]
    notes: tuple[str, ...]

    def caveats(self) -> list[str]:
        """Return the runs' own caveats, each once, after the letters of the sides that have it."""
        letters: dict[str, dict[str, None]] = {}
        for letter, side in self.sides.items():
            for caveat in (caveat for run in side for caveat in run.results.summary.get("caveats", ())):
                letters.setdefault(caveat, {})[letter] = None
        return [f"{', '.join(sides)}: {caveat}" for caveat, sides in letters.items()]

    def describe_returns(self) -> list[str]:
        """Return lines for a terminal on the mean returns and their differences. There are none without returns."""
        total = self.table.total
        if total is None or not total.returns:
            return []
        letters = self.table.sides
        first, *others = letters
        lines = [f"Return of {x}: {describe_mean(mean)}" for x, mean in zip(letters, total.returns, strict=True)]
        for letter, change in zip(others, total.return_differences, strict=True):
            said = return_verdict(change, letter, first)
            lines.append(f"Return of {letter} - {first}: {describe_mean(change, signed=True)}. {said}")
        return lines


def pair_runs(sides: Mapping[str, Side]) -> PairedRuns:
    """Score `sides`, given by letter, on their shared episodes. Raises `InputError` if they cannot be compared."""
    runs = [run for side in sides.values() for run in side]
    shared = shared_starts([run.outcomes for run in runs])
    if not shared:
        raise InputError(
            f"The runs have no episode in common: {'; '.join(dict.fromkeys(map(_describe_episodes, runs)))}. "
            "Evaluate them on the same suite, shift, tasks and split."
        )
    for side in sides.values():
        _require_seeds(side)
    differing = mismatches(runs)
    first, *others = sides.values()
    for side in others:
        if len(first) == len(side) == 1:
            alike = [start for start in shared if (start.suite, start.shift) not in differing]
            if alike:
                differing |= unexplained_differences(first[0], side[0], alike)
    table = tabulate(runs[0].results.suites, sides, differing)
    flags = tuple(sentence for sentences in differing.values() for sentence in sentences)
    return PairedRuns(sides, table, flags, tuple(dict.fromkeys(_notes(sides, runs, shared))))


def write_comparison(folder: RunFolder, paired: PairedRuns) -> None:
    """Write `report.html` and `tables/` into `folder`."""
    sides, table = paired.sides, paired.table
    counted = {row.suite.key for row in table.suites if row.suite and not row.flagged}
    shared = shared_starts([run.outcomes for side in sides.values() for run in side])
    starts = [start for start in shared if (start.suite, start.shift) in counted]
    runs = {letter: [_run_record(run, starts) for run in side] for letter, side in sides.items()}
    quoted = [[run.name, run.results.settings] for side in sides.values() for run in side]
    flags, remarks = (
        [public_text(text, quoted) for text in texts] for texts in (paired.flags, [*paired.notes, *paired.caveats()])
    )
    seeded = any(len(side) > 1 for side in sides.values())
    notes = [
        *(f"{letter} is {', '.join(run['name'] for run in side)}." for letter, side in runs.items()),
        "Brackets hold 95% Wilson intervals, and Tango's for a difference."
        + (" Over seeds they come from a stratified bootstrap." if seeded else ""),
        *(f"Protocols differ. {flag}" for flag in flags),
        *remarks,
    ]
    files = table_files(table, notes, {"runs": runs, "flags": flags})
    public = replace(paired, flags=tuple(flags), notes=tuple(remarks))
    write_page(folder, "comparison.html", files, paired=public, table=table, runs=runs, seeded=seeded, facts=facts)


def _require_seeds(side: Side) -> None:
    """Refuse a side whose runs are not separate runs under one protocol."""
    for one, other in combinations(side, 2):
        if one.results.folder.path.samefile(other.results.folder.path):
            raise InputError(f"{one.name} and {other.name} are one run, so they are not two seeds. Leave out one.")
    if differing := mismatches(side):
        raise InputError(
            f"Runs with different protocols are not averaged as seeds. {next(iter(differing.values()))[0]} "
            "Evaluate them alike, or list them as separate entries of runs."
        )


def _describe_episodes(run: RunStage) -> str:
    suites = [f"{suite.title} (tasks {_span([task.index for task in suite.tasks])})" for suite in run.results.suites]
    splits = "/".join(sorted({start.split for start in run.outcomes}))
    if len(suites) > 3:
        suites[3:] = ["more"]
    return f"{run.name} played the {splits} split of {' and '.join(suites)}"


def _span(indices: list[int]) -> str:
    return ", ".join(map(str, indices[:5])) + (", ..." if len(indices) > 5 else "")


def _notes(sides: Mapping[str, Side], runs: Sequence[RunStage], shared: Sequence[StartState]) -> Iterator[str]:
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
    without = [run.name for run in runs if not run.returns]
    if 0 < len(without) < len(runs):
        yield f"Returns are not compared, since the episodes of {' and '.join(without)} have none."
    if len(sides) > 2:
        yield "Each side is compared with A. Intervals and p-values are not adjusted for the number of sides."


def _run_record(run: RunStage, starts: list[StartState]) -> Record:
    """Return a run's entry in `results.json`, with its own score on `starts`."""
    summary = public_summary(run.results)
    return {
        "name": public_values(run.name),
        "stage": run.stage,
        "policy": summary["policy"].get("label"),
        "hash": run.weights,
        "seed": run.results.settings.get("seed"),
        "overlap": run.overlap,
        "total": score(run.outcomes[start] for start in starts).to_json() if starts else None,
        "caveats": summary.get("caveats", []),
    }
