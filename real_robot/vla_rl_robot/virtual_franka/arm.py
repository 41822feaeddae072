"""The tabletop simulator as an arm with a controller, two cameras and an operator, one tick at a time."""

from collections import deque
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from vla_rl.contracts import Episode
from vla_rl_robot.driver import Frame, Twist
from vla_rl_robot.safety import ArmState, Space
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.virtual_franka.tabletop import tabletop, variation
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.world import TabletopWorld

TICK_S = 0.01
_SENSE_EVERY = 3  # ticks: 33 Hz, as franka_ros and most cameras have about
_JUDGE_EVERY = 10  # as often as the simulator judges


class VirtualArm:
    """Like a real controller, it follows its last target for ever. `send` takes a call to a `Node`."""

    def __init__(self, config: FrankaSettings, send: Callable[..., None]) -> None:
        settings = tabletop(config)
        self._world = TabletopWorld(settings.suite, settings.image_size, variation(config))
        self._spare = TabletopWorld(settings.suite, settings.image_size)
        self._send, self._roles, self._space = send, list(config.sources()), config.action.commanded
        self._hand = [self._world.model.body(name).id for name in ("hand", "left_finger", "right_finger")]
        self._side = settings.image_size
        self._under_way: deque[tuple[int, str, Any]] = deque()
        self._ticks = 0
        self._judging = self._teleoperating = False
        self._failed: set[str] = set()
        self._world.reset(Episode(settings.suite, 0, "train", 0))
        self._steps = round(TICK_S / self._world.model.opt.timestep)
        self._world.observe()  # compiles, before anything is timed
        self._world.expert_action(0.0)

    def start_of(self, episode: Episode) -> tuple[np.ndarray, bool]:
        """The pose or the joints at which the simulator starts `episode`, and whether the gripper is closed."""
        self._spare.reset(episode)
        joints = self._spare.data.qpos[:7].copy()
        position, rotation, _ = panda.tool_pose(joints)
        pose = np.concatenate((position, Rotation.from_matrix(rotation).as_quat()))
        return pose if self._space is Space.POSE else joints, bool(self._spare.data.ctrl[7] == 0)

    def lay_out(self, episode: Episode) -> None:
        """The operator's part of a reset. The arm has been driven to within millimetres of where it is put."""
        self._world.reset(episode)
        self._under_way.clear()
        self._judging = True

    def teleoperate(self) -> None:
        """The scripted expert takes the joystick."""
        self._teleoperating = True

    def say(self, word: str) -> None:
        self._send("publish_word", word)

    def tool(self) -> np.ndarray:
        """Its true position."""
        return panda.tool_pose(self._world.data.qpos[:7])[0]

    def fail(self, part: str) -> None:
        """Silence the "state" or a camera for good, or cause a "reflex"."""
        self._failed.add(part)
        if part == "reflex":
            self._world.data.ctrl[:7] = self._world.data.qpos[:7]

    def receive(self, kind: str, value: Any) -> None:
        self._under_way.append((self._ticks + round(self._world.variation.delay_s / TICK_S), kind, value))

    def tick(self, now: float) -> None:
        while self._under_way and self._under_way[0][0] <= self._ticks:
            self._obey(*self._under_way.popleft()[1:])
        self._world.advance(self._steps)
        self._ticks += 1
        succeeded = self._judging and self._ticks % _JUDGE_EVERY == 0 and self._world.succeeded()
        if succeeded or self._ticks % _SENSE_EVERY == 0:  # an episode's last frame must show its success
            self._sense(now)
        if succeeded:
            self._judging = False
            self.say("success")

    def _obey(self, kind: str, value: Any) -> None:
        data, limits = self._world.data, self._world.model.jnt_range
        if kind == "recover":
            self._failed.discard("reflex")
        elif kind == "grip":
            data.ctrl[7:9] = 0.0 if value else panda.FINGER_OPEN
        elif "reflex" in self._failed:
            return
        elif kind == "joints":
            data.ctrl[:7] = value
        else:
            position, rotation = np.array(value[:3], float), Rotation.from_quat(value[3:]).as_matrix()
            data.ctrl[:7] = panda.solve_joints(data.qpos[:7], position, rotation, limits, panda.ITERATIONS)

    def _sense(self, now: float) -> None:
        world = self._world
        images, fields = world.observe()
        mujoco.mj_rnePostConstraint(world.model, world.data)
        pose, force = (
            np.concatenate((fields["eef_pos"], fields["eef_quat"])),
            world.data.cfrc_ext[self._hand, 3:].sum(0),
        )
        state = ArmState(now, pose, fields["joint_pos"], force, "reflex" in self._failed)
        frames = {
            role: Frame(now, images[role].tobytes(), "rgb8", self._side, self._side, 3 * self._side)
            for role in self._roles
            if role not in self._failed
        }
        width = float(fields["finger_pos"][0] - fields["finger_pos"][1])
        self._send("publish", None if "state" in self._failed else state, width, frames)
        if self._teleoperating and self._judging:
            action = world.expert_action(0.0)
            self._send("publish_twist", Twist(now, action[:6]))
            self.say("close" if action[6] > 0 else "open")
