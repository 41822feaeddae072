"""Line charts, laid out in percent of their box so that the page keeps their text readable at any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator

Point = tuple[float, float]
_MOST_POINTS = 600
_FEW_POINTS = 30  # up to so many, each gets a dot


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    tone: str = "main"  # the colour: "main", "quiet" or "helped"
    stairs: bool = False


@dataclass(frozen=True)
class DrawnSeries:
    label: str
    tone: str
    line: str  # an SVG polyline's points
    dots: list[Point]


@dataclass(frozen=True)
class Chart:
    """A chart that is ready for the template. A tick is its position and its text."""

    title: str
    about: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[DrawnSeries]


def chart(title: str, about: str, x_label: str, series: Sequence[Series], share: bool = False) -> Chart | None:
    """Lay out `series` on axes that include 0, or return None if no point is finite. `share` plots 0 to 100%."""
    finite = [(each, [point for point in each.points if math.isfinite(point[1])]) for each in series]
    if not (every := [point for _, points in finite for point in points]):
        return None
    xs, ys = zip(*every, strict=True)
    right = max(xs) or 1
    low, high = min(0, *ys), max(0, *ys)
    levels = np.linspace(0, 1, 5) if share else _ticks(low, high if high > low else 1)
    bottom, top = float(levels[0]), float(levels[-1])

    def place(x: float, y: float) -> Point:
        return round(100 * x / right, 2), round(100 * (top - y) / (top - bottom), 2)

    drawn = []
    for each, points in finite:
        placed = [place(*point) for point in (_stairs(_thin(points)) if each.stairs else _thin(points))]
        dots = placed if len(placed) <= _FEW_POINTS and not each.stairs else []
        if placed:
            drawn.append(DrawnSeries(each.label, each.tone, " ".join(f"{x},{y}" for x, y in placed), dots))
    x_ticks = [(place(x, 0)[0], _number(x)) for x in _ticks(0, right, whole=True).tolist() if 0 <= x <= right]
    y_ticks = [(place(0, y)[1], f"{y:.0%}" if share else _number(y)) for y in levels.tolist()]
    return Chart(title, about, x_label, x_ticks, y_ticks, drawn)


def _ticks(low: float, high: float, whole: bool = False) -> np.ndarray:
    return np.asarray(MaxNLocator(5 if whole else 4, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high))


def _number(value: float) -> str:
    if abs(value) >= 1000:
        return EngFormatter(sep="")(value)
    text = f"{value:.3g}" if abs(value) >= 0.001 or not value else f"{value:.1e}".replace(".0e", "e")
    return text.replace("e-0", "e-").replace("-", "−")


def _thin(points: list[Point]) -> list[Point]:
    """Keep the ends, and the lowest and highest point of each stretch, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    values = np.array([y for _, y in points])
    stretches = np.array_split(np.arange(len(points)), _MOST_POINTS // 2 - 1)
    kept = {int(each[pick(values[each])]) for each in stretches for pick in (np.argmin, np.argmax)}
    return [points[number] for number in sorted(kept | {0, len(points) - 1})]


def _stairs(points: list[Point]) -> list[Point]:
    return [
        corner
        for (x, y), (end, _) in zip(points, [*points[1:], points[-1]], strict=True)
        for corner in ((x, y), (end, y))
    ]
