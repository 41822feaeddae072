"""The settings of `algo=ppo` and `algo=dppo`."""

from dataclasses import dataclass
from typing import Literal

from vla_rl.algorithms.base import Algorithm
from vla_rl.algorithms.on_policy_config import OnPolicyConfig
from vla_rl.algorithms.scorer import Scorer
from vla_rl.contracts import bounded, require
from vla_rl.sampling.base import Sampler


@dataclass
class PPOConfig(OnPolicyConfig):
    gamma: float = bounded(0.98, ge=0, le=1)  # per chunk
    gae_lambda: float = bounded(0.7, ge=0, le=1)
    timeout: Literal["terminal", "bootstrap"] = "terminal"  # only with the first does the critic see the time left
    standardise_advantages: bool = True

    critic_warmup: int = bounded(3, ge=0)  # iterations that train the critic alone
    critic_epochs: int = bounded(10, ge=1, le=1000)
    critic_learning_rate: float = bounded(2e-3, gt=0)
    value_head: Literal["scalar", "hl_gauss"] = "scalar"
    value_clip: float | None = bounded(None, gt=0)  # of the scalar head
    value_min: float = 0.0  # the returns that the HL-Gauss head can tell apart
    value_max: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.value_max > self.value_min, "algo.value_max", self.value_max, "above algo.value_min")

    def unused_keys(self) -> dict[str, str]:
        keys = ("value_min", "value_max") if self.value_head == "scalar" else ("value_clip",)
        return super().unused_keys() | dict.fromkeys(keys, f"algo.value_head is {self.value_head}")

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
