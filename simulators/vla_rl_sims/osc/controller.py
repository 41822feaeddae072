"""The state of robosuite's OSC_POSE controller and Panda gripper."""

from typing import Any, NamedTuple

import numpy as np

from vla_rl_sims.osc.quiet_import import import_robosuite
from vla_rl_sims.osc.torques import JOINTS, exact_torques, lean_torques, prepare

_TRANSFORMS = import_robosuite(None).utils.transform_utils  # its rotations pass through float32
_SCALE = np.array([0.05, 0.05, 0.05, 0.5, 0.5, 0.5])  # metres and radians per unit of action


class Reading(NamedTuple):
    """What the controller reads of `MjData`: views, or copies of an earlier moment."""

    qpos: np.ndarray
    qvel: np.ndarray
    position: np.ndarray  # of the tool
    rotation: np.ndarray  # [3, 3]
    axes: np.ndarray  # `cdof`: each joint's motion about `centre`
    centre: np.ndarray
    inertia: np.ndarray  # `qM`

    @classmethod
    def of(cls, model: Any, data: Any, site: int) -> "Reading":
        centre = data.subtree_com[model.body_rootid[model.site_bodyid[site]]]
        rotation = data.site_xmat[site].reshape(3, 3)
        return cls(data.qpos, data.qvel, data.site_xpos[site], rotation, data.cdof, centre, data.qM)

    def copy(self) -> "Reading":
        return Reading(*(values.copy() for values in self))


class Controller:
    """One episode's goals. Its posture is the arm's at the reset, whatever state is loaded afterwards."""

    def __init__(self, at_reset: Reading, limits: np.ndarray) -> None:
        self.stale: Reading | None = at_reset  # robosuite's first physics step still acts on this
        self.goal = np.vstack([at_reset.rotation, at_reset.position])
        self.fingers = np.zeros(2)  # their targets, in [-1, 1]
        self.grip = 0.0  # +1 closes
        self._posture, self._limits = at_reset.qpos[:JOINTS].copy(), limits
        self._terms = np.zeros((JOINTS + 6, JOINTS))

    def aim(self, action: np.ndarray, reading: Reading) -> None:
        change = np.clip(action[:6], -1.0, 1.0) * _SCALE
        if change[3:].any():  # otherwise the earlier goal stays
            self.goal[:3] = np.dot(_TRANSFORMS.quat2mat(_TRANSFORMS.axisangle2quat(change[3:])), reading.rotation)
        self.goal[3] = reading.position + change[:3]
        self.grip = float(np.sign(action[6]))

    def drive(self, reading: Reading, bias: np.ndarray, ctrl: np.ndarray, exact: bool) -> None:
        """Set `ctrl` for one physics step."""
        qpos, qvel, position, rotation, axes, centre, inertia = reading
        prepare(axes, centre, position, inertia, self.grip, self._limits, self.fingers, self._terms, ctrl)
        arguments = qpos, qvel, position, rotation, bias, self.goal, self._posture, self._terms, self._limits, ctrl
        if exact or not lean_torques(*arguments):
            exact_torques(*arguments)
