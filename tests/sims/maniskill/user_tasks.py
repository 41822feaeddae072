"""Tasks as a user would register them."""

import numpy as np
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.envs.tasks.tabletop.push_cube import PushCubeEnv
from mani_skill.utils.registration import register_env
from sapien import Pose


@register_env("UserKeepLow-v0", max_episode_steps=30, ceiling=0.25)
class KeepLow(PushCubeEnv):
    """Fails when the tool rises above `ceiling`. It draws from torch while it steps."""

    def __init__(self, *args, ceiling, **kwargs):
        self.ceiling = ceiling
        super().__init__(*args, **kwargs)

    def evaluate(self):
        torch.rand(1, device=self.device)
        return super().evaluate() | {"fail": self.agent.tcp.pose.p[:, 2] > self.ceiling}

    def get_language_instruction(self):
        return ["push, and keep low"] * self.num_envs


@register_env("UserSettling-v0")
class Settling(PushCubeEnv):
    """Runs physics while it resets, as ManiSkill's Bridge tasks do. With `rehome`, it then places the robot."""

    def __init__(self, *args, rehome=False, **kwargs):
        self.rehome = rehome
        super().__init__(*args, **kwargs)

    def _initialize_episode(self, env_idx, options):
        super()._initialize_episode(env_idx, options)
        if self.gpu_sim_enabled:
            self.scene._gpu_apply_all()
        for _ in range(20):
            self.scene.step()
        if self.gpu_sim_enabled:
            self.scene._gpu_fetch_all()
        if self.rehome:
            self.table_scene.initialize(env_idx)


@register_env("UserDrawn-v0", max_episode_steps=30)
class Drawn(PushCubeEnv):
    """Assigns its goal whole, as ManiSkill's RotateValve tasks do, and names it in its instruction."""

    def _initialize_episode(self, env_idx, options):
        super()._initialize_episode(env_idx, options)
        self.goal = torch.rand(len(env_idx), 3, device=self.device)

    def _get_obs_extra(self, info):
        return super()._get_obs_extra(info) | {"goal": self.goal}

    def get_language_instruction(self):
        return [f"push to {goal}" for goal in self.goal.tolist()]


@register_env("UserUnseeded-v0", max_episode_steps=30)
class Unseeded(PushCubeEnv):
    def _initialize_episode(self, env_idx, options):
        super()._initialize_episode(env_idx, options)
        self.obj.set_pose(Pose([*np.random.default_rng().uniform(-0.1, 0.1, 2), 0.02]))


@register_env("UserUnnormalised-v0", max_episode_steps=30)
class Unnormalised(PushCubeEnv):
    """Lists every reward mode, as tasks do by default, but has written only the dense one."""

    compute_normalized_dense_reward = BaseEnv.compute_normalized_dense_reward


@register_env("UserReadsObs-v0", max_episode_steps=30)
class ReadsObs(PushCubeEnv):
    def compute_dense_reward(self, obs, action, info):
        return obs["extra"]["tcp_pose"][:, 2]
