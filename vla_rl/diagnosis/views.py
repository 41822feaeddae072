"""The ways in which frames are commonly mixed up, and a search for the one that explains a disagreement."""

import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product
from pathlib import Path

import numpy as np
import torch

from vla_rl.contracts import Conventions, Observation
from vla_rl.policy import Policy
from vla_rl.storage import replacing

Errors = Callable[["View"], np.ndarray]
"""One number for each of some independent groups of samples."""

_LEAST_T, _MEASURED = 3.5, 3
_SIMPLICITY = 0.03  # of two views that explain about as much, the one with fewer changes wins
_TURNS = {(True, False): "mirrored", (False, True): "upside down", (True, True): "rotated by 180°"}


@dataclass(frozen=True)
class View:
    """Exchange two cameras' frames, then flip the frames of some roles, and reverse the colours of all."""

    swapped: tuple[str, ...] = ()
    mirrored: frozenset[str] = frozenset()
    upside_down: frozenset[str] = frozenset()
    bgr: bool = False

    def source(self, role: str) -> str:
        return dict(zip(self.swapped, self.swapped[::-1], strict=True)).get(role, role)

    def of(self, observation: Observation) -> Observation:
        """`observation` is on the host."""
        images = {}
        for role in observation.images:
            axes = [axis for axis, flip in ((1, role in self.upside_down), (2, role in self.mirrored)) if flip]
            images[role] = np.flip(observation.images[self.source(role)], (*axes, *[3] * self.bgr)).copy()
        return replace(observation, images=images, earlier=tuple(map(self.of, observation.earlier)))

    def absorbed_by(self, conventions: Conventions) -> Conventions:
        """Conventions that give a policy what it got through this view, but for the colours."""
        cameras = {
            self.source(role): replace(
                camera,
                mirror=camera.mirror != (role in self.mirrored),
                upside_down=camera.upside_down != (role in self.upside_down),
            )
            for role, camera in conventions.cameras.items()
        }
        return replace(conventions, cameras=cameras)

    def turns(self) -> str:
        """Such as "the scene frames mirrored". Empty if there is none."""
        turned = sorted(self.mirrored | self.upside_down)
        by_role = {role: _TURNS[role in self.mirrored, role in self.upside_down] for role in turned}
        return " and ".join(
            f"the {' and '.join(role for role in turned if by_role[role] == turn)} frames {turn}"
            for turn in dict.fromkeys(by_role.values())
        )

    @property
    def changes(self) -> int:
        return bool(self.swapped) + bool(self.turns()) + self.bgr


def best_view(
    sizes: Mapping[str, object], used: Collection[str], errors: Errors, gain: float, rough: Errors | None = None
) -> View:
    """Descend from the frames as they are, for as long as a step `beats` the last by `gain`.

    Only cameras of equal `sizes` are exchanged, and only the roles in `used` are flipped. `rough` is a cheaper
    estimate of `errors`, which chooses the few steps that are measured in full.
    """
    measured, best = cache(errors), View()
    estimated = cache(rough) if rough else measured
    while True:
        steps = [view for view in dict.fromkeys(_neighbours(best, sizes, used)) if view != best]
        likely = sorted(steps, key=lambda view: _cost(view, estimated))[:_MEASURED]
        better = [view for view in likely if beats(measured(view), measured(best), gain)]
        if not better:
            break
        best = min(better, key=lambda view: _cost(view, measured))
    # A joint step may have carried a change that explains nothing.
    for simpler in (lambda view: replace(view, bgr=False), lambda view: replace(view, swapped=())):
        if not beats(measured(best), measured(simpler(best)), gain / 2, _LEAST_T / 2):
            best = simpler(best)
    return best


def beats(new: np.ndarray, old: np.ndarray, gain: float, least_t: float = _LEAST_T) -> bool:
    """Whether `new` removes the share `gain` of the errors `old`, by `least_t` standard errors of the paired change."""
    saved = old - new
    noise = saved.std(ddof=1) / np.sqrt(len(saved)) if len(saved) > 1 else 0.0
    return bool(saved.mean() > max(gain * old.mean(), least_t * noise))


def exchanges(sizes: Mapping[str, object], used: Collection[str]) -> list[tuple[str, str]]:
    return [pair for pair in combinations(sizes, 2) if sizes[pair[0]] == sizes[pair[1]] and set(pair) & set(used)]


def _cost(view: View, errors: Errors) -> float:
    return float(errors(view).mean()) * (1 + _SIMPLICITY * view.changes)


def _neighbours(view: View, sizes: Mapping[str, object], used: Collection[str]) -> Iterator[View]:
    """Every mix of the changes that usually hit all cameras alike, and the flips of each camera alone."""
    flips = [(False, False), *_TURNS]

    def flipped(start: View, roles: Collection[str], mirror: bool, upside_down: bool) -> View:
        chosen, none = frozenset(roles), frozenset[str]()
        return replace(
            start,
            mirrored=start.mirrored ^ (chosen if mirror else none),
            upside_down=start.upside_down ^ (chosen if upside_down else none),
        )

    for swapped, bgr, flip in product([(), *exchanges(sizes, used)], (False, True), flips):
        yield flipped(replace(view, swapped=swapped, bgr=bgr), used, *flip)
    for role, flip in product(used, _TURNS):
        yield flipped(view, [role], *flip)


PICTURE = "sees.png"

_INCHES = 2.8  # of one panel


def seen_by(policy: Policy, observation: Observation) -> dict[str, np.ndarray] | None:
    """uint8 `[H, W, 3]` of the first row, by the checkpoint's key."""
    with torch.no_grad():
        pictures = policy.pictures(observation)
    if pictures is None:
        return None
    return {
        key: (each[0] * 255).round().clamp(0, 255).byte().movedim(0, 2).cpu().numpy() for key, each in pictures.items()
    }


def write_picture(path: Path, title: str, rows: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Each row has a label, and frames `[H, W, 3]` by name. Pixels are enlarged without smoothing."""
    from matplotlib.figure import Figure

    columns = max(len(frames) for frames in rows.values())
    figure = Figure((_INCHES * columns + 0.5, _INCHES * len(rows) + 0.6), dpi=110, layout="constrained")
    figure.suptitle(textwrap.fill(title, 32 * columns, max_lines=3), parse_math=False, fontsize=10)
    for line, (label, frames) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for axes, (name, frame) in zip(line, frames.items(), strict=False):
            axes.imshow(frame, interpolation="nearest")
            axes.set_title(f"{name}\n{frame.shape[1]} × {frame.shape[0]}", parse_math=False, fontsize=9)
            axes.set(xticks=[], yticks=[])
        for axes in line[len(frames) :]:
            axes.set_visible(False)
        line[0].set_ylabel(label, fontweight="bold")
    with replacing(path) as aside, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # an instruction may be in any script
        figure.savefig(aside, format="png")
