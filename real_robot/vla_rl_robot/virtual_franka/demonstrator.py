"""The virtual operator's hand on the joystick: the tabletop's scripted expert, for an arm that lags."""

import numpy as np

from vla_rl.contracts import Episode
from vla_rl_robot.settings import FrankaSettings
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.expert import Expert
from vla_rl_sims.tabletop.suites import Suite
from vla_rl_sims.tabletop.world import TabletopWorld

_GAIN = 3.5  # per second, on what is left: the command follows the joystick about 0.15 s late
_HASTE = 0.9  # of the speed limit. At the limit the command falls behind, and then runs on.
_LANDING, _BRAKING = 0.015, 1.0  # the fastest descent in m/s, at the goal and per metre above it
_CLOSE_ENOUGH = np.repeat([0.0005, 0.005], 3)  # metres and radians


class Demonstrator:
    """It steers the command, as a person learns to. Steering the tool itself would overshoot."""

    def __init__(self, suite: Suite, episode: Episode, world: TabletopWorld, config: FrankaSettings) -> None:
        self._world, self._expert, self._config = world, Expert(suite, episode, 0.0), config

    def act(self, closing: bool, owed: np.ndarray) -> tuple[np.ndarray, bool]:
        """The joystick's deflection `[6]`, and whether to close. `owed`: the motion that is commanded already."""
        qpos = self._world.data.qpos
        tool, rotation, _ = panda.tool_pose(qpos[:7])
        move, yaw, gripper = self._expert.intent(tool, rotation, qpos[7] + qpos[8], closing, self._world.landmarks())
        turn = panda.turn_between(rotation, panda.turn(np.array([0.0, 0.0, yaw])) @ panda.DOWN)
        left = np.concatenate((move, turn)) - owed
        return self._deflection(left, height=max(-move[2], 0.0)), gripper > 0

    def _deflection(self, left: np.ndarray, height: float) -> np.ndarray:
        config, velocity = self._config, _GAIN * left
        velocity[2] = max(velocity[2], -_LANDING - _BRAKING * height)  # an impact would trip the force limit
        for part, limit in ((slice(3), config.safety.translation_speed), (slice(3, 6), config.safety.rotation_speed)):
            velocity[part] /= max(1.0, float(np.linalg.norm(velocity[part])) / (_HASTE * limit))
        units = np.repeat([config.action.metres_per_unit, config.action.radians_per_unit], 3)
        size = np.clip(np.abs(velocity) * config.period_s / units, 1.1 * config.deadband, 1.0)
        return np.where(np.abs(left) > _CLOSE_ENOUGH, np.copysign(size, velocity), 0.0)
