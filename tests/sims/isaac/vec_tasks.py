"""Stands in for Isaac Gym, which is on no package index: a point in a box, with the interface of a `VecTask`."""

import torch


class Point:
    """It succeeds at x > 0.3 and fails at x < -0.3. As in Isaac Gym, buffers are reused and `reset` resets nothing."""

    num_actions, device, dt, control_freq_inv, max_episode_length = 3, "cpu", 0.025, 2, 13

    def __init__(self, num_envs, same_step=False):
        self.num_envs, self.same_step, self.extras = num_envs, same_step, {}
        self.states = {"position": torch.zeros(num_envs, 3)}
        self.obs_buf = torch.zeros(num_envs, 7)
        self.reset_buf, self.progress_buf = (
            torch.ones(num_envs, dtype=torch.long),
            torch.zeros(num_envs, dtype=torch.long),
        )
        self.writes = 0

    def reset_idx(self, env_ids):
        if len(env_ids):
            self.writes += 1
            self.states["position"][env_ids] = 0.02 * torch.rand(len(env_ids), 3)
            self.reset_buf[env_ids] = self.progress_buf[env_ids] = 0

    def compute_observations(self):
        self.obs_buf[:, :3], self.obs_buf[:, 6] = self.states["position"], 1.0

    def reset(self):
        return {"obs": self.obs_buf}

    def step(self, actions):
        self.states["position"] += 0.05 * actions
        self.progress_buf += 1
        if not self.same_step:
            self.reset_idx(self.reset_buf.nonzero()[:, 0])
        x = self.states["position"][:, 0].clone()
        late = self.progress_buf >= self.max_episode_length - 1
        self.reset_buf[(x.abs() > 0.3) | late] = 1
        done = self.reset_buf.clone() if self.same_step else self.reset_buf
        if self.same_step:
            self.reset_idx(done.nonzero()[:, 0])
        self.compute_observations()
        self.extras.update(time_outs=late & (done != 0), arrived=(x > 0.3).float(), distance=x, mean=x.mean())
        return {"obs": self.obs_buf}, -(0.3 - x).abs(), done, self.extras


class WithGoals(Point):
    def reset_idx(self, env_ids, goal_env_ids):
        super().reset_idx(env_ids)


def deaf(num_envs):
    return Point(1)
