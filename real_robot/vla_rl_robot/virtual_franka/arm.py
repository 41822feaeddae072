"""The tabletop simulator as a Franka with a controller, a hand, two cameras and an operator, one tick at a time."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mujoco
import numpy as np

from vla_rl.contracts import Episode
from vla_rl_robot.compliance import Stiffness
from vla_rl_robot.driver import Twist
from vla_rl_robot.safety import ArmState, Space
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.virtual_franka.cameras import Cameras
from vla_rl_robot.virtual_franka.control import ControlLoop
from vla_rl_robot.virtual_franka.controllers import CONTROLLERS, controller_name, reflex_report
from vla_rl_robot.virtual_franka.demonstrator import Demonstrator
from vla_rl_robot.virtual_franka.hand import Goal, Hand
from vla_rl_robot.virtual_franka.tabletop import tabletop, variation
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.sensors import noise_seed
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.world import TabletopWorld

TICK_S = 0.01
GRAVITY = 9.81
_SETTLING_S = 4.0
_SENSE_EVERY = 3  # ticks: 33 Hz, as franka_ros and most cameras have about
_JUDGE_EVERY = 10  # as often as the simulator judges
# The simulator's noise on angles is up to 5 mrad, which no encoder has. This share is up to 0.1 mm at the tool.
_JOINT_NOISE = 0.02
_WRENCH_NOISE = np.repeat([200.0, 20.0], 3)  # per metre of the simulator's noise: up to 0.2 N and 0.02 Nm


class VirtualArm:
    """Like a real controller, it follows its last target for ever. `send` takes a call to a `Node`."""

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
        self._hand = Hand(partial(send, "publish_result"))
        self._scratch = mujoco.MjData(self._world.model)
        self._under_way: deque[tuple[int, str, Any]] = deque()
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
        """The pose or the joints at which the simulator starts `episode`, and whether the gripper is closed."""
        self._spare.reset(episode)
        joints = self._spare.data.qpos[:7].copy()
        return joints if self._takes_joints else self._loop.pose(joints), self._suite.grip is not None

    def lay_out(self, episode: Episode) -> None:
        """The operator's part of a reset. The arm stays where it has been driven."""
        data = self._world.data
        qpos, qvel = data.qpos[:9].copy(), data.qvel[:9].copy()
        self._world.reset(episode, qpos[:7])
        data.qvel[:7] = qvel[:7]
        if self._suite.grip is None:
            data.qpos[7:9], data.qvel[7:9] = qpos[7:], qvel[7:]
        self._adopt(episode)
        self._judging = True

    def teleoperate(self, steering: bool = True) -> None:
        """The scripted expert takes the joystick, or lets go of it."""
        self._teleoperating = steering

    def say(self, word: str) -> None:
        self._send("publish_word", word)

    def tool(self) -> np.ndarray:
        """Its true position."""
        return panda.tool_pose(self._loop.joints())[0]

    def wrench(self) -> np.ndarray:
        """The force and torque `[6]` of the surroundings on the tool, as the arm estimates them, without noise."""
        return self._loop.state["wrench"].copy()

    def set_payload(self, kilograms: float) -> None:
        """Hang a weight on the tool that the arm does not know of."""
        self.push((0.0, 0.0, -GRAVITY * kilograms))

    def push(self, force: Sequence[float]) -> None:
        """A steady force on the tool, on the base's axes, in place of any payload."""
        self._loop.state["load"] = force

    def place_obstacle(self, gap: float = 0.0, direction: Sequence[float] = (0.0, 0.0, -1.0)) -> None:
        """A hard, smooth wall that the tool meets after `gap` metres in `direction`. No camera sees it."""
        normal = -np.array(direction) / np.linalg.norm(direction)
        self._loop.state["wall"] = *normal, normal @ self._loop.pose(self._loop.joints())[:3] - gap

    def remove_obstacle(self) -> None:
        self._loop.state["wall"] = 0

    def guide(self, displacement: Sequence[float]) -> None:
        """Move the tool by hand, which a person can while no controller runs."""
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
        self._under_way.append((self._ticks + self._delay, kind, value))

    def tick(self, now: float) -> None:
        while self._under_way and self._under_way[0][0] <= self._ticks:
            self._obey(*self._under_way.popleft()[1:])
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
        self._cameras = Cameras(world, episode, self._side, round(config.scene.camera_delay_s / TICK_S), self._scratch)
        self._demonstrator = Demonstrator(self._suite, episode, world, config)
        self._delay = round(world.variation.delay_s / TICK_S)
        self._noise = np.random.default_rng(noise_seed("state", episode, 0))

    def _compile(self) -> None:
        """Before anything is timed."""
        self._loop.drive()
        self._demonstrate()
        for frame in self._cameras.capture(0.0, self._roles).values():
            assert frame.data

    def _demonstrate(self) -> tuple[np.ndarray, bool]:
        sent = next((value for _, kind, value in reversed(self._under_way) if kind == "pose"), None)
        owed = self._loop.owed(self._loop.state["target"] if sent is None else np.asarray(sent))
        return self._demonstrator.act(self._hand.closing, owed)

    def _obey(self, kind: str, value: Any) -> None:
        if kind in ("pose", "joints"):
            if (kind == "joints") == self._takes_joints:
                self._loop.aim(value)
        elif kind == "goal":
            self._hand.take(Goal(*value))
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
        """Error recovery, or a transition of the "hardware" or the "controller"."""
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
