"""Where props start. Boxes are (lowest, highest) of (x, y), in metres."""

from functools import cache

import numpy as np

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
_pairs = cache(np.triu_indices)


def scatter(rng: np.random.Generator, count: int, outskirts: bool) -> np.ndarray:
    """`count` spots that keep their spacing, all in the usual area or all around it."""
    first, second = _pairs(count, 1)
    while True:
        if outskirts:
            boxes = _OUTSKIRTS[rng.integers(len(_OUTSKIRTS), size=(_TRIES, count))]
            layouts = rng.uniform(boxes[:, :, 0], boxes[:, :, 1])
        else:
            layouts = rng.uniform(*_AREA, size=(_TRIES, count, 2))
        spaced = (np.square(layouts[:, first] - layouts[:, second]).sum(axis=2) > _SPACING**2).all(axis=1)
        if spaced.any():
            return layouts[spaced.argmax()]
