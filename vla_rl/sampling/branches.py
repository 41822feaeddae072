"""Groups of denoising chains that branch at one step, for a policy gradient at states that were played earlier.

A group follows the deployed solver from one initial noise up to a step k. There it takes G exploring steps, and each
branch then jumps to the head's estimate of the clean actions. All G steps share one mean, so the gradient of all their
likelihoods costs one pass of the head. For K steps, a group costs about K/2 + G passes without gradients and one with,
where G whole chains would cost G·K of each.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.policy import Batch, upload
from vla_rl.sampling.base import Sampler
from vla_rl.sampling.fast_head import FastHead
from vla_rl.sampling.gaussian import normal_scores


@dataclass(frozen=True)
class Branches(Batch):
    """B groups of G branches."""

    step: Tensor  # [B]: the denoising step at which each group branched.
    x: Tensor  # [B, H, W]: where that step began
    x_next: Tensor  # [B, G, C, D]: where each branch went, in the coordinates that are executed


class BranchingSampler(Sampler):
    """A sampler whose exploring steps are Gaussians with no weights of their own.

    The abstract methods take the head's `output` at `x`, both `[B, H, W]`, in denoising step number `step`.
    """

    head: FastHead
    branching_steps: range  # those that are trained, up to the last

    @abstractmethod
    def time(self, step: int, x: Tensor) -> Tensor:
        """Return the head's last input `[B]` in that step."""

    @abstractmethod
    def solver_step(self, x: Tensor, output: Tensor, step: int) -> Tensor:
        """Return the next x without noise."""

    @abstractmethod
    def exploring_step(self, x: Tensor, output: Tensor, step: int, progress: float) -> tuple[Tensor, Tensor]:
        """Return the next x's mean, and its standard deviation `[B, 1, 1]`."""

    @abstractmethod
    def clean_actions(self, x: Tensor, output: Tensor, step: int) -> Tensor:
        """Return the actions that the head expects the chain to end in."""

    @torch.no_grad()
    def branch(self, context: Batch, step: int, x: Tensor, draws: Tensor, progress: float) -> tuple[Branches, Tensor]:
        """Return groups that branch at `step`, and the actions `[B, G, H, W]` that they end in.

        `x` `[B, H, W]` is the initial noise, and `draws` `[B, G, C, D]` the standard normal noise of the branches.
        """
        with self.head.on(context) as head:
            for earlier in range(step):
                x = self.solver_step(x, head(x, self.time(earlier, x)).float(), earlier)
            mean, std = self.exploring_step(x, head(x, self.time(step, x)).float(), step, progress)
            ends = mean[:, None].repeat(1, draws.shape[1], 1, 1)
            x_next = self.counted(ends).add_(std[:, None] * draws)
            if step + 1 < self.branching_steps.stop:
                flat = ends.flatten(0, 1)
                ends = self.clean_actions(flat, head(flat, self.time(step + 1, flat)).float(), step + 1).view_as(ends)
        return Branches(torch.full((len(x),), step), x, x_next.clone()), ends

    def score_branches(self, context: Batch, branches: Branches, progress: float) -> Tensor:
        """Return the log-probabilities `[B, G]` of `branches` under the present weights, with gradients.

        Rows of one step should lie together, since each run of them is a few more small operations.
        """
        device = self.policy.device
        x, x_next = upload(branches.x, device), upload(branches.x_next, device)
        steps, counts = (each.tolist() for each in branches.step.unique_consecutive(return_counts=True))
        starts = x.split(counts)
        times = torch.cat([self.time(step, start) for step, start in zip(steps, starts, strict=True)])
        outputs = self.policy(context, x, times).float().split(counts)
        runs = [self.exploring_step(*each, progress) for each in zip(starts, outputs, steps, strict=True)]
        mean, std = (torch.cat(part) for part in zip(*runs, strict=True))
        return normal_scores(x_next, self.counted(mean)[:, None], std[:, None]).log_probs.sum(dim=(2, 3))
