"""The toy policy of `toys.py` with the other heads, and with a history."""

import math

import torch

from tests.toys import GaussianFlow, Toy
from vla_rl.policy import DiffusionPolicy, NoiseSchedule, RegressionPolicy, TokenPolicy
from vla_rl.sampling import DiffusionSamplerConfig, FlowNoiseConfig, FlowSDEConfig, GaussianConfig, TokensConfig

ALPHA_BARS = tuple(math.cos(math.pi / 2 * (level + 1) / 21) ** 2 for level in range(20))


def schedule(levels=(19, 14, 9, 4), **settings):
    return NoiseSchedule(ALPHA_BARS, levels, (*(ALPHA_BARS[level] for level in levels[1:]), 1.0), **settings)


class GaussianDiffusion(Toy, DiffusionPolicy):
    """The exact denoiser of data N(mean, spread²)."""

    def __init__(self, mean=0.3, spread=0.5, **settings):
        super().__init__(mean)
        self.spread, self.schedule = spread, schedule(**settings)

    def forward(self, context, x, level):
        alpha_bar = torch.tensor(ALPHA_BARS)[level, None, None]
        signal, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        noise = sigma * (x - signal * self.mean) / (alpha_bar * self.spread**2 + sigma**2)
        clean = (x - sigma * noise) / signal
        outputs = {"epsilon": noise, "sample": clean, "v_prediction": signal * noise - sigma * clean}
        return outputs[self.schedule.prediction]


class Bins(Toy, TokenPolicy):
    """Nine tokens from -1 to 1, with the logits of a Gaussian."""

    bins = 9

    def forward(self, context, tokens):
        logits = -0.5 * ((self.from_tokens(torch.arange(9)) - self.mean[..., None]) / 0.4) ** 2
        return logits.expand(len(tokens), -1, -1, -1)

    def to_tokens(self, actions):
        return (4 * actions + 4).round().long().clamp(0, 8)

    def from_tokens(self, tokens):
        return tokens / 4 - 1


class Constant(Toy, RegressionPolicy):
    def forward(self, context):
        return self.mean.expand(len(context), -1, -1)


class Scaled(GaussianFlow):
    """Its context depends on a trained weight, as with a backbone that is not frozen."""

    def __init__(self, mean=0.3):
        super().__init__(mean)
        self.gain = torch.nn.Parameter(torch.tensor(0.2))

    def condition(self, encoded):
        return encoded.map(lambda x: self.gain * x)

    def forward(self, context, x, time):
        return super().forward(context, x, time) + context.x[:, None]


SAMPLERS = {
    "flow_sde": lambda mean: FlowSDEConfig(noise=0.5).build(GaussianFlow(mean)),
    "flow_noise": lambda mean: FlowNoiseConfig(0.1, 0.4).build(GaussianFlow(mean)),
    "diffusion": lambda mean: DiffusionSamplerConfig(noise=0.2).build(GaussianDiffusion(mean)),
    "tokens": lambda mean: TokensConfig(temperature=1.3).build(Bins(mean)),
    "gaussian": lambda mean: GaussianConfig(noise=0.4).build(Constant(mean)),
}
