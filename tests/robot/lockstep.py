"""The real bridge, safety layer and virtual arm in one process, on a clock that moves only while the robot waits."""

from dataclasses import dataclass

from vla_rl.config.settings import load_settings
from vla_rl.contracts.robot import RobotConfig
from vla_rl_robot.bridge import Bridge
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.env import FrankaEnv
from vla_rl_robot.virtual_franka.arm import TICK_S, VirtualArm
from vla_rl_robot.virtual_franka.relay import ChannelDriver


@dataclass
class _Settings:
    robot: RobotConfig


def robot_config(*arguments):
    chosen = [] if any(each.startswith("robot=") for each in arguments) else ["robot=virtual"]
    return load_settings(_Settings, [*chosen, *arguments]).robot


class _Calls:
    """In place of a child process."""

    def __init__(self, target, now):
        self._target, self._now = target, now

    def ask(self, method, *arguments):
        return getattr(self._target, method)(*((self._now(), *arguments) if method == "report" else arguments))

    tell = ask


class Lockstep:
    """`sent` holds (time, kind, value) of all that reached the arm. `each_tick` may play the operator."""

    def __init__(self, config):
        self.config, self.time, self._ticks, self.sent, self.each_tick = config, 0.0, 0, [], lambda: None
        self.arm = VirtualArm(config, lambda *message: self.bridge.driver.take(*message))
        self.bridge = Bridge(config, lambda say: ChannelDriver(say, self, config.action.commanded))
        client = BridgeClient(config, _Calls(self.bridge, self.now), keyboard=False)
        client.now, client.sleep = self.now, self.sleep
        client.connect()
        self.env = FrankaEnv(config, config.spec(), client, _Calls(self.arm, self.now))

    def now(self):
        return self.time

    def sleep(self, seconds):
        end = self.time + seconds
        while (self._ticks + 1) * TICK_S <= end + 1e-9:
            self._ticks += 1
            self.time = self._ticks * TICK_S
            self.each_tick()
            self.bridge.tick(self.time)
            self.arm.tick(self.time)
        self.time = end

    def waiting(self):
        return False

    def send(self, kind, value):
        self.sent.append((self.time, kind, value))
        self.arm.receive(kind, value)
