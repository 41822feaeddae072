"""`vla-rl calibrate` on a Franka: small test motions, and the settings that follow from them."""

from vla_rl.contracts import Calibration
from vla_rl_robot.calibration.advice import advise
from vla_rl_robot.calibration.measuring import for_calibration, measure
from vla_rl_robot.env import FrankaEnv
from vla_rl_robot.settings import FrankaSettings


def calibrate(config: FrankaSettings, step_m: float) -> Calibration:
    with for_calibration(config).open() as robot:
        assert isinstance(robot, FrankaEnv)
        measured = measure(config, robot.client, step_m)
    return advise(config, measured)
