"""The settings of `algo=ppo` and `algo=dppo`."""

from dataclasses import dataclass

from vla_rl.algorithms.base import Algorithm
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts.errors import require
from vla_rl.sampling.base import Sampler


@dataclass
class PPOConfig(OnPolicyConfig):
    gamma: float = 0.98  # per chunk
    gae_lambda: float = 0.7
    timeout: str = "terminal"  # the critic sees the time left; or "bootstrap": it does not
    standardise_advantages: bool = True

    critic_warmup: int = 3  # iterations that train the critic alone
    critic_epochs: int = 10
    critic_learning_rate: float = 2e-3
    value_head: str = "scalar"  # or "hl_gauss"
    value_clip: float | None = None  # of the scalar head
    value_min: float = 0.0  # the returns that the HL-Gauss head can tell apart
    value_max: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("critic_epochs", "critic_learning_rate", "value_clip")
        self.require_fraction("gamma", "gae_lambda")
        require(self.critic_warmup >= 0, "algo.critic_warmup", self.critic_warmup, "0 or more")
        require(self.value_max > self.value_min, "algo.value_max", self.value_max, "above algo.value_min")
        self.require_choice("timeout", ("terminal", "bootstrap"))
        self.require_choice("value_head", ("scalar", "hl_gauss"))

    def build(self, sampler: Sampler, seed: int, scorer: Scorer | None = None) -> Algorithm:
        from vla_rl.algorithms.ppo import PPO

        return PPO(self, scorer or Scorer(sampler), seed)


@dataclass
class DPPOConfig(PPOConfig):
    """PPO with DPPO's objective (Ren et al., 2024). Its ratios are means over coordinates, hence the small clips."""

    average_coordinates: bool = True
    clip: float = 0.01
    first_step_clip: float | None = 0.001
    denoising_discount: float = 0.99
    dual_clip: float | None = None
    target_kl: float | None = None
