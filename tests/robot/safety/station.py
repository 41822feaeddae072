"""The bridge on the virtual Franka, on a simulated clock and with default limits, driven without an environment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import Episode
from vla_rl_robot.safety import Mode, Reason, SafetyConfig

STIFFNESS = {"serl": 2000, "franka_ros": 200, "crisp": 400, "franky": 1000}  # N/m
LAWS = tuple(STIFFNESS)
MOVING = 0.01  # m/s: a tenth of the default limit
PERIOD_S = 0.1
_LIMITS = SafetyConfig()

# The quick tests take only CRISP's law, under which the arm swings most.
each_law = pytest.mark.parametrize(
    "law", [pytest.param(law, marks=() if law == "crisp" else pytest.mark.slow) for law in LAWS]
)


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


def _misreporting(**parts):
    """From now on the arm's states say this, though nothing touches it."""

    def happen(station):
        refresh = station.driver.refresh

        def altered():
            refresh()
            state = station.driver.state
            station.driver.state = replace(state, **{name: change(state) for name, change in parts.items()})

        station.driver.refresh = altered

    return happen


def _late_tick(station):
    _freeze_bridge(station)
    station.sleep(_LIMITS.tick_timeout)
    del station.bridge.tick


class Strike(NamedTuple):
    happen: Callable[[Station], object]
    reason: Reason | None
    deadline: float = 0.0
    acts: bool = True  # whether the policy goes on acting
    back: float = 0.003  # the most that the tool may come back


FAULTS = {
    "end of an episode": Strike(lambda station: station.bridge.rest(), None, acts=False),
    "stop": Strike(lambda station: station.bridge.say("stop"), Reason.STOP),
    "bad action": Strike(
        lambda station: station.bridge.act(station.status.epoch, [np.nan] * 7), Reason.BAD_ACTION, acts=False
    ),
    "driver unavailable": Strike(lambda station: setattr(station.driver, "unavailable", "No."), Reason.UNAVAILABLE),
    "too much torque": Strike(_misreporting(torque=lambda state: np.array([0.0, 0.0, 5.0])), Reason.FORCE),
    "joint near its stop": Strike(
        _misreporting(joints=lambda state: np.append(state.joints[:6], 2.85)), Reason.JOINT_LIMIT
    ),
    "reflex": Strike(lambda station: station.arm.fail("reflex"), Reason.REFLEX),
    "silent policy": Strike(
        lambda station: station.bridge.keep_alive(station.status.epoch),
        Reason.SILENT_POLICY,
        _LIMITS.policy_timeout,
        acts=False,
    ),
    "silent camera": Strike(lambda station: station.arm.fail("wrist"), Reason.STALE_FRAME, _LIMITS.frame_timeout),
    "silent state": Strike(lambda station: station.arm.fail("state"), Reason.STALE_STATE, _LIMITS.state_timeout),
    "malformed state": Strike(_misreporting(pose=lambda state: np.full(7, np.nan)), Reason.BAD_STATE, back=0.004),
    "late tick": Strike(_late_tick, Reason.CLOCK, _LIMITS.tick_timeout),
    "dead bridge": Strike(_freeze_bridge, None, back=np.inf),
}


def stopping(law, fault, *arguments, direction=(0.0, 1.0, 0.0)):
    """Strike while the tool moves in `direction` as fast as the default limits let it."""
    station, direction = Station(law, *arguments).armed(), np.array(direction)
    strike, _, deadline, acts, _ = FAULTS[fault]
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


@dataclass(frozen=True)
class Pressing:
    reason: Reason | None
    most: float  # N, of the contact
    left: float  # a second after the end
    lunge: float  # when the obstacle is then taken away


def pressing(law, speed, *arguments, direction=(0.0, 0.0, -1.0)):
    """Drive into a wall at `speed`, and end the episode at a hold, at the lead or, if it is slow, at 10 N."""
    station, direction = Station(law, *arguments).armed(), np.array(direction)
    station.bridge.set_phase("task")
    station.sleep(1.0)
    station.arm.place_obstacle(0.01, direction)
    free, start, epoch, forces = station.arm.wrench()[:3], station.status.command, station.status.epoch, []
    follow, station.each_tick = station.each_tick, lambda: (follow(), forces.append(force()))

    def force():
        return np.linalg.norm(station.arm.wrench()[:3] - free)

    for step in range(1, round(0.06 / speed / PERIOD_S) + 10):
        station.bridge.act(epoch, start + np.pad(step * speed * PERIOD_S * direction, (0, 4)))
        station.sleep(PERIOD_S)
        if station.status.epoch != epoch or (speed < _LIMITS.translation_speed and force() > 10):
            break
    station.bridge.rest()
    station.sleep(1.0)
    left, place, began, found = force(), station.arm.tool(), station.time, station.status.fault
    station.arm.remove_obstacle()
    station.sleep(2.0)
    return Pressing(
        found and found.reason, max(forces), left, np.linalg.norm(station.since(began)[1] - place, axis=1).max()
    )


def sinking(law, *arguments, picked_up=False, seconds=30.0):
    """How far the tool is below its start, at the end and at most, in an episode of near-zero actions with 0.3 kg.

    The load hangs there from before the arming, or is `picked_up` as the episode begins.
    """
    load = () if picked_up else ("robot.scene.payload_kg=0.3",)
    station = Station(law, "robot.suite=reach", "robot.max_steps=1000", *load, *arguments)
    station.env.reset([0], [Episode("reach", 0, "val", 0)])
    began, random = station.time, np.random.default_rng(0)
    station.arm.set_payload(0.3)
    while station.time < began + seconds:
        step = station.env.step([0], np.float32([[[*random.normal(0, 1e-4, 6), -1]]]))
        assert not step.terminated[0], station.status.fault
    heights = station.since(began)[1][:, 2]
    return heights[0] - heights[-1], heights[0] - heights.min()
