"""Environments as a user would write them. They import nothing of vla-rl."""

import string
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIDE = 24


class Reach(gym.Env):
    """A point moves up to 0.1 m an action. It succeeds near a goal, and fails beyond x = 1."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, camera=False, key="success", radius=0.15, seeded=True, stops=True):
        self.render_mode, self.camera, self.key = render_mode, camera, key
        self.radius, self.seeded, self.stops = radius, seeded, stops
        self.action_space = spaces.Box(-0.1, 0.1, (3,), np.float32)
        parts = {"eef_pos": spaces.Box(-9, 9, (3,)), "task": spaces.Dict(offset=spaces.Box(-9, 9, (3,)))}
        if camera:
            parts |= {name: spaces.Box(0, 255, (3, SIDE, SIDE), np.uint8) for name in ("front", "hand_cam")}
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random if self.seeded else np.random.default_rng()
        self.position = rng.uniform(-0.1, 0.1, 3).astype(np.float32)
        self.goal = self.position + np.float32([-0.4, rng.uniform(-0.2, 0.2), 0.0])
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position += action
        success = np.linalg.norm(self.goal - self.position) < self.radius
        terminated = bool((success and self.stops) or self.position[0] > 1)
        self.steps += 1
        info = {"steps": self.steps}
        if self.key == "late" and (terminated or self.steps == 16):
            info["late"] = {"won": bool(success)}
        elif self.key not in ("late", None):
            info[self.key] = success
        return self._observe(), -float(np.linalg.norm(self.goal - self.position)), terminated, False, info

    def render(self):
        rows, columns = np.mgrid[1 : -1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
        blob = np.exp(-((rows - self.position[2]) ** 2 + (columns - self.position[0]) ** 2) / 0.1)
        return (blob[..., None] * [255, 128, 0]).astype(np.uint8)

    def _observe(self):
        seen = {"eef_pos": self.position.copy(), "task": {"offset": self.goal - self.position}}
        return seen | {name: self.render().transpose(2, 0, 1) for name in ("front", "hand_cam") if self.camera}


gym.register("UserReach-v0", entry_point=Reach, max_episode_steps=16)


class Blind(Reach):
    render = gym.Env.render


class NeedsPygame(Reach):
    def render(self):
        raise gym.error.DependencyNotInstalled("pygame is not installed")


def make_registered(num_envs=None, **kwargs):
    """Episodes of `radius=9` end at once, so that only the spec shows the limit."""
    if num_envs is None:
        return gym.make("UserReach-v0", **kwargs)
    return gym.vector.SyncVectorEnv([lambda: gym.make("UserReach-v0", **kwargs)] * num_envs)


def make_grey(stack=None):
    env = Reach()
    grey = spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    seen = gym.wrappers.TransformObservation(env, lambda _: env.render()[..., 0], grey)
    return seen if stack is None else gym.wrappers.FrameStackObservation(seen, stack)


def make_vector(num_envs, mode="NextStep", fault=None, **kwargs):
    makers = [lambda: gym.wrappers.TimeLimit(Reach(**kwargs), 16)] * num_envs
    env = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    return env if fault is None else {"mask": DropsMask, "final": DropsFinal, "batched": BatchesFinal}[fault](env)


class DropsMask(gym.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class DropsFinal(gym.vector.VectorWrapper):
    def step(self, actions):
        *rest, info = self.env.step(actions)
        return *rest, {key: value for key, value in info.items() if "final" not in key}


class BatchesFinal(gym.vector.VectorWrapper):
    """As simulators on a GPU give the last observation: batched, for every environment."""

    def step(self, actions):
        observation, *rest, info = self.env.step(actions)
        if "final_obs" in info:
            space = self.single_observation_space
            each = [space.sample() if final is None else final for final in info["final_obs"]]
            info["final_obs"] = gym.vector.utils.concatenate(space, each, self.observation_space.sample())
        return observation, *rest, info


def make_cart_poles(num_envs):
    """Gymnasium's own native vector environment, which has one generator. Its actions are only declared as a Box."""
    env = gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")
    env.single_action_space = spaces.Box(0, 1, (1,))
    return env


class Faulty(gym.Env):
    """Trial episodes, whose seeds are small, go well. The others meet `fault` at their second action."""

    def __init__(self, fault=None):
        self.fault = fault
        self.action_space, self.observation_space = spaces.Box(-1, 1, (2,)), spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.tried = 0, seed < 10
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.fault == "hang":
            time.sleep(1e6)
        fault = self.fault if self.steps > 1 and not self.tried else None
        seen = {"nan": [np.nan, 0], "inf": [np.inf, 0], "nan_end": [np.nan, 0], "shape": [0, 0, 0]}.get(fault, [0, 0])
        said = {"text": "False", "nan_success": np.nan, "list": [True], "pair": [True, False]}.get(fault, False)
        return np.float32(seen), 0.0, fault == "nan_end", False, {"success": said}


def make_faulty(num_envs=None, **kwargs):
    return Faulty(**kwargs) if num_envs is None else gym.vector.SyncVectorEnv([lambda: Faulty(**kwargs)] * num_envs)


def make_ten(num_envs):
    return make_faulty(10)


class Sides(gym.Env):
    """It draws its own instruction, and success is a step to the side that this names."""

    def __init__(self, wording="fixed"):
        self.wording, self.action_space = wording, spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict(
            x=spaces.Box(-9, 9, (1,)), table=spaces.Box(0, 1, (2, 2)), words=spaces.Text(40, charset=string.printable)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.side = self.np_random.uniform(-0.1, 0.1, 1).astype(np.float32), self.np_random.choice([-1, 1])
        self.words = f"go to {self.x[0]}" if self.wording == "endless" else "go left" if self.side < 0 else "go right"
        return self._observe(), {}

    def step(self, action):
        self.x = self.x + action
        self.words = "now stop" if self.wording == "changing" else self.words
        return self._observe(), 0.0, False, False, {"success": bool(self.x[0] * self.side > 0.5)}

    def _observe(self):
        return {"x": self.x, "table": np.zeros((2, 2), np.float32), "words": self.words}


def make_sides(num_envs=None, **kwargs):
    return Sides(**kwargs) if num_envs is None else gym.vector.SyncVectorEnv([lambda: Sides(**kwargs)] * num_envs)


class Echo(gym.Env):
    """It shows the action that it was given."""

    def __init__(self, low, high):
        self.action_space = spaces.Box(float(low), float(high), (2,))
        self.observation_space = spaces.Dict(received=spaces.Box(-np.inf, np.inf, (2,)))

    def reset(self, *, seed=None, options=None):
        return {"received": np.zeros(2, np.float32)}, {}

    def step(self, action):
        return {"received": action}, 0.0, False, False, {"success": False}


def make_logged(name, log, **kwargs):
    """A registered environment, which appends each action that it is given to the file `log`."""

    def write(action):
        with Path(log).open("a") as file:
            print(*action, file=file)
        return action

    return gym.wrappers.TransformAction(gym.make(name, **kwargs), write, None)
