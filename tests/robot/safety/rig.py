"""A stand-in bridge and arm. Its kinematics and rotations share no code with the safety layer."""

import numpy as np
from scipy.spatial.transform import Rotation

from vla_rl_robot.safety import ArmState, Mode, SafetyConfig, Space, Supervisor

HOME = np.array([0.0, -0.1, 0.0, -2.1, 0.0, 2.0, np.pi / 4])
DOWN = Rotation.from_quat([1.0, 0.0, 0.0, 0.0])

# The joint origins of franka_description's URDF: a translation, then quarter turns about x.
ORIGINS = np.tile(np.eye(4), (7, 1, 1))
ORIGINS[:, :3, 3] = [
    (0, 0, 0.333),
    (0, 0, 0),
    (0, -0.316, 0),
    (0.0825, 0, 0),
    (-0.0825, 0.384, 0),
    (0, 0, 0),
    (0.088, 0, 0),
]
ORIGINS[:, :3, :3] = Rotation.from_rotvec(np.outer([0, -1, 1, 1, -1, 1, 1], [np.pi / 2, 0, 0])).as_matrix()
HAND = np.eye(4)
HAND[:3, :3], HAND[2, 3] = Rotation.from_rotvec([0, 0, -np.pi / 4]).as_matrix(), 0.2104


def tool_poses(joints):
    """`[n, 7]` poses for `[n, 7]` joints."""
    turns = np.tile(np.eye(4), (len(joints), 7, 1, 1))
    turns[..., 0, 0] = turns[..., 1, 1] = np.cos(joints)
    turns[..., 1, 0], turns[..., 0, 1] = np.sin(joints), -np.sin(joints)
    frames = np.eye(4)
    for index in range(7):
        frames = frames @ ORIGINS[index] @ turns[:, index]
    frames = frames @ HAND
    return np.hstack((frames[:, :3, 3], Rotation.from_matrix(frames[:, :3, :3]).as_quat()))


def pose(position=(0.5, 0.0, 0.3), turn=(0.0, 0.0, 0.0)):
    return np.concatenate((position, (Rotation.from_rotvec(turn) * DOWN).as_quat()))


def angles(first, second):
    return (Rotation.from_quat(first[..., 3:]) * Rotation.from_quat(second[..., 3:]).inv()).magnitude()


class Rig:
    """The arm reaches each command by the next tick, unless it is `blocked`."""

    def __init__(self, space=Space.POSE, start=None, cameras=(), period_s=np.inf, real=False, **settings):
        self.config, self.space = SafetyConfig(**settings), space
        self.supervisor = Supervisor(self.config, space, cameras, period_s, real)
        self.now, self.blocked, self.cameras = 100.0, False, cameras
        self.pose, self.joints = pose(), HOME
        self.place(start if start is not None else self.measured)
        self.times, self.commands = [], []

    @property
    def measured(self):
        return self.pose if self.space is Space.POSE else self.joints

    def place(self, where):
        if self.space is Space.POSE:
            self.pose = where
        else:
            self.joints, self.pose = where, tool_poses(where[None])[0]

    def tick(self, action=None, dt=0.01, frames=None, trouble=None, following=True, **state):
        self.now += dt
        state = ArmState(**{"stamp": self.now, "pose": self.pose, "joints": self.joints, "force": np.zeros(3), **state})
        frames = dict.fromkeys(self.cameras, self.now) if frames is None else frames
        decision = self.supervisor.tick(self.now, state, action, frames, trouble, following)
        if decision.command is not None:
            self.times.append(self.now)
            self.commands.append(decision.command)
            if not self.blocked:
                self.place(decision.command)
        return decision

    def armed(self):
        self.supervisor.arm()
        assert self.tick().mode is Mode.RUNNING
        return self

    def run(self, action, seconds, dt=0.02):
        """The commands `[n, 7]` for one action, none of which may be a hold."""
        first = len(self.commands)
        for _ in range(round(seconds / dt)):
            decision = self.tick(action, dt)
            assert decision.mode is Mode.RUNNING, decision.fault
        return np.array(self.commands[first:])
