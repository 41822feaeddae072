"""Where props start. Boxes are (lowest, highest) of (x, y), in metres."""

import numpy as np

from vla_rl_sims.numba_cache import cached_jit

_AREA = np.array([[0.36, -0.19], [0.62, 0.19]])
_OUTSKIRTS = np.array(  # a centimetre and more outside the area, yet in reach and in the scene camera's view
    [
        [[0.31, -0.17], [0.35, 0.17]],
        [[0.63, -0.15], [0.66, 0.15]],
        [[0.36, -0.22], [0.54, -0.20]],
        [[0.36, 0.20], [0.54, 0.22]],
    ]
)
_SPACING = 0.105  # between centres: the open hand fits beside any prop
_TRIES = 64


def scatter(rng: np.random.Generator, count: int, outskirts: bool) -> np.ndarray:
    """`count` spots that keep their spacing, all in the usual area or all around it."""
    while True:
        boxes = _OUTSKIRTS[rng.integers(len(_OUTSKIRTS), size=(_TRIES, count))] if outskirts else _AREA
        low, high = boxes[..., 0, :], boxes[..., 1, :]
        layouts = low + (high - low) * rng.random((_TRIES, count, 2))  # `uniform` is slow with arrays for bounds
        if (found := _first_spaced(layouts)) >= 0:
            return layouts[found]


@cached_jit()
def _first_spaced(layouts: np.ndarray) -> int:
    """The place of the first of `layouts` `[N, count, 2]` that keeps the spacing, or -1."""
    for number, spots in enumerate(layouts):
        spaced = True
        for a in range(len(spots)):
            for b in range(a):
                spaced &= (spots[a, 0] - spots[b, 0]) ** 2 + (spots[a, 1] - spots[b, 1]) ** 2 > _SPACING**2
        if spaced:
            return number
    return -1
