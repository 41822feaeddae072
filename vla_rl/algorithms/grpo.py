"""Group relative policy optimisation (Shao et al., 2024), with SimpleVLA-RL's dynamic sampling.

Episodes that share a start state are compared with each other, so there is no critic.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from vla_rl.algorithms.base import Iteration
from vla_rl.algorithms.losses import group_advantages
from vla_rl.algorithms.on_policy import OnPolicy, phases
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts import Env, EnvSpec, Episode, bounded, require
from vla_rl.rollout.collector import Rollout
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.sampling.base import Sampler

_MOST_ROUNDS, _NUMBERS_PER_ROUND = 100, 10**7
_NO_GROUP = (
    "In some iterations every group failed or succeeded as a whole, so GRPO learned nothing: see groups_kept. "
    "Explore more through the sampler, raise algo.group_size, or choose tasks that succeed only sometimes."
)


@dataclass
class GRPOConfig(OnPolicyConfig):
    normalise_length: bool = True
    group_size: int = bounded(8, ge=2)
    min_group_success: float = bounded(0.1, ge=0, le=1)  # a group outside these teaches little, and is left out
    max_group_success: float = bounded(0.9, ge=0, le=1)
    sampling_rounds: int = bounded(3, ge=1, le=_MOST_ROUNDS)  # the later ones replace groups that were left out

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.group_size
        require(self.episodes % size == 0, "algo.episodes", self.episodes, f"a multiple of algo.group_size={size}")
        possible = any(self.keeps(wins / size) for wins in range(size + 1))
        expected = f"far enough above algo.min_group_success that a group of {size} can lie between them"
        require(possible, "algo.max_group_success", self.max_group_success, expected)

    def most_episodes(self) -> int:
        return self.episodes * self.sampling_rounds

    def keeps(self, success: float) -> bool:
        return self.min_group_success <= success <= self.max_group_success

    def build(self, sampler: Sampler, seed: int, scorer: Scorer | None = None) -> "GRPO":
        return GRPO(self, scorer or Scorer(sampler), seed)


class GRPO(OnPolicy):
    config: GRPOConfig

    def plan(self, spec: EnvSpec, number: int, attempt: int = 0) -> list[Episode]:
        """Each round has start states of its own. The later ones draw their tasks afresh, whichever were left out."""
        groups = self.config.episodes // self.config.group_size
        first = attempt * _NUMBERS_PER_ROUND + number * groups
        choose = self.curriculum.draw if attempt else self.curriculum.plan
        starts = choose(spec, range(first, first + groups))
        return [replace(start, draw=member) for start in starts for member in range(self.config.group_size)]

    def iterate(self, env: Env, number: int, on_finish: OnFinish) -> Iteration:
        config, size, started = self.config, self.config.group_size, time.perf_counter()
        groups = range(config.episodes // size)
        exploration, played = self.explore(env, number, on_finish)
        wanted = self._left_out(groups, played)
        for attempt in range(1, config.sampling_rounds):
            if wanted:
                plan, places = self.plan(env.spec, number, attempt), self._places(wanted)
                outcomes = exploration.play([plan[place] for place in places], places, on_finish)
                played, wanted = played + outcomes, self._left_out(wanted, outcomes)
        self.curriculum.observe(played)

        kept, collected = [group for group in groups if group not in wanted], time.perf_counter()
        metrics: dict[str, float] = {"groups_played": len(played) // size, "groups_kept": len(kept)}
        if kept:
            metrics |= self.update(exploration.rollout(self._places(kept)), number)
        seconds = phases(started, collected, exploration.inference_s)
        return Iteration(played, exploration.reward, metrics, seconds, None if kept else _NO_GROUP)

    def update(self, rollout: Rollout, number: int) -> dict[str, float]:
        returns = self.ranks.sum(
            torch.zeros(len(rollout.outcomes)).index_add(0, rollout.episode, rollout.chunks.reward)
        )
        advantages = group_advantages(returns.view(-1, self.config.group_size)).flatten()[rollout.episode]
        return self.policy_update.run(rollout, advantages, self.config.annealed(number), self.shuffler(number))

    def _left_out(self, groups: Sequence[int], outcomes: list[Outcome]) -> list[int]:
        size = self.config.group_size
        rates = [fmean(each.success for each in outcomes[n : n + size]) for n in range(0, len(outcomes), size)]
        return [group for group, rate in zip(groups, rates, strict=True) if not self.config.keeps(rate)]

    def _places(self, groups: list[int]) -> list[int]:
        size = self.config.group_size
        return [group * size + member for group in groups for member in range(size)]
