"""What the samplers of flow policies share: deployment is the model's own Euler integration."""

import torch
from torch import Tensor

from vla_rl.policy import Batch, FlowPolicy
from vla_rl.policy.agent import Overlaps
from vla_rl.sampling.base import Rngs, Sampler
from vla_rl.sampling.fast_head import FastHead, Head
from vla_rl.sampling.normal import draw_normal
from vla_rl.sampling.rtc import Guide


class FlowSampler(Sampler):
    policy: FlowPolicy
    head: FastHead

    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        return self.steer(context, draw_normal(self.policy, rngs, 1)[:, 0])

    @torch.no_grad()
    def steer(self, context: Batch, noise: Tensor) -> Tensor:
        x = noise
        with self.head.on(context) as head:
            for step in range(self.policy.denoising_steps):
                x = self.euler_step(head, x, step)
        return x

    @torch.no_grad()
    def continue_from(self, context: Batch, rngs: Rngs, overlaps: Overlaps) -> Tensor:
        """`act`, with each row drawn towards its overlap if it has one."""
        guide, steps = Guide.towards(overlaps, self.policy, context), self.policy.denoising_steps
        x = draw_normal(self.policy, rngs, 1)[:, 0]
        with self.head.on(context) as head:
            for step in range(steps):
                velocity = head(x, self.time(step, x)).float()
                x = x - guide.correct(velocity, x, 1 - step / steps) / steps
        return x

    def euler_step(self, head: Head, x: Tensor, step: int) -> Tensor:
        return x - head(x, self.time(step, x)).float() / self.policy.denoising_steps

    def time(self, step: int, x: Tensor) -> Tensor:
        """`[B]`: where `step` begins."""
        return torch.full((len(x),), 1 - step / self.policy.denoising_steps, device=x.device)
