"""Where a plan's relative actions start from."""

from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import ActionSpec, InputError, Observation


@dataclass(frozen=True)
class Path:
    """Reads a plan's deltas as a path from the observation that produced it. The other coordinates pass as they are."""

    field: str  # of the state
    size: int  # the leading coordinates of an action that move it
    unit: float  # metres or radians

    def position(self, observation: Observation) -> np.ndarray:
        """A copy, in units of an action."""
        if self.field not in observation.state:
            raise InputError(f"robot.anchor=chunk needs the state field '{self.field}'. Leave it out.")
        return observation.state[self.field][0, : self.size].astype(np.float64) / self.unit

    def rest(self, actions: np.ndarray, start: np.ndarray, done: int, observation: Observation) -> np.ndarray:
        """`actions[done:]`, of which the first leads from `observation` to its own point on the path from `start`."""
        # A robot clips each delta, so the path is that of the clipped ones.
        point = start + actions[: done + 1, : self.size].clip(-1, 1).sum(axis=0, dtype=np.float64)
        rest = actions[done:].copy()
        rest[0, : self.size] = (point - self.position(observation)).clip(-1, 1)
        return rest


def path_for(anchor: str, action: ActionSpec) -> Path | None:
    """None unless deltas start from their chunk's observation."""
    if anchor != "chunk":
        return None
    arm = action.layout[0]
    if arm.mode == "delta" and arm.unit and (arm.kind == "joints" or (arm.kind, arm.frame) == ("position", "base")):
        return Path("joint_pos" if arm.kind == "joints" else "eef_pos", arm.size, arm.unit)
    raise InputError(
        "robot.anchor=chunk needs deltas of the joints or in the base's frame, and the policy's actions have "
        f"mode={action.mode}, space={action.space} and frame={action.frame}. Leave it out."
    )
