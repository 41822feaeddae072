from dataclasses import replace

import numpy as np
import pytest
import torch

from vla_rl.commands.eval import EvalSettings
from vla_rl.config.settings import load_settings
from vla_rl.policy.checks import probe_observation


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name",
    [
        "mini",
        *(pytest.param(f"{name}_tiny", marks=pytest.mark.lerobot) for name in ("pi0", "smolvla", "diffusion")),
        pytest.param("openvla_oft_tiny", marks=pytest.mark.openvla),
    ],
)
@torch.no_grad()
def test_frames_on_the_device_give_the_actions_of_numpy_frames(name, device):
    settings = load_settings(EvalSettings, [f"policy={name}"])
    policy = settings.policy.load(settings.sim.spec(), torch.device(device))

    def on_device(observation):
        images = {role: torch.as_tensor(frames, device=device) for role, frames in observation.images.items()}
        return replace(observation, images=images, earlier=tuple(map(on_device, observation.earlier)))

    def outputs(observation):
        context = policy.condition(policy.encode(observation))
        actions = settings.sampler.build(policy).act(context, [np.random.default_rng(row) for row in range(2)])
        return policy.features(context), actions

    observation = probe_observation(settings.sim.spec(), 2, policy.history)
    torch.testing.assert_close(outputs(on_device(observation)), outputs(observation))
