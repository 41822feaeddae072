"""What surrounds the learning of PPO and GRPO: the memory plan, the choice of tasks and the resumable state."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm
from vla_rl.algorithms.curriculum import Curriculum
from vla_rl.algorithms.footprint import measure_footprint
from vla_rl.algorithms.memory import Machine, plan_memory
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.parts import Parts, join_parts, split_parts
from vla_rl.algorithms.policy_update import PolicyUpdate
from vla_rl.contracts import Env
from vla_rl.contracts.episode import derive_seed
from vla_rl.policy import Policy
from vla_rl.policy.probe import probe_observation
from vla_rl.rollout.collector import Collector, chunks_per_episode
from vla_rl.rollout.contexts import Capacity, ContextCache
from vla_rl.sampling.base import Sampler
from vla_rl.sampling.deployment import Sampled


class OnPolicy(Algorithm):
    policy: Policy

    def __init__(self, config: OnPolicyConfig, sampler: Sampler, seed: int) -> None:
        self.config, self.sampler, self.policy, self.seed = config, sampler, sampler.policy, seed
        self.agent = Sampled(sampler)
        self.policy_update = PolicyUpdate(config, sampler)
        self.curriculum = Curriculum(config.curriculum, config.curriculum_temperature, seed)
        self.capacity: Capacity | None = None
        self._contexts: ContextCache | None = None

    def prepare(self, env: Env) -> tuple[str, ...]:
        size = measure_footprint(self.sampler, probe_observation(env.spec, 1, self.policy.history))
        chunks, machine = chunks_per_episode(env.spec, self.policy), Machine.of(self.policy.device)
        plan = plan_memory(size, self.config, chunks, env.slots, machine)
        self.capacity = plan.capacity
        return (str(plan),)

    def collector(self, env: Env, number: int, final_features: bool = False) -> Collector:
        """It takes over the last one's contexts: allocating them anew would fragment a GPU's memory."""
        episodes, annealed = self.config.episodes, self.config.annealed(number)
        if self._contexts is None:
            rows = episodes * chunks_per_episode(env.spec, self.policy)
            self._contexts = ContextCache(self.policy, rows, self.capacity)
        self._contexts.clear()
        return Collector(env, self.sampler, self._contexts, episodes, self.seed, annealed, final_features)

    def shuffler(self, number: int) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed("minibatches", self.seed, number))

    def state(self) -> dict[str, Tensor]:
        return join_parts(self.parts())

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.load_parts(split_parts(state))

    def parts(self) -> Parts:
        return {
            "policy_optimizer": self.policy_update.optimizer.state(),
            "sampler": dict(self.sampler.own_weights()),
            "curriculum": self.curriculum.state(),
        }

    @torch.no_grad()
    def load_parts(self, parts: Parts) -> None:
        self.policy_update.optimizer.load_state(parts["policy_optimizer"])
        self.curriculum.load_state(parts["curriculum"])
        for name, weight in self.sampler.own_weights().items():
            weight.copy_(parts["sampler"][name])


def phases(started: float, collected: float, inference_s: float) -> dict[str, float]:
    """Seconds by phase of an iteration that ends now."""
    simulate_s = collected - started - inference_s
    return {"simulate": simulate_s, "infer": inference_s, "update": time.perf_counter() - collected}
