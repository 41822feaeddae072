"""What surrounds the learning of PPO and GRPO: the memory plan, the choice of tasks and the resumable state."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, StateDict, flatten_state, unflatten_state
from vla_rl.algorithms.curriculum import Curriculum
from vla_rl.algorithms.memory import Machine, measure_footprint, plan_memory
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.policy_update import PolicyUpdate
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts import Env, EnvSpec, Episode, derive_seed
from vla_rl.policy import Policy, probe_observation
from vla_rl.rollout.collector import chunks_per_episode
from vla_rl.rollout.contexts import Capacity, ContextCache
from vla_rl.rollout.exploration import Exploration
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.rollout.remote import RemoteEnv, RolloutRequest
from vla_rl.sampling.deployment import SampledPolicy


class OnPolicy(Algorithm):
    policy: Policy
    final_features = False  # whether an update needs those of a truncated episode's last observation

    def __init__(self, config: OnPolicyConfig, scorer: Scorer, seed: int) -> None:
        self.config, self.sampler, self.ranks, self.seed = config, scorer.sampler, scorer.ranks, seed
        self.policy, self.agent = self.sampler.policy, SampledPolicy(self.sampler)
        self.shards = self.ranks.size if self.ranks.sharded else 1
        self.policy_update = PolicyUpdate(config, scorer)
        self.curriculum = Curriculum(config.curriculum, config.curriculum_temperature, seed)
        self.capacity: Capacity | None = None
        self._chosen: dict[str, int] = {}
        self._contexts: ContextCache | None = None
        self._begun: dict[int, tuple[Exploration, Callable[[OnFinish], list[Outcome]]]] = {}

    def prepare(self, env: Env) -> tuple[str, ...]:
        size = measure_footprint(self.sampler, probe_observation(env.spec, 1, self.policy.history))
        chunks, machine = chunks_per_episode(env.spec, self.policy), Machine.of(self.policy.device).beside(env)
        plan = plan_memory(size, self.config, chunks, math.ceil(env.slots / env.slot_groups), machine, self.ranks)
        self.capacity, self._chosen = plan.capacity, plan.sizes()
        self.policy_update.micro_batch, self.sampler.acting_batch = plan.micro_batch, plan.acting_batch
        return (str(plan),)

    def chosen(self) -> dict[str, int]:
        return self._chosen

    @abstractmethod
    def plan(self, spec: EnvSpec, number: int) -> list[Episode]:
        """What an iteration plays first."""

    def explore(self, env: Env, number: int, on_finish: OnFinish = noop) -> tuple[Exploration, list[Outcome]]:
        """Play the iteration's `plan`. Where `env` allows stale episodes, it goes on to later ones meanwhile."""
        ahead = env.staleness if isinstance(env, RemoteEnv) else 0
        for each in (number, *range(number + 1, min(number + 1 + ahead, self.config.iterations))):
            if each not in self._begun:
                exploration = self.exploration(env, each, stale=each > number)
                self._begun[each] = exploration, exploration.begin(self.plan(env.spec, each))
        exploration, finish = self._begun.pop(number)
        return exploration, finish(on_finish)

    def exploration(self, env: Env, number: int, stale: bool = False) -> Exploration:
        """It takes over the last one's contexts: allocating them anew would fragment a GPU's memory."""
        episodes = self.config.episodes
        if self._contexts is None:
            rows = -(-episodes // self.ranks.size) * chunks_per_episode(env.spec, self.policy)
            self._contexts = ContextCache(self.policy, rows, self.capacity)
        order = RolloutRequest((), self.seed, self.config.annealed(number), self.final_features)
        return Exploration(env, self.sampler, self._contexts, self.ranks, episodes, order, stale)

    def shuffler(self, number: int) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed("minibatches", self.seed, number))

    def divisible(self, name: str) -> bool:
        return name.startswith("policy_optimizer:")

    def state(self) -> dict[str, Tensor]:
        return flatten_state(self.parts())

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.load_parts(unflatten_state(state))

    def parts(self) -> StateDict:
        return {
            "policy_optimizer": self.policy_update.optimizer.state(),
            "sampler": dict(self.sampler.own_weights()),
            "curriculum": self.curriculum.state(),
        }

    @torch.no_grad()
    def load_parts(self, parts: StateDict) -> None:
        self.policy_update.optimizer.load_state(parts["policy_optimizer"])
        self.policy_update.offload()
        self.curriculum.load_state(parts["curriculum"])
        for name, weight in self.sampler.own_weights().items():
            weight.copy_(parts["sampler"][name])


def phases(started: float, collected: float, inference_s: float) -> dict[str, float]:
    """Seconds by phase of an iteration that ends now."""
    simulate_s = collected - started - inference_s
    return {"simulate": simulate_s, "infer": inference_s, "update": time.perf_counter() - collected}
