"""Figures as people read them, and users' text made inert for each format."""

import re

from vla_rl.evaluation.statistics import LEVEL, Difference, Score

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
    return encodable(_INVISIBLE.sub(" ", text).strip())


def encodable(text: str) -> str:
    """Bytes of a command line that were not UTF-8 arrive as lone surrogates, which no file can hold."""
    return text.encode("utf-8", "replace").decode()


def for_spreadsheet(text: str) -> str:
    """An apostrophe goes before whatever a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def for_markdown(text: str) -> str:
    """For a table cell, or the middle of a line."""
    return _MARKDOWN.sub(lambda found: f"\\{found[0]}", one_line(text))


def for_latex(text: str) -> str:
    return _LIGATURE.sub(r"\1{}", one_line(text).translate(_LATEX))


def percent(fraction: float) -> str:
    """One decimal, or more where that would round a failure or a success away."""
    text = f"{100 * fraction:.1f}"
    return f"{100 * fraction:.2f}" if text in ("0.0", "100.0") and 5e-5 < fraction < 1 - 5e-5 else text


def points(fraction: float) -> str:
    size = percent(abs(fraction))
    return size if size == "0.0" else f"{'+' if fraction > 0 else '−'}{size}"


def interval(figure: Score | Difference) -> str:
    low, high = figure.ci95
    return f"{percent(low)}–{percent(high)}" if isinstance(figure, Score) else f"{points(low)} to {points(high)}"


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def direction(difference: Difference) -> int:
    """1 or -1 where chance does not explain it, else 0. The exact test decides where there is one."""
    low, high = difference.ci95
    clear = low > 0 or high < 0 if difference.p is None else difference.p < LEVEL
    return (1 if difference.difference > 0 else -1) * clear


def verdict(difference: Difference, second: str, first: str) -> str:
    if sign := direction(difference):
        return f"{second} is {'better' if sign > 0 else 'worse'} than {first}."
    return "Chance could explain the difference." if difference.difference else "The scores are equal."


def evidence(difference: Difference) -> str:
    if difference.p is None:
        return "stratified bootstrap"
    p = p_value(difference.p)
    return f"{difference.gained} gained, {difference.lost} lost, p {p if p[0] == '<' else f'= {p}'}"


def describe_score(score: Score, starts: int) -> str:
    seeds = score.episodes // starts
    return f"{score}{f', over {seeds} seeds' * (seeds > 1)}"


def describe_difference(difference: Difference) -> str:
    """In ASCII, for a terminal."""
    text = f"{points(difference.difference)} points (95% interval {interval(difference)})"
    return (text if difference.p is None else f"{text}; {evidence(difference)}").replace("−", "-")
