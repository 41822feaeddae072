"""Figures as people read them."""

from vla_rl.evaluation.statistics import LEVEL, Difference, Score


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
