"""Groups of denoising chains that branch at one step, for a policy gradient at states that were played earlier.

A group follows the deployed solver from one initial noise. At one step it adds G draws of the sampler's exploration
noise, and each branch then follows the solver to the end. The G steps share one mean, so the gradient of all their
likelihoods costs one pass of the head, where G whole chains of K steps would cost G·K.

The mean is the solver's own, and no later step is skipped. With the exploring mean, or an estimate of the chain's end,
the policy learns what is good for those, and the deployed policy drifts away from it.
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

    step: Tensor  # [B]: the denoising step at which each group branched
    x: Tensor  # [B, H, W]: where that step began
    x_next: Tensor  # [B, G, C, D]: where each branch went, in the coordinates that are executed


class BranchingSampler(Sampler):
    """A sampler whose exploration noise is Gaussian, with no weights of its own."""

    head: FastHead
    steps: int  # K, which are numbered from the noisiest
    solver_draws = 1  # of noise, that the deployed solver takes: the initial one, and with K + 1 one for each step

    @abstractmethod
    def time(self, step: int, x: Tensor) -> Tensor:
        """Return the head's last input `[B]` in this step."""

    @abstractmethod
    def solver_step(self, x: Tensor, output: Tensor, step: int) -> tuple[Tensor, float]:
        """Return the mean and deviation of the deployed solver's next x, given the head's `output` at `x`."""

    @abstractmethod
    def exploration_std(self, step: int, progress: float) -> float:
        """Return the standard deviation of this step while exploring."""

    @torch.no_grad()
    def branch(
        self, context: Batch, step: int, noise: Tensor, draws: Tensor, progress: float
    ) -> tuple[Branches, Tensor]:
        """Return groups that branch at `step`, and the actions `[B, G, H, W]` that they end in.

        `noise` `[B, solver_draws, H, W]` is the solver's, which a group shares, and `draws` `[B, G, C, D]` are the
        branches' own. Both are standard normal.
        """
        with self.head.on(context) as head:

            def advance(x: Tensor, step: int) -> tuple[Tensor, Tensor]:
                """Return the mean of the next x `[B, G, H, W]`, and that x."""
                flat = x.flatten(0, 1)
                mean, std = self.solver_step(flat, head(flat, self.time(step, flat)).float(), step)
                mean = mean.view_as(x)
                return mean, mean + std * noise[:, step + 1, None] if std else mean

            x = noise[:, :1]
            for earlier in range(step):
                _, x = advance(x, earlier)
            mean, ends = advance(x, step)
            x_next = self.counted(mean) + self.exploration_std(step, progress) * draws
            ends = ends.repeat(1, draws.shape[1], 1, 1)
            self.counted(ends).copy_(x_next)
            for later in range(step + 1, self.steps):
                _, ends = advance(ends, later)
        return Branches(torch.full((len(x),), step), x[:, 0], x_next), ends

    def score_branches(self, context: Batch, branches: Branches, progress: float) -> Tensor:
        """Return the log-probabilities `[B, G]` of `branches` under the present weights, with gradients.

        Rows of one step should lie together, since each run of them takes a few small operations.
        """
        device = self.policy.device
        x, x_next = upload(branches.x, device), upload(branches.x_next, device)
        steps, counts = (each.tolist() for each in branches.step.unique_consecutive(return_counts=True))
        starts = x.split(counts)
        times = torch.cat([self.time(step, start) for step, start in zip(steps, starts, strict=True)])
        outputs = self.policy(context, x, times).float().split(counts)
        mean = torch.cat([self.solver_step(*each)[0] for each in zip(starts, outputs, steps, strict=True)])
        stds = torch.tensor([self.exploration_std(step, progress) for step in branches.step.tolist()])
        scores = normal_scores(x_next, self.counted(mean)[:, None], upload(stds, device).view(-1, 1, 1, 1))
        return scores.log_probs.sum(dim=(2, 3))
