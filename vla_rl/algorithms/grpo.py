"""Group relative policy optimisation (Shao et al., 2024), with SimpleVLA-RL's dynamic sampling.

Episodes that share a start state are compared with each other, so there is no critic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from vla_rl.algorithms.base import Collected, Setup
from vla_rl.algorithms.losses import group_advantages
from vla_rl.algorithms.on_policy import PolicyGradient, PolicyGradientConfig
from vla_rl.contracts import Env, EnvSpec, Episode, bounded, require
from vla_rl.rollout.collector import Rollout
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.sampling.base import Sampler

_MOST_ROUNDS, _NUMBERS_PER_ROUND = 100, 10**7
_ROUNDING = 1e-6  # of a sum of float32 rewards, relative to their sizes
_NO_GROUP = (
    "In some iterations every group failed or succeeded as a whole, so GRPO learned nothing: see groups_kept. "
    "Explore more through the sampler, raise algo.group_size, or choose tasks that succeed only sometimes."
)


@dataclass
class GRPOConfig(PolicyGradientConfig):
    """`algo=grpo`."""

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

    def episodes_per_start(self) -> int:
        return self.group_size

    def unused_with_dense_reward(self) -> tuple[str, ...]:
        return "min_group_success", "max_group_success"

    def build(self, sampler: Sampler, setup: Setup) -> "GRPO":
        return GRPO(self, sampler, setup)


class GRPO(PolicyGradient):
    config: GRPOConfig
    _learnt_nothing = False  # in some iteration

    def plan(self, spec: EnvSpec, iteration: int, attempt: int = 0) -> list[Episode]:
        """Each round has start states of its own. The later ones draw their tasks afresh, whichever were left out."""
        groups = self.config.episodes // self.config.group_size
        first = attempt * _NUMBERS_PER_ROUND + iteration * groups
        choose = self.curriculum.draw if attempt else self.curriculum.plan
        starts = choose(spec, range(first, first + groups))
        return [replace(start, draw=member) for start in starts for member in range(self.config.group_size)]

    def collect(self, env: Env, iteration: int, on_finish: OnFinish) -> Collected:
        """Play every group, and then new groups in place of those that teach nothing."""
        groups = range(self.config.episodes // self.config.group_size)
        collector, played = self.play(env, iteration, on_finish)
        left_out = self._uninformative(groups, played)
        for attempt in range(1, self.config.sampling_rounds):
            if not left_out:
                break
            plan, places = self.plan(env.spec, iteration, attempt), self._places(left_out)
            outcomes = collector.play_instead(env, {place: plan[place] for place in places}, on_finish)
            played, left_out = played + outcomes, self._uninformative(left_out, outcomes)
        self.curriculum.observe(played)
        kept = [group for group in groups if group not in left_out]
        self._learnt_nothing |= not kept
        metrics = {"groups_played": len(played) // self.config.group_size, "groups_kept": len(kept)}
        return Collected(
            played, collector.rollout(self._places(kept)) if kept else None, collector.inference_s, metrics
        )

    def update(self, rollout: Rollout | None, iteration: int) -> dict[str, float]:
        if rollout is None:
            return {}
        advantages = group_advantages(rollout.returns.view(-1, self.config.group_size)).flatten()
        return self.update_policy(rollout, iteration, advantages[rollout.episode])

    def caveats(self) -> tuple[str, ...]:
        return (_NO_GROUP,) if self._learnt_nothing else ()

    def _uninformative(self, groups: Sequence[int], outcomes: list[Outcome]) -> list[int]:
        """Return the groups whose success rate is out of range or, with a dense reward, whose returns are all equal."""
        size, found = self.config.group_size, []
        for group, first in zip(groups, range(0, len(outcomes), size), strict=True):
            members = outcomes[first : first + size]
            if self.setup.sparse_reward:
                informative = self.config.keeps(fmean(each.success for each in members))
            else:
                returns = [each.reward for each in members]
                informative = max(returns) - min(returns) > _ROUNDING * max(each.reward_size for each in members)
            if not informative:
                found.append(group)
        return found

    def _places(self, groups: list[int]) -> list[int]:
        size = self.config.group_size
        return [group * size + member for group in groups for member in range(size)]
