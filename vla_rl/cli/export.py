"""`vla-rl export`."""

import gc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vla_rl.config.sections import RunConfig
from vla_rl.config.settings import load_settings
from vla_rl.contracts import EnvSpec, RunError, SimConfig
from vla_rl.contracts.errors import require
from vla_rl.policy import Batch, Policy, PolicyConfig, TokenPolicy
from vla_rl.policy.base import require_open
from vla_rl.policy.folder import find_folder
from vla_rl.policy.probe import probe_observation
from vla_rl.policy.trained_in import TRAINED_IN, read_exposure, read_trained_in, write_trained_in
from vla_rl.runs.device import choose_device
from vla_rl.runs.folder import RunFolder, require_free
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.storage import replacing

_PROBES = 3
# Mean differences, in the environment's units. Merging changes float32 results by rounding only; a backbone
# that is loaded in bfloat16 rounds the merged matrices too.
_FLOAT32_TOLERANCE, _BF16_TOLERANCE = 1e-4, 0.02


@dataclass
class ExportSettings:
    policy: PolicyConfig
    sampler: SamplerConfig
    sim: SimConfig  # only for a checkpoint that does not say where it was trained
    run: RunConfig
    device: str = "cpu"


def export(*arguments: str) -> Path:
    """Write a policy into `run.dir` as its home library stores it, and return that folder."""
    settings = load_settings(ExportSettings, arguments)
    source = settings.policy.path
    require(source is not None, "policy.path", source, "the policy to export, such as a run's policy/ folder")
    folder, device = RunFolder.new(settings.run.dir, "export").path, choose_device(settings.device)
    spec = read_trained_in(find_folder(str(source), files=[TRAINED_IN])) or settings.sim.spec()
    policy, display = require_open(settings.policy.load(spec, device), "export"), Display()
    display.say(f"Exporting {policy.label} to {folder}", "bold")
    display.note(*policy.caveats)
    expected = _actions(policy, settings.sampler, spec)
    tolerance = _BF16_TOLERANCE if policy.reduced_precision else _FLOAT32_TOLERANCE

    with replacing(folder.resolve()) as aside:
        aside.mkdir()
        policy.export(aside)
        write_trained_in(aside, spec, read_exposure(settings.policy))
        del policy  # two may not fit
        gc.collect()
        # Only the path: the export must say everything else itself.
        alone = load_settings(ExportSettings, [f"policy.path='{aside}'", *_custom_class(arguments)]).policy
        loaded = require_open(alone.load(spec, device), "export")
        differences = (_actions(loaded, settings.sampler, spec) - expected).abs()
        if not differences.mean() <= tolerance:
            raise RunError(
                f"Loaded again, the export's actions differ by {differences.mean():.2g} on average (the limit is "
                f"{tolerance:g}), so it was not kept. If adapters were merged, try policy.precision=float32."
            )
        display.note(*alone.export_caveats(spec))
        require_free(folder, "run.dir")
    display.say(f"Loaded again, its actions differ by at most {differences.max():.2g}.\nCheckpoint: {folder}")
    return folder


@torch.no_grad()
def _actions(policy: Policy, sampler: SamplerConfig, spec: EnvSpec) -> Tensor:
    context = policy.condition(policy.encode(probe_observation(spec, _PROBES, policy.history)))
    if isinstance(policy, TokenPolicy):
        actions = _mean_actions(policy, context)
    else:
        actions = sampler.build(policy).act(context, [np.random.default_rng(row) for row in range(_PROBES)])
    return policy.to_env(actions, context)[:, policy.executed].cpu()


def _mean_actions(policy: TokenPolicy, context: Batch) -> Tensor:
    """On made-up frames tokens are nearly tied, and rounding alone would swap the likeliest for a distant one."""
    tokens = torch.full((_PROBES, policy.horizon, policy.width), policy.bins // 2, device=policy.device)
    choices = torch.stack([policy.from_tokens(torch.full_like(tokens, n)) for n in range(policy.bins)], dim=3)
    return (policy(context, tokens).softmax(dim=3) * choices).sum(dim=3)


def _custom_class(arguments: tuple[str, ...]) -> list[str]:
    return [argument for argument in arguments if argument.lstrip("+").startswith("policy._target_=")]
