"""The product's lockstep, with what tests need to watch and to play the operator."""

from dataclasses import dataclass

from vla_rl.config.settings import load_settings
from vla_rl.contracts import RobotConfig
from vla_rl_robot import lockstep

_PATIENCE_S = 300


@dataclass
class _Settings:
    robot: RobotConfig


def robot_config(*arguments):
    chosen = [] if any(each.startswith("robot=") for each in arguments) else ["robot=virtual"]
    return load_settings(_Settings, [*chosen, *arguments]).robot


class Lockstep(lockstep.Lockstep):
    """`sent` holds (time, kind, value) of all that reached the arm. `each_tick` may play the operator."""

    def __init__(self, config):
        self.sent, self.each_tick = [], lambda: None
        super().__init__(config, config.spec())

    def now(self):
        return self.time

    def send(self, message):
        self.sent.append((self.time, *message))
        super().send(message)

    def _tick_bridge(self):
        assert self.time < _PATIENCE_S, "the robot waits for something that the test never does"
        self.each_tick()
        super()._tick_bridge()
