"""Geometry on `lanes`."""

import math
from typing import Any

from vla_rl_sims.rendering.textured.compiled import inlined
from vla_rl_sims.rendering.textured.lanes import lanes, least, load, most


@inlined
def dot(a: Any, b: Any) -> Any:
    """Of the first three lanes, as is `cross`."""
    product = a * b
    return product[0] + product[1] + product[2]


@inlined
def cross(a: Any, b: Any) -> Any:
    turned = a * lanes(b[1], b[2], b[0], b[3]) - lanes(a[1], a[2], a[0], a[3]) * b
    return lanes(turned[1], turned[2], turned[0], 0)


@inlined
def unit(a: Any) -> Any:
    return a / most(math.sqrt(dot(a, a)), 1e-30)


@inlined
def magnitude(a: Any) -> Any:
    return most(a, 0 - a)


@inlined
def clamp(a: Any, low: Any, high: Any) -> Any:
    """NaN becomes `low`."""
    return least(most(a, low), high)


@inlined
def rows_of(matrices: Any, index: int) -> Any:
    """One of `matrices` `[N, 4, 4]`: where three axes and the origin go."""
    first = 4 * index
    return load(matrices, first), load(matrices, first + 1), load(matrices, first + 2), load(matrices, first + 3)


@inlined
def turn(rows: Any, vector: Any) -> Any:
    return rows[0] * vector[0] + rows[1] * vector[1] + rows[2] * vector[2]


@inlined
def move(rows: Any, point: Any) -> Any:
    return rows[3] + turn(rows, point)
