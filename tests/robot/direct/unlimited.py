"""`unlimited.py HOST SPACE`, for the franky environment: one large step, straight to the driver."""

import json
import sys
import time

import numpy as np

from vla_rl_robot.direct import FrankaDirectConfig
from vla_rl_robot.safety import SafetyConfig
from vla_rl_robot.settings import ActionConfig

host, space = sys.argv[1:]
action, safety = ActionConfig(space=space), SafetyConfig(arm="fr3")
driver = FrankaDirectConfig(host=host, waive_realtime=True, action=action, safety=safety).connect(print)
deadline, target = time.monotonic() + 30, None
while time.monotonic() < deadline and not (driver.state and driver.state.reflex):
    time.sleep(0.01)
    driver.refresh()
    if driver.state is not None:
        if target is None:
            target = np.array([0.1, 0.5, 0.3, 0.6, 0.8, 0.0, 0.0]) if space == "cartesian" else driver.state.joints + 1
        driver.command(target, holding=False)
print(json.dumps(driver.state.reflex))
driver.close()
