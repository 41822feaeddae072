"""The virtual Franka: the tabletop simulator with a controller, a hand, cameras and an operator, and its process."""

import copy
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import mujoco
import numpy as np

from vla_rl.contracts import Episode
from vla_rl.process import Channel
from vla_rl_robot.driver import Stiffness, Twist
from vla_rl_robot.safety import ArmState, Space
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.virtual_franka.control import ControlLoop
from vla_rl_robot.virtual_franka.controllers import CONTROLLERS, controller_name, reflex_report
from vla_rl_robot.virtual_franka.devices import HandGoal, VirtualCameras, VirtualHand
from vla_rl_robot.virtual_franka.tabletop import tabletop, variation
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.expert import Expert
from vla_rl_sims.tabletop.suites import SUITES, Suite
from vla_rl_sims.tabletop.variation import noise_seed
from vla_rl_sims.tabletop.world import TabletopWorld

TICK_S = 0.01
GRAVITY = 9.81
_SETTLING_S = 4.0
_SENSE_EVERY = 3  # ticks: 33 Hz, as franka_ros and most cameras have about
_JUDGE_EVERY = 10  # as often as the simulator judges
# The simulator's noise on angles is up to 5 mrad, which no encoder has. This share is up to 0.1 mm at the tool.
_JOINT_NOISE = 0.02
_WRENCH_NOISE = np.repeat([200.0, 20.0], 3)  # per metre of the simulator's noise: up to 0.2 N and 0.02 Nm

_GAIN = 3.5  # per second, on what is left: the command follows the joystick about 0.15 s late
_SPEED_SHARE = 0.9  # of the speed limit. At the limit the command falls behind, and then runs on.
_LANDING, _BRAKING = 0.015, 1.0  # the fastest descent in m/s, at the goal and per metre above it
_CLOSE_ENOUGH = np.repeat([0.0005, 0.005], 3)  # metres and radians

_MAX_BEHIND_S = 0.2  # on a busier machine, simulated time runs slow
_BACKLOG = 64  # messages; a real arm does not wait for its listeners either


class VirtualArm:
    """Advances by `TICK_S` at each `tick`. Like a real controller, it follows its last target for ever.

    It reports by `send(method, *arguments)`, where `method` is one of `VirtualNode`'s.
    """

    def __init__(self, config: FrankaSettings, send: Callable[..., None]) -> None:
        settings, scene = tabletop(config), config.scene
        self._config, self._send, self._side = config, send, settings.image_size
        self._world = TabletopWorld(settings.suite, self._side, variation(config))
        self._spare = TabletopWorld(settings.suite, self._side)
        self._suite, self._roles = SUITES[settings.suite], list(config.sources())
        self._steps = round(TICK_S / self._suite.timestep)
        self._takes_joints = config.action.commanded is not Space.POSE
        offset = np.array(scene.tool_offset or (0, 0, 0), float)
        self._loop = ControlLoop(CONTROLLERS[controller_name(config)], self._takes_joints, offset)
        self._hand = VirtualHand(partial(send, "publish_result"))
        self._scratch = mujoco.MjData(self._world.model)
        self._in_flight: deque[tuple[int, str, Any]] = deque()
        self._ticks, self._clock = 0, 0.0
        self._judging = self._teleoperating = False
        self._failed: set[str] = set()

        self._report = reflex_report(config)
        self._error = False  # a reflex that has not been recovered from
        self._hardware = self._controller = True  # whether ros2_control has each active
        self.reflexes = 0

        first = Episode(settings.suite, 0, "train", 0)
        self._world.reset(first)
        self._adopt(first)
        self._loop.start()
        if scene.payload_kg:  # it has hung there since before anybody connected
            self.set_payload(scene.payload_kg)
            self._advance(round(_SETTLING_S / self._suite.timestep))
            self._adopt(first)
        self._state = self._measure(0.0)
        self._compile()

    def start_of(self, episode: Episode) -> tuple[np.ndarray, bool]:
        """Return the pose or joint angles `[7]` at which `episode` starts, and whether the gripper is closed there."""
        self._spare.reset(episode)
        joints = self._spare.data.qpos[:7].copy()
        return joints if self._takes_joints else self._loop.pose(joints), self._suite.grip is not None

    def lay_out(self, episode: Episode) -> None:
        """Place the objects for `episode`, as an operator would. The arm stays where it has been driven."""
        data = self._world.data
        qpos, qvel = data.qpos[:9].copy(), data.qvel[:9].copy()
        self._world.reset(episode, qpos[:7])
        data.qvel[:7] = qvel[:7]
        if self._suite.grip is None:
            data.qpos[7:9], data.qvel[7:9] = qpos[7:], qvel[7:]
        self._adopt(episode)
        self._judging = True

    def teleoperate(self, steering: bool = True) -> None:
        """Let the scripted expert steer, or stop it."""
        self._teleoperating = steering

    def say(self, word: str) -> None:
        self._send("publish_word", word)

    def tool(self) -> np.ndarray:
        """Return the tool's true position `[3]`."""
        return panda.tool_pose(self._loop.joints())[0]

    def wrench(self) -> np.ndarray:
        """Return the external force and torque `[6]` on the tool, as the arm estimates them, without noise."""
        return self._loop.state["wrench"].copy()

    def set_payload(self, kilograms: float) -> None:
        """Hang a weight on the tool that the arm does not know of."""
        self.push((0.0, 0.0, -GRAVITY * kilograms))

    def push(self, force: Sequence[float]) -> None:
        """Apply a steady `force` `[3]` to the tool, on the base's axes, in place of any payload."""
        self._loop.state["load"] = force

    def place_obstacle(self, gap: float = 0.0, direction: Sequence[float] = (0.0, 0.0, -1.0)) -> None:
        """Place a hard, smooth wall that the tool meets after `gap` metres in `direction`. No camera sees it."""
        normal = -np.array(direction) / np.linalg.norm(direction)
        self._loop.state["wall"] = *normal, normal @ self._loop.pose(self._loop.joints())[:3] - gap

    def remove_obstacle(self) -> None:
        self._loop.state["wall"] = 0

    def guide(self, displacement: Sequence[float]) -> None:
        """Move the tool by `displacement` `[3]`, as a person can by hand. It has no effect while a controller runs."""
        joints = self._loop.joints()
        position, rotation, _ = panda.tool_pose(joints)
        if not self._controlled():
            limits = self._world.model.jnt_range
            self._world.data.qpos[:7] = panda.solve_joints(joints, position + displacement, rotation, limits, 6)
            self._loop.hold()

    def fail(self, part: str) -> None:
        """Cause a "reflex", make the "hand" refuse its goals, or silence the "state" or a camera, until `mend`."""
        if part == "reflex":
            self._reflex()
        else:
            self._failed.add(part)
            self._hand.refusing = "hand" in self._failed

    def mend(self) -> None:
        self._failed.clear()
        self._hand.refusing = False

    def receive(self, kind: str, value: Any) -> None:
        """Take a message of a kind that `VirtualNode` lists, and obey it after the scene's delay."""
        self._in_flight.append((self._ticks + self._delay, kind, value))

    def tick(self, now: float) -> None:
        while self._in_flight and self._in_flight[0][0] <= self._ticks:
            self._obey(*self._in_flight.popleft()[1:])
        self._hand.advance(TICK_S)
        self._advance(self._steps)
        self._cameras.tick()
        self._ticks += 1
        if self._hardware:
            self._clock += TICK_S
        succeeded = self._judging and self._ticks % _JUDGE_EVERY == 0 and self._world.succeeded()
        if succeeded or self._ticks % _SENSE_EVERY == 0:  # an episode's last frame must show its success
            self._sense(now)
        if succeeded:
            self._judging = False
            self.say("success")

    def _advance(self, steps: int) -> None:
        for _ in range(steps):
            if self._loop.drive():
                self._reflex()
            self._world.advance(1)

    def _adopt(self, episode: Episode) -> None:
        """Take over the world at the start of `episode`."""
        world, config = self._world, self._config
        world.model = copy.copy(world.model)  # the plain one is shared
        self._hand.attach(world.model, world.data)
        if self._suite.grip is not None:
            self._hand.hand_over(config.gripper.speed, config.gripper.force)
        self._loop.attach(world.model, world.data)
        self._cameras = VirtualCameras(
            world, episode, self._side, round(config.scene.camera_delay_s / TICK_S), self._scratch
        )
        self._demonstrator = Demonstrator(self._suite, episode, world, config)
        self._delay = round(world.variation.delay_s / TICK_S)
        self._noise = np.random.default_rng(noise_seed("state", episode, 0))

    def _compile(self) -> None:
        """Run each Numba function once, before anything is timed."""
        self._loop.drive()
        self._demonstrate()
        for frame in self._cameras.capture(0.0, self._roles).values():
            assert frame.data

    def _demonstrate(self) -> tuple[np.ndarray, bool]:
        sent = next((value for _, kind, value in reversed(self._in_flight) if kind == "pose"), None)
        owed = self._loop.owed(self._loop.state["target"] if sent is None else np.asarray(sent))
        return self._demonstrator.act(self._hand.closing, owed)

    def _obey(self, kind: str, value: Any) -> None:
        if kind in ("pose", "joints"):
            if (kind == "joints") == self._takes_joints:
                self._loop.aim(value)
        elif kind == "goal":
            self._hand.take(HandGoal(*value))
        elif kind == "grip":
            self._hand.adapt(value)
        elif kind == "stiffness":
            stiffness, damping = (value, None) if isinstance(value, Stiffness) else (Stiffness(*value[:2]), value[2:])
            self._loop.set_stiffness(stiffness, damping or None)
        else:
            self._switch(kind, value)

    def _controlled(self) -> bool:
        return self._hardware and self._controller and not self._error

    def _reflex(self) -> None:
        if self._error:
            return
        self._error, self.reflexes = True, self.reflexes + 1
        self._hardware = self._report == "mode"
        if self._report == "silent":
            self._controller = False
        self._loop.stop(restarts=self._report != "frozen")

    def _switch(self, kind: str, active: bool | None) -> None:
        """Do error recovery, or a transition of the "hardware" or the "controller"."""
        before = self._controlled()
        if kind == "recover":
            self._error = False
        elif kind == "hardware":
            self._hardware = bool(active) and (self._hardware or not self._error)
        else:
            self._controller = bool(active) and (self._controller or self._hardware)
        if self._controlled() and not before:
            self._loop.start()
        elif not self._controlled() and (before or not self._controller):
            self._loop.stop(restarts=not self._controller)
        self._send("publish_lifecycle", self._hardware, self._controller, self._clock)

    def _measure(self, now: float) -> ArmState:
        joints, wrench, variation = self._loop.joints(), self.wrench(), self._world.variation
        if variation.angle_noise or variation.position_noise:
            noise = self._noise.standard_normal(13)
            joints += _JOINT_NOISE * variation.angle_noise * noise[:7]
            wrench += variation.position_noise * _WRENCH_NOISE * noise[7:]
        return ArmState(now, self._loop.pose(joints), joints, wrench[:3], self._error, wrench[3:])

    def _sense(self, now: float) -> None:
        state: ArmState | None = None
        if self._hardware:
            state = self._state = self._measure(now)
        elif self._report == "frozen":
            state = replace(self._state, stamp=now)
        frames = self._cameras.capture(now, [role for role in self._roles if role not in self._failed])
        self._send("publish_lifecycle", self._hardware, self._controller, self._clock)
        self._send("publish", None if "state" in self._failed else state, self._hand.width, frames)
        if self._teleoperating and self._judging:
            motion, close = self._demonstrate()
            self._send("publish_twist", Twist(now, motion))
            self.say("close" if close else "open")


class Demonstrator:
    """The tabletop's scripted expert on a joystick. It steers the command, as steering a lagging tool overshoots."""

    def __init__(self, suite: Suite, episode: Episode, world: TabletopWorld, config: FrankaSettings) -> None:
        self._world, self._expert, self._config = world, Expert(suite, episode, 0.0), config

    def act(self, closing: bool, owed: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the joystick's deflection `[6]`, and whether to close. `owed` `[6]` is motion already commanded."""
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
            velocity[part] /= max(1.0, float(np.linalg.norm(velocity[part])) / (_SPEED_SHARE * limit))
        units = np.repeat([config.action.metres_per_unit, config.action.radians_per_unit], 3)
        size = np.clip(np.abs(velocity) * config.period_s / units, 1.1 * config.deadband, 1.0)
        return np.where(np.abs(left) > _CLOSE_ENOUGH, np.copysign(size, velocity), 0.0)


def serve(descriptor: int, listener: int) -> None:
    """Run the virtual Franka in real time. `listener` is the channel to the bridge, or to a ROS node."""
    parent, other = Channel(descriptor), Channel(listener)
    outgoing: queue.Queue[tuple[Any, ...]] = queue.Queue()

    def send(kind: str, *values: Any) -> None:
        if outgoing.qsize() < _BACKLOG or kind == "publish_result":  # a result is not repeated
            outgoing.put((kind, *values))

    def forward() -> None:
        with suppress(OSError):
            while True:
                other.send(outgoing.get())

    (config,) = parent.receive()
    arm = VirtualArm(config, send)
    threading.Thread(target=forward, daemon=True).start()
    parent.send((None, None))
    links, due = [parent.connection, other.connection], time.monotonic()
    with suppress(EOFError, ConnectionError):
        while True:
            ready = wait(links, max(due - time.monotonic(), 0.0))
            if parent.connection in ready:
                method, *arguments = parent.receive()
                parent.send((None, getattr(arm, method)(*arguments)))
            if other.connection in ready:
                try:
                    arm.receive(*other.receive())
                except (EOFError, OSError):  # the arm outlives a dead bridge
                    links.remove(other.connection)
            elif (now := time.monotonic()) >= due:
                arm.tick(now)
                due = max(due + TICK_S, now - _MAX_BEHIND_S)
