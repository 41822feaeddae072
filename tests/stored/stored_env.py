"""The Gymnasium environment of the stored runs. Their settings name it, so it must not change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

RECEIVED = []
"""Every action that any copy was given."""


class Slide(gym.Env):
    """A point is pushed toward a goal. No coordinate of the action lies in [-1, 1], and one is off centre."""

    def __init__(self):
        self.action_space = spaces.Box(np.float32([0, -0.05]), np.float32([512, 0.05]))
        self.observation_space = spaces.Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return self.offset.copy(), {}

    def step(self, action):
        RECEIVED.append(np.array(action).tolist())
        self.offset -= np.float32([(action[0] - 256) / 1024, 5 * action[1]])
        success = bool(np.linalg.norm(self.offset) < 0.25)
        return self.offset.copy(), 0.0, success, False, {"success": success}
