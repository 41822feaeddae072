"""`vla-rl export`."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.config.arguments import as_argument
from vla_rl.config.sections import RunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import Conventions, EnvSpec, RunError, SimConfig, require
from vla_rl.distributed.device import choose_device
from vla_rl.policy import (
    MANIFEST,
    TRAINED_IN,
    Batch,
    Policy,
    PolicyConfig,
    TokenPolicy,
    find_folder,
    probe_observation,
    require_open,
)
from vla_rl.policy.trained_in import read_seen_starts, read_sim, read_trained_in, write_trained_in
from vla_rl.runs.folder import RunFolder, require_free
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.storage import remove, replacing

_PROBES = 3
# Mean differences, as shares of each coordinate's scale.
_ROUNDING = 1e-5
_LOST_SHARE = 0.02  # of what the adapters change


@dataclass
class ExportSettings:
    policy: PolicyConfig
    sampler: SamplerConfig
    sim: SimConfig  # only for a checkpoint that does not say where it was trained
    run: RunConfig
    device: str = "cpu"


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[ExportSettings, dict[str, Any]]:
    settings = load_settings(ExportSettings, arguments, stored)
    return settings, to_values(settings)


def export(*arguments: str) -> Path:
    """Write a policy into `run.dir` as its own library stores it, and return that folder."""
    settings, _ = load(arguments)
    source = settings.policy.path
    require(source is not None, "policy.path", source, "the policy to export, such as a run's policy/ folder")
    folder, device = RunFolder.new(settings.run.dir, "export").path, choose_device(settings.device)
    spec = read_trained_in(find_folder(str(source), files=[TRAINED_IN])) or settings.sim.spec()
    policy, display = require_open(settings.policy.for_export().load(spec, device), "export"), Display()
    display.say(f"Exporting {policy.label} to {folder}", "bold")
    display.note(*policy.caveats)
    expected, scale, update = _actions(policy, settings.sampler, spec), _scale(policy, spec), 0.0
    if (unadapted := policy.without_adapters()) is not None:
        with unadapted:
            update = float(((_actions(policy, settings.sampler, spec) - expected).abs() / scale).mean())
    tolerance = max(_ROUNDING, _LOST_SHARE * update)

    with _filling(folder.resolve()) as aside:
        policy.export(aside)
        write_trained_in(aside, spec, read_seen_starts(settings.policy), read_sim(str(source)))
        settings.policy.place_export(aside, folder.resolve())
        del policy, unadapted  # two may not fit
        gc.collect()
        # Only the path: the export must say everything else itself.
        alone = load([as_argument("policy.path", aside), *_custom_class(arguments)])[0].policy
        loaded = require_open(alone.for_export().load(spec, device), "export")
        error = float(((_actions(loaded, settings.sampler, spec) - expected).abs() / scale).mean())
        adapters = f" Its adapters change them by {update:.2g}." if update else ""
        if not error <= tolerance:
            raise RunError(
                f"Loaded again, the export's actions differ by {error:.2g} of their scale, and the limit is "
                f"{tolerance:.2g}, so it was not kept.{adapters} {source} is unchanged, and still a policy.path."
            )
        display.note(*_left_to_the_caller(loaded.conventions), *alone.export_caveats(spec))
        require_free(folder, "run.dir", beside_litter=True)
    display.say(f"Loaded again, its actions differ by {error:.2g} of their scale.{adapters}\nCheckpoint: {folder}")
    return folder


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield an empty place whose files become those of `folder` once all are whole.

    A folder that exists is not replaced, since it may be a mount point or somebody's working directory.
    """
    existed = folder.exists()
    whole = folder / ".vla-rl-export.partial" / "whole" if existed else folder
    try:
        with replacing(whole) as aside:
            aside.mkdir()
            yield aside
        if existed:
            # Without these two, which come last, a part of the files is no checkpoint.
            for each in sorted(whole.iterdir(), key=lambda each: each.name in (MANIFEST, "config.json")):
                each.rename(folder / each.name)
    finally:
        if existed:
            remove(whole.parent)


def _left_to_the_caller(conventions: Conventions) -> list[str]:
    """No library's files can say how frames are turned, or that an environment stretches actions."""
    notes = []
    if conventions.action.rescaled:
        notes.append("Outside vla-rl, stretch its actions from [-1, 1] over the environment's range.")
    for role, camera in conventions.cameras.items():
        flips = {"mirror it left to right": camera.mirror, "flip it top to bottom": camera.upside_down}
        if needed := [words for words, flip in flips.items() if flip]:
            notes.append(
                f"Outside vla-rl, take the upright, unmirrored frame of the {role} camera, {' and '.join(needed)}, "
                f"and give it as {camera.key}."
            )
    return notes


@torch.no_grad()
def _scale(policy: Policy, spec: EnvSpec) -> Tensor:
    """`[D]`: what a unit of the head's output is to the environment, but at least 1% of the actions themselves."""
    context = policy.condition(policy.encode(probe_observation(spec, 1, policy.history)))
    ones = torch.ones(1, policy.horizon, policy.width, device=policy.device)
    low, high = (policy.to_env(sign * ones, context)[0, 0].cpu() for sign in (-1, 1))
    return torch.maximum((high - low).abs() / 2, 0.01 * high.abs()).clamp(min=torch.finfo().eps)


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


def _custom_class(arguments: Sequence[str]) -> list[str]:
    return [argument for argument in arguments if argument.lstrip("+").startswith("policy._target_=")]
