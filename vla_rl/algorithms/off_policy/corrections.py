"""How far a residual may move each coordinate: its bounds, its affine term, and the limit on its drift.

Actions here are normalised, so that each bounded range runs from -1 to 1.
"""

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.config import ResidualConfig
from vla_rl.algorithms.off_policy.search import LIMIT
from vla_rl.contracts import ActionPart, ActionSpec, EnvSpec, require

_WIDEST, _WIDEST_ROTATION = 0.3, 0.1  # of the bounds that are measured
_NARROWEST = 0.02  # as a share of the widest, for a coordinate that the base never moves
_TARGET_STEPS = 3.0  # an offset to a target does not add up, so it may be as large as several steps of the base
_LOG_GAIN, _DAMPING = 0.25, 0.2  # per unit of an affine term


def _given_bounds(config: ResidualConfig, spec: EnvSpec) -> list[float | None]:
    """None where it is to be measured."""
    action = spec.action
    if config.bounds is not None:
        require(len(config.bounds) == action.size, "algo.bounds", config.bounds, f"{action.size} numbers: one for each")
        return [float(each) for each in config.bounds]
    by_kind = {"rotation": config.rotation_bound, "gripper": config.gripper_bound}
    # Joints with the default `gripper_*` keys may end in a joint, for which a gripper's bound is too wide.
    unstated = (action.gripper_close, action.gripper_open) == (ActionSpec.gripper_close, ActionSpec.gripper_open)
    if unstated and action.space == "joint" and not {"finger_pos", "gripper_pos"} & spec.state.keys():
        del by_kind["gripper"]
    return [by_kind.get(part.kind, config.bound) for part in action.coordinates]


def bounds_for(config: ResidualConfig, spec: EnvSpec, motion: np.ndarray | None = None) -> list[float]:
    """`motion` `[D]` is the mean of `squared_motion`. Without it, these are the widest that they can become."""
    bounds, parts = [], spec.action.coordinates
    for index, (part, given) in enumerate(zip(parts, _given_bounds(config, spec), strict=True)):
        widest = _WIDEST_ROTATION if part.kind == "rotation" else _WIDEST
        if given is not None or motion is None:
            bounds.append(widest if given is None else given)
            continue
        # An error of position may lie in any direction, also in one in which the task needs little motion.
        shared = [place for place, each in enumerate(parts) if each is part] if part.kind == "position" else [index]
        reach = config.motion_bound * np.sqrt(motion[shared].mean()) * (_TARGET_STEPS if is_target(part) else 1.0)
        bounds.append(float(np.clip(reach, _NARROWEST * widest, widest)))
    return bounds


def is_target(part: ActionPart) -> bool:
    return part.mode == "absolute"


def squared_motion(action: ActionSpec, proposed: np.ndarray) -> np.ndarray:
    """`[T, D]`, from the base's T + 1 actions of an episode: each from rest or, for a target, from the one before."""
    targets = [is_target(part) for part in action.coordinates]
    return np.where(targets, np.diff(proposed, axis=0), proposed[:-1] - _rest(action)) ** 2


def _rest(action: ActionSpec) -> np.ndarray:
    middle, half = action.scale
    return -middle / half


def _adds_up(part: ActionPart) -> bool:
    return part.kind in ("position", "rotation", "joints") and part.mode in ("delta", "target_delta", "velocity")


class Corrections:
    """The affine term turns the base's action b into (1 + g)·(b + c) − k·a, where a is the action before.

    Its P numbers are an offset c for each coordinate, and then a gain g and a damping k for each part that is a motion.
    The damping takes off motion that a lagging arm has still to make, as a Smith predictor does. Rotations and
    grippers have none of these.

    The gain applies to c too, so that c alone says where the arm comes to rest. Otherwise a gain would weaken the
    offsets that the search tries, and would seem to be good for that.
    """

    def __init__(
        self, action: ActionSpec, widest: list[float], drift_steps: float | None, rotation_drift_steps: float | None
    ) -> None:
        parts = action.coordinates
        free = np.array([part.kind not in ("rotation", "gripper") for part in parts]) & (np.array(widest) > 0)
        gains = [free & [each is part for each in parts] for part in action.layout if _adds_up(part)]
        self._offsets = torch.eye(action.size)[free]
        self._gains = torch.tensor(np.array([each for each in gains if each.any()]).reshape(-1, action.size)).float()
        self.offsets = len(self._offsets)
        self.size = len(self._offsets) + 2 * len(self._gains)
        self.rest = torch.tensor(_rest(action)).float()
        steps = [rotation_drift_steps if part.kind == "rotation" else drift_steps for part in parts]
        self._steps = torch.tensor(
            [each if each and _adds_up(part) else torch.inf for each, part in zip(steps, parts, strict=True)]
        )
        self._steered = torch.tensor([part.kind != "rotation" for part in parts])

    def terms(self, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each coordinate's c, as a share of its bound, its g and its k. All are `[B, D]`."""
        offsets, gains, dampings = affine.split([len(self._offsets), len(self._gains), len(self._gains)], dim=1)
        parts = self._gains.to(affine)
        return (
            offsets @ self._offsets.to(affine) / LIMIT,
            (_LOG_GAIN * gains @ parts).expm1(),
            _DAMPING * dampings @ parts,
        )

    def affine_term(self, proposed: Tensor, previous: Tensor, affine: Tensor, bounds: Tensor) -> Tensor:
        (offsets, gains, dampings), rest = self.terms(affine), self.rest.to(proposed)
        return (1 + gains) * bounds * offsets + gains * (proposed - rest) - dampings * (previous - rest)

    def limited(self, correction: Tensor, proposed: Tensor, drift: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """What may be executed of `correction`, and the `drift` after it. All but `bounds` are `[B, D]`.

        The drift is the sum of an episode's corrections. A base that moves a position or a joint is steering it, and
        makes up for a correction as for any disturbance, so its motion is taken off the drift. Many policies hardly
        look at the tool's orientation, so nothing is taken off that of a rotation.
        """
        correction = correction.clamp(-bounds, bounds)
        steering = (proposed - self.rest.to(proposed)).abs() * self._steered.to(proposed)
        drift = drift.sign() * (drift.abs() - steering).clamp(min=0)
        most = (self._steps.to(bounds) * bounds).where(bounds > 0, 0.0)
        correction = correction.clamp((-most - drift).clamp(max=0), (most - drift).clamp(min=0))
        return correction, drift + correction
