"""Formatting figures for people, and escaping users' text so that no file format interprets it."""

import math
import re

from vla_rl.evaluation.statistics import LEVEL, Difference, Mean, Score

# Control characters, line and paragraph separators, and the overrides of writing direction.
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]+")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_MARKDOWN = re.compile(r"[\\`*_{}\[\]<>|&~^$#!@:]|(?<=www)\.", re.IGNORECASE)
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # after \\ or a rule, they would be its argument
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",  # the default font encoding has it only in the typewriter face
    }
)
_LIGATURE = re.compile(r"([-',])(?=\1)")


def one_line(text: str) -> str:
    """Replace line breaks and control characters by spaces."""
    return encodable(_INVISIBLE.sub(" ", text).strip())


def encodable(text: str) -> str:
    """Replace lone surrogates, which no file can hold. They stand for command-line bytes that were not UTF-8."""
    return text.encode("utf-8", "replace").decode()


def for_spreadsheet(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def for_markdown(text: str) -> str:
    """Escape `text` for a table cell, or for the middle of a line."""
    return _MARKDOWN.sub(lambda found: f"\\{found[0]}", one_line(text))


def for_latex(text: str) -> str:
    return _LIGATURE.sub(r"\1{}", one_line(text).translate(_LATEX))


def percent(fraction: float) -> str:
    """Format with one decimal, or with two where one would round a failure or a success away."""
    text = f"{100 * fraction:.1f}"
    return f"{100 * fraction:.2f}" if text in ("0.0", "100.0") and 5e-5 < fraction < 1 - 5e-5 else text


def points(fraction: float) -> str:
    """Format a difference of two rates as signed percentage points."""
    size = percent(abs(fraction))
    return size if size == "0.0" else f"{'+' if fraction > 0 else '−'}{size}"


def interval(figure: Score | Difference) -> str:
    low, high = figure.ci95
    return f"{percent(low)}–{percent(high)}" if isinstance(figure, Score) else f"{points(low)} to {points(high)}"


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def mean_value(mean: Mean, signed: bool = False) -> str:
    """Format a mean return or, with `signed`, a difference of two."""
    return _decimal(mean.mean, mean, signed)


def mean_interval(mean: Mean, signed: bool = False) -> str:
    return " to ".join(_decimal(end, mean, signed) for end in mean.ci95) if mean.ci95 else "none"


def direction(difference: Difference | Mean) -> int:
    """Return the sign of a difference that chance does not explain, else 0. An exact test decides, if there is one."""
    low, high = difference.ci95 or (0.0, 0.0)
    if isinstance(difference, Mean) or difference.p is None:
        return 1 if low > 0 else -1 if high < 0 else 0
    if difference.p >= LEVEL:
        return 0
    return 1 if difference.difference > 0 else -1


def verdict(difference: Difference, second: str, first: str) -> str:
    if sign := direction(difference):
        return f"{second} is {'better' if sign > 0 else 'worse'} than {first}."
    return "Chance could explain the difference." if difference.difference else "The scores are equal."


def return_verdict(difference: Mean, second: str, first: str) -> str:
    if sign := direction(difference):
        return f"{second} earns a {'higher' if sign > 0 else 'lower'} return than {first}."
    return "Chance could explain the difference in return." if difference.mean else "The returns are equal."


def evidence(difference: Difference) -> str:
    """Say what a difference's test rests on."""
    if difference.p is None:
        return "stratified bootstrap"
    p = p_value(difference.p)
    return f"{difference.gained} gained, {difference.lost} lost, p {p if p[0] == '<' else f'= {p}'}"


def describe_score(score: Score, starts: int) -> str:
    seeds = score.episodes // starts
    return f"{score}, over {seeds} seeds" if seeds > 1 else str(score)


def describe_difference(difference: Difference) -> str:
    """Describe a difference of success rates, in ASCII for a terminal."""
    text = f"{points(difference.difference)} points (95% interval {interval(difference)})"
    return (text if difference.p is None else f"{text}; {evidence(difference)}").replace("−", "-")


def describe_mean(mean: Mean, signed: bool = False) -> str:
    """Describe a mean return or, with `signed`, a difference of two, in ASCII for a terminal."""
    return f"{mean_value(mean, signed)} (95% interval {mean_interval(mean, signed)})".replace("−", "-")


def _decimal(value: float, mean: Mean, signed: bool) -> str:
    """Round `value` to three digits of the largest number in `mean`, or further if its interval is narrow."""
    low, high = mean.ci95 or (mean.mean, mean.mean)
    largest = max(abs(low), abs(high)) or 1.0
    scale = min(largest, 10 * (high - low)) if high - low > 1e-6 * largest else largest
    size = f"{abs(value):,.{min(max(2 - math.floor(math.log10(scale)), 0), 9)}f}"
    if value < 0:
        return f"−{size}"
    return f"+{size}" if signed and value else size
