"""From a policy's action to the target that the safety layer is given."""

import numpy as np

from vla_rl_robot.safety import ArmState
from vla_rl_robot.safety.geometry import turn_between, turned, within
from vla_rl_robot.settings import FrankaSettings

_IDENTITY = np.array([0.0, 0.0, 0.0, 1.0])


class Targets:
    """Of one episode. A delta starts from the state that was observed for it, wherever the arm is by now.

    Rotations add up, as in the tabletop simulator, so that zero holds the orientation and does not let it sag.
    What the arm has not followed of them is saved up only as far as the lead. For the same reason, an axis whose
    delta stays zero keeps the position at which that began.
    """

    def __init__(self, config: FrankaSettings, start: ArmState) -> None:
        self._config, self._action = config, config.action
        self._facing = start.pose[3:]
        self._still: np.ndarray | float = np.nan  # by axis; NaN while it moves

    def target(self, action: np.ndarray, seen: ArmState) -> np.ndarray:
        config, spec, action = self._config, self._action, action.astype(np.float64)
        if spec.space == "joint":
            values = spec.radians_per_unit * action[:7]
            if spec.mode == "delta":
                return self._moved(seen.joints, values)
            return values / config.slowdown if spec.mode == "velocity" else values
        move, turn = spec.metres_per_unit * action[:3], spec.radians_per_unit * action[3:6]
        if spec.mode == "absolute":
            return np.concatenate((move, turned(_IDENTITY, turn)))
        ahead = turn_between(seen.pose[3:], turned(self._facing, turn))
        self._facing = turned(seen.pose[3:], within(ahead, np.zeros(3), config.safety.rotation_lead))
        return np.concatenate((self._moved(seen.pose[:3], move), self._facing))

    def _moved(self, seen: np.ndarray, delta: np.ndarray) -> np.ndarray:
        self._still = np.where(delta != 0, np.nan, np.where(np.isnan(self._still), seen, self._still))
        return np.where(delta != 0, seen + self._config.gain * delta, self._still)

    def closes(self, action: np.ndarray) -> bool:
        return bool(abs(action[-1] - self._action.gripper_close) < abs(action[-1] - self._action.gripper_open))

    def resting(self, seen: ArmState, closed: bool) -> np.ndarray:
        """The action that asks for no motion."""
        spec = self._action
        if spec.mode != "absolute":
            arm = np.zeros(spec.spec.size - 1)
        elif spec.space == "joint":
            arm = seen.joints / spec.radians_per_unit
        else:
            turn = turn_between(_IDENTITY, seen.pose[3:])
            arm = np.concatenate((seen.pose[:3] / spec.metres_per_unit, turn / spec.radians_per_unit))
        return np.append(arm, spec.gripper_close if closed else spec.gripper_open).astype(np.float32)
