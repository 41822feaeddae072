"""The usual mix-ups of camera frames (swapped, flipped, BGR), and a search for the one that explains an error."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product

import numpy as np

from vla_rl.contracts import Conventions, Observation

Errors = Callable[["FrameTransform"], np.ndarray]
"""Gives a transform's error on each of some independent groups of samples."""

_LEAST_T = 3.5  # standard errors by which a transform must do better
_CANDIDATES = 3  # of each step of the search, which are measured in full
_SIMPLICITY = 0.03  # of two transforms that explain about as much, the one with fewer changes wins
_FLIPS = {(True, False): "mirrored", (False, True): "upside down", (True, True): "rotated by 180°"}


@dataclass(frozen=True)
class FrameTransform:
    """Swaps two cameras' frames, then flips the frames of some roles, and reverses the colours of all."""

    swapped: tuple[str, ...] = ()
    mirrored: frozenset[str] = frozenset()
    upside_down: frozenset[str] = frozenset()
    bgr: bool = False

    def source(self, role: str) -> str:
        """Return the role whose frames `role` gets."""
        return dict(zip(self.swapped, self.swapped[::-1], strict=True)).get(role, role)

    def apply(self, observation: Observation) -> Observation:
        """Return the transformed `observation`, which must be on the host."""
        images = {}
        for role in observation.images:
            flips = {1: role in self.upside_down, 2: role in self.mirrored, 3: self.bgr}
            axes = tuple(axis for axis, flip in flips.items() if flip)
            images[role] = np.flip(observation.images[self.source(role)], axes).copy()
        return replace(observation, images=images, earlier=tuple(map(self.apply, observation.earlier)))

    def corrected(self, conventions: Conventions) -> Conventions:
        """Return conventions that include this transform's swap and flips. They cannot reverse colours."""
        cameras = {
            self.source(role): replace(
                camera,
                mirror=camera.mirror != (role in self.mirrored),
                upside_down=camera.upside_down != (role in self.upside_down),
            )
            for role, camera in conventions.cameras.items()
        }
        return replace(conventions, cameras=cameras)

    def describe_flips(self) -> str:
        """Return words such as "the scene frames mirrored", or "" if nothing is flipped."""
        flipped_roles = sorted(self.mirrored | self.upside_down)
        by_role = {role: _FLIPS[role in self.mirrored, role in self.upside_down] for role in flipped_roles}
        return " and ".join(
            f"the {' and '.join(role for role in flipped_roles if by_role[role] == words)} frames {words}"
            for words in dict.fromkeys(by_role.values())
        )

    @property
    def changes(self) -> int:
        return bool(self.swapped) + bool(self.describe_flips()) + self.bgr


def best_transform(
    sizes: Mapping[str, object], used: Collection[str], errors: Errors, gain: float, rough: Errors | None = None
) -> FrameTransform:
    """Search greedily from the identity, for as long as a step `beats` the last by `gain`.

    Only cameras of equal `sizes` are swapped, and only the roles in `used` are flipped. `rough` is a cheaper
    estimate of `errors`, which chooses the few steps that are measured in full.
    """
    measured, best = cache(errors), FrameTransform()
    estimated = cache(rough) if rough else measured
    while True:
        steps = [transform for transform in dict.fromkeys(_neighbours(best, sizes, used)) if transform != best]
        likely = sorted(steps, key=lambda transform: _cost(transform, estimated))[:_CANDIDATES]
        better = [transform for transform in likely if beats(measured(transform), measured(best), gain)]
        if not better:
            break
        best = min(better, key=lambda transform: _cost(transform, measured))
    # A joint step may have carried a change that explains nothing.
    for simpler in (lambda transform: replace(transform, bgr=False), lambda transform: replace(transform, swapped=())):
        if not beats(measured(best), measured(simpler(best)), gain / 2, _LEAST_T / 2):
            best = simpler(best)
    return best


def beats(new: np.ndarray, old: np.ndarray, gain: float, least_t: float = _LEAST_T) -> bool:
    """Return whether the errors `new` are below `old` by the share `gain`, and by `least_t` standard errors."""
    saved = old - new
    noise = saved.std(ddof=1) / np.sqrt(len(saved)) if len(saved) > 1 else 0.0
    return bool(saved.mean() > max(gain * old.mean(), least_t * noise))


def swappable_pairs(sizes: Mapping[str, object], used: Collection[str]) -> list[tuple[str, str]]:
    return [pair for pair in combinations(sizes, 2) if sizes[pair[0]] == sizes[pair[1]] and set(pair) & set(used)]


def _cost(transform: FrameTransform, errors: Errors) -> float:
    return float(errors(transform).mean()) * (1 + _SIMPLICITY * transform.changes)


def _neighbours(
    transform: FrameTransform, sizes: Mapping[str, object], used: Collection[str]
) -> Iterator[FrameTransform]:
    """Yield every mix of the changes that usually affect all cameras alike, and each single camera's flips."""
    flips = [(False, False), *_FLIPS]

    def flipped(start: FrameTransform, roles: Collection[str], mirror: bool, upside_down: bool) -> FrameTransform:
        chosen, none = frozenset(roles), frozenset[str]()
        return replace(
            start,
            mirrored=start.mirrored ^ (chosen if mirror else none),
            upside_down=start.upside_down ^ (chosen if upside_down else none),
        )

    for swapped, bgr, flip in product([(), *swappable_pairs(sizes, used)], (False, True), flips):
        yield flipped(replace(transform, swapped=swapped, bgr=bgr), used, *flip)
    for role, flip in product(used, _FLIPS):
        yield flipped(transform, [role], *flip)
