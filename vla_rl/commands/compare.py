"""`vla-rl compare`: compare finished runs on the episodes that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.arguments import by_key
from vla_rl.config.values import RawValue, convert
from vla_rl.contracts import InputError, unknown
from vla_rl.reports.comparison import Comparison, PairedRuns, pair_runs, write_comparison
from vla_rl.reports.formatting import describe_difference, describe_score, one_line, verdict
from vla_rl.reports.results import read_run_stage
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.progress import Display

_KEYS = ("runs", "run.dir")
_FORM = "Write runs=[A,B], or runs=[[A1,A2],[B1,B2]] for several seeds, and quote a folder that holds , ? # [ or ]."
_WORST_SHOWN = 10


@dataclass
class CompareSettings:
    runs: list[list[str]]  # each side's folders, one for each seed
    dir: str | None


@takes_keywords
def compare(*arguments: str) -> Comparison:
    """Compare `runs` by a paired test on their shared episodes, write a report, and return the totals."""
    settings = _settings(arguments)
    folder = RunFolder.new(settings.dir, "compare")
    sides = [[read_run_stage(name) for name in names] for names in settings.runs]
    contest = pair_runs(dict(zip(ascii_uppercase, sides, strict=False)))
    write_comparison(folder, contest)
    _print_comparison(contest, folder)
    total = contest.table.total
    return Comparison(folder.path, total.scores if total else (), total.differences if total else (), contest.flags)


def _settings(arguments: Sequence[str]) -> CompareSettings:
    typed = by_key(arguments)
    for key in typed:
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
    if "runs" not in typed:
        raise InputError(f"No runs are named. {_FORM}")
    return CompareSettings(
        _sides(typed["runs"]), convert(RawValue(typed.get("run.dir", "null")), str | None, "run.dir")
    )


def _sides(text: str) -> list[list[str]]:
    try:
        entries = convert(RawValue(text), list[str | list[str]], "runs") if text.lstrip().startswith("[") else []
    except InputError:
        entries = []
    sides = [entry if isinstance(entry, list) else [entry] for entry in entries]
    if not sides or not all(side and all(side) for side in sides):
        raise InputError(f"runs={text} is not a list of folders. {_FORM}")
    if sum(map(len, sides)) == 1:
        raise InputError(
            f"runs={text} names one run. Name two, or two stages of one, as in runs=[FOLDER:before,FOLDER:after]."
        )
    if len(sides) > len(ascii_uppercase):
        raise InputError(f"runs has {len(sides)} entries, and at most 26 are compared. Put seeds in inner lists.")
    return sides


def _print_comparison(contest: PairedRuns, folder: RunFolder) -> None:
    display, board, total = Display(), contest.table, contest.table.total
    for number, (letter, side) in enumerate(contest.sides.items()):
        display.say(f"{letter}: {one_line(', '.join(run.name for run in side))}", "bold")
        if total:
            display.say(f"   {describe_score(total.scores[number], total.episodes)}")
    for flag in contest.flags:
        display.say(f"Protocols differ. {one_line(flag)}", "red")
    if contest.flags:
        display.say("Such suites are left out of the totals." if total else "No suite is left to give a total.", "red")
    for number, difference in enumerate(total.differences if total else ()):
        letter, worse = board.sides[number + 1], board.worse(number)
        display.say(f"{letter} - A: {describe_difference(difference)}", "bold")
        display.say(f"   {verdict(difference, letter, 'A')} Tasks that got worse: {len(worse) or 'none'}")
        for line in worse[:_WORST_SHOWN]:
            assert line.suite is not None and line.task is not None
            name = one_line(f"{line.suite.title}, task {line.task.index}: {line.task.instruction}")
            adjusted = "" if difference.p is None else " (Holm)"
            display.say(f"   {name}\n      {describe_difference(line.differences[number])}{adjusted}")
        if worse[_WORST_SHOWN:]:
            display.say(f"   The report lists the other {len(worse) - _WORST_SHOWN}.")
    for sentence in contest.describe_returns():
        display.say(sentence)
    display.note(*map(one_line, [*contest.notes, *contest.caveats()]))
    display.say(f"Report: {folder.report}")
