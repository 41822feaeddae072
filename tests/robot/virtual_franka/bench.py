"""The virtual arm by itself, with nothing in place of the bridge."""

import numpy as np

from tests.robot.lockstep import robot_config
from vla_rl_robot.virtual_franka.arm import TICK_S, VirtualArm

LAWS = ("serl", "franka_ros", "crisp", "franky")


class Bench:
    """Its attributes hold the latest of what a node would publish. `results` has the hand's, by number."""

    def __init__(self, *arguments):
        self.time, self.results = 0.0, {}
        self.arm = VirtualArm(robot_config(*arguments), self._take)
        self.run(0.03)

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.time += TICK_S
            self.arm.tick(self.time)

    def do(self, kind, value, seconds=0.03):
        self.arm.receive(kind, value)
        self.run(seconds)

    def shifted(self, x=0.0, y=0.0, z=0.0):
        return self.state.pose + np.array([x, y, z, 0, 0, 0, 0])

    def _take(self, kind, *values):
        if kind == "publish":
            self.state, self.width, self.frames = values
        elif kind == "publish_lifecycle":
            self.hardware, self.controller, self.clock = values
        elif kind == "publish_result":
            self.results[values[0]] = values[1]


def under(law, *arguments):
    return Bench(f"robot.scene.controller={law}", *arguments)
