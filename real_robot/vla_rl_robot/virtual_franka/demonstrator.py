"""The virtual operator's hand on the joystick: the tabletop's scripted expert, for an arm that lags."""

import numpy as np

from vla_rl.contracts import Episode
from vla_rl_robot.virtual_franka.control import ControlLoop
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.expert import Expert
from vla_rl_sims.tabletop.suites import Suite
from vla_rl_sims.tabletop.world import TabletopWorld

_LAG_S = 0.15  # from the joystick to the controller's target, beside the scene's delay
_UNITS = np.repeat([panda.ACTION.metres_per_unit, panda.ACTION.radians_per_unit], 3)


class Demonstrator:
    """It steers the controller's target, as a person learns to: steering the tool itself would overshoot."""

    def __init__(self, suite: Suite, episode: Episode, world: TabletopWorld, loop: ControlLoop) -> None:
        self._world, self._loop, self._expert = world, loop, Expert(suite, episode, 0.0)
        self._gain = 0.5 / (panda.ACTION.rate_hz * (_LAG_S + world.variation.delay_s))

    def act(self, closing: bool) -> tuple[np.ndarray, bool]:
        """The joystick's deflection `[6]`, and whether the gripper is to be closed."""
        qpos = self._world.data.qpos
        tool, rotation, _ = panda.tool_pose(qpos[:7])
        move, yaw, gripper = self._expert.intent(tool, rotation, qpos[7] + qpos[8], closing, self._world.landmarks())
        turn = panda.turn_between(rotation, panda.turn(np.array([0.0, 0.0, yaw])) @ panda.DOWN)
        motion = self._gain * (np.concatenate((move, turn)) - self._loop.owed()) / _UNITS
        return motion / max(1.0, np.abs(motion).max()), gripper > 0
