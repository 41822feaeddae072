"""The bridge on the virtual Franka, on a simulated clock and with default limits, driven without an environment."""

from dataclasses import dataclass

import numpy as np

from tests.robot.lockstep import Lockstep, robot_config
from vla_rl_robot.safety import Mode, Reason, SafetyConfig

LAWS = ("serl", "franka_ros", "crisp", "franky")
MOVING = 0.01  # m/s: a tenth of the default limit
PERIOD_S = 0.1
_LIMITS = SafetyConfig()


class Station(Lockstep):
    """`path` has the time and the tool's true position at each tick."""

    def __init__(self, law, *arguments):
        self.path = []
        super().__init__(robot_config(f"robot.scene.controller={law}", *arguments))
        self.each_tick = lambda: self.path.append((self.time, *self.arm.tool()))
        self.sleep(1.5)  # a payload has sagged by then

    @property
    def status(self):
        return self.bridge.report(self.time, False)

    def say(self, word):
        self.bridge.say(word)
        self.sleep(0.01)
        return self.status

    def armed(self):
        assert self.say("arm").mode is Mode.RUNNING, self.status.fault
        return self

    def drive(self, step, seconds, close=None):
        """Aim `step` away from the present command, until the time is up or the arm is held."""
        status = self.status
        target = status.command + np.pad(step, (0, 7 - len(step)))
        self.repeat(target, seconds, close)
        return target

    def repeat(self, action, seconds, close=None):
        epoch = self.status.epoch
        for _ in range(round(seconds / PERIOD_S)):
            self.bridge.act(epoch, action, close)
            self.sleep(PERIOD_S)
            if self.status.epoch != epoch:
                break

    def move(self, step):
        """And come to rest there."""
        self.drive(step, np.linalg.norm(step) / 0.05 + 1.0)
        self.bridge.rest()
        self.sleep(1.0)

    def since(self, time):
        """Times `[N]` and positions `[N, 3]`."""
        rows = np.array([row for row in self.path if row[0] >= time])
        return rows[:, 0], rows[:, 1:]

    def commands(self, time=0.0):
        rows = [(when, *value) for when, kind, value in self.sent if kind in ("pose", "joints") and when >= time]
        return np.array(rows).reshape(-1, 8)[:, 0], np.array(rows).reshape(-1, 8)[:, 1:]

    def goals(self):
        """Whether each command to the hand was to close."""
        return [value if kind == "grip" else value[1] for _, kind, value in self.sent if kind in ("goal", "grip")]


@dataclass(frozen=True)
class Stopping:
    """Times are from the fault's deadline."""

    reason: Reason | None
    speed: float  # before the fault
    command_s: float  # until the command changes no more
    tool_s: float  # until the tool stays slower than MOVING
    travel: float  # from the fault on
    back: float  # from its furthest point


def _freeze_bridge(station):
    station.bridge.tick = lambda now: None


def _late_tick(station):
    _freeze_bridge(station)
    station.sleep(_LIMITS.tick_timeout + 0.01)
    del station.bridge.tick


# What happens, its deadline, the reason for the hold, and whether the policy goes on acting.
FAULTS = {
    "end of an episode": (lambda station: station.bridge.rest(), 0.0, None, False),
    "stop": (lambda station: station.bridge.say("stop"), 0.0, Reason.STOP, True),
    "bad action": (lambda station: station.bridge.act(station.status.epoch, [np.nan] * 7), 0, Reason.BAD_ACTION, False),
    "driver unavailable": (lambda station: setattr(station.driver, "unavailable", "No."), 0, Reason.UNAVAILABLE, True),
    "reflex": (lambda station: station.arm.fail("reflex"), 0.0, Reason.REFLEX, True),
    "silent policy": (lambda station: None, _LIMITS.policy_timeout - PERIOD_S, Reason.SILENT_POLICY, False),
    "silent camera": (lambda station: station.arm.fail("wrist"), _LIMITS.frame_timeout, Reason.STALE_FRAME, True),
    "silent state": (lambda station: station.arm.fail("state"), _LIMITS.state_timeout, Reason.STALE_STATE, True),
    "late tick": (_late_tick, _LIMITS.tick_timeout, None, True),
    "dead bridge": (_freeze_bridge, 0.0, None, False),
}


def stopping(law, fault, *arguments, direction=(0.0, 1.0, 0.0)):
    """Strike while the tool moves in `direction` as fast as the default limits let it."""
    station, direction = Station(law, *arguments).armed(), np.array(direction)
    strike, deadline, _, acts = FAULTS[fault]
    station.move(-0.08 * direction)
    target = station.drive(0.4 * direction, 1.0)
    began, epoch, speed = station.time, station.status.epoch, station.status.velocity[:3] @ direction
    strike(station)
    while station.time < began + deadline + 2.0:
        if acts:
            station.bridge.act(epoch, target)
        station.sleep(PERIOD_S)
    (times, places), (sent, commands) = station.since(began), station.commands(began)
    way = (places - places[0]) @ direction
    moving = np.linalg.norm(np.diff(places, axis=0), axis=1) / np.diff(times) > MOVING
    changing = np.abs(np.diff(commands, axis=0)).max(axis=1, initial=0.0) > 1e-5
    found = station.status.fault
    return Stopping(
        reason=found and found.reason,
        speed=speed,
        command_s=max(sent[1:][changing].max(initial=began) - began - deadline, 0.0),
        tool_s=max(times[1:][moving].max(initial=began) - began - deadline, 0.0),
        travel=way.max(),
        back=(np.maximum.accumulate(way) - way).max(),
    )
