"""Driving single episodes of an environment, and comparing what they show."""

from collections.abc import Sequence

import numpy as np

from vla_rl.contracts import Env, Episode, Observation, Step

# Wide enough for float32 physics whose sums depend on the batch, and for a frame's edges that follow from it.
_STATE_TOLERANCE = 1e-3
_GREY_LEVELS, _PIXEL_SHARE = 8, 0.002


class BrokenError(Exception):
    """The simulator breaks the contract. The message says how, and what usually causes it."""


class NotApplicableError(Exception):
    """The check needs something that the simulator does not declare."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise BrokenError(complaint)


def need(condition: object, what: str) -> None:
    if not condition:
        raise NotApplicableError(f"needs {what}")


class Probe:
    """Plays `val` episodes of the first task. `repeatable` says whether an episode can be played twice."""

    def __init__(self, env: Env, repeatable: bool) -> None:
        self.env, self.spec, self.repeatable = env, env.spec, repeatable
        action = self.spec.action
        self.position, self.rotation = action.indices("position"), action.indices("rotation")
        # With two arms, nothing says whose tool the state describes.
        self.steerable = len(self.position) == 3 and action.coordinates[self.position[0]].mode in ("delta", "velocity")
        self.has_gripper = "finger_pos" in self.spec.state and bool(action.grippers)

    def episode(self, index: int) -> Episode:
        return self.spec.episode(self.spec.tasks[0].index, "val", index)

    def start(self, index: int = 0, slot: int = 0) -> Observation:
        return self.env.reset([slot], [self.episode(index)]).on_host()

    def actions(self, count: int, motion: Sequence[float] = ()) -> np.ndarray:
        """`[count, D]`, with the grippers open. `motion` is in shares of half the range: position, rotation, the rest.

        It starts from zero, or for a target from the middle of its range.
        """
        spec = self.spec.action
        middle, half = spec.scale
        action = np.where([part.mode == "absolute" for part in spec.coordinates], middle, 0.0)
        for index, share in zip(
            [*self.position, *self.rotation, *spec.indices("joints", "other")], motion, strict=False
        ):
            action[index] += share * half[index]
        for index, (opens, _) in spec.grippers.items():
            action[index] = opens
        return np.tile(action.astype(np.float32), (count, 1))

    def away(self, count: int, side: float = 1.0) -> np.ndarray:
        """Actions that leave the start visibly, and upwards, where there is nothing to hit."""
        return self.actions(count, (0.5 * side, 0.5 * side, 0.3))

    def step(self, actions: np.ndarray, slots: Sequence[int] = (0,)) -> Step:
        return self.env.step(slots, np.stack([actions] * len(slots)))

    def run(self, actions: np.ndarray, chunk: int | None = None, slot: int = 0) -> Observation:
        """What `slot` shows after `actions`, or at its end if that comes first."""
        chunk = chunk or len(actions)
        for first in range(0, len(actions), chunk):
            step = self.step(actions[first : first + chunk], [slot])
            if ended(step):
                break
        return step.observation.on_host()


def ended(step: Step, row: int = 0) -> bool:
    return bool(step.terminated[row] or step.truncated[row])


def distances(one: Observation, other: Observation) -> dict[str, float]:
    """By camera and state field, in units of what counts as no difference."""
    gaps = {}
    for role, frames in one.images.items():
        changed = np.abs(frames.astype(np.int16) - other.images[role]).max(axis=-1) > _GREY_LEVELS
        gaps[f"the {role} camera"] = float(changed.mean()) / _PIXEL_SHARE
    for name, values in one.state.items():
        gap = np.abs(values - other.state[name]).max()
        if name == "eef_quat":
            gap = min(gap, np.abs(values + other.state[name]).max())
        gaps[name] = float(gap) / _STATE_TOLERANCE
    return gaps


def differing(one: Observation, other: Observation) -> str:
    """The cameras and state fields that differ, as a list in words."""
    return ", ".join(name for name, gap in distances(one, other).items() if not gap <= 1)
