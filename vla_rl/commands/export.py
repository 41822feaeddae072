"""`vla-rl export`: write a policy in the format of the library that it came from."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.arguments import as_argument
from vla_rl.config.sections import RunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import Conventions, RunError, SimConfig, require
from vla_rl.diagnosis.export_check import ReferenceActions
from vla_rl.distributed.device import choose_device
from vla_rl.policy import (
    MANIFEST,
    TRAINED_IN,
    PolicyConfig,
    find_folder,
    require_open,
)
from vla_rl.policy.trained_in import read_seen_starts, read_sim, read_trained_in, write_trained_in
from vla_rl.runs.folder import RunFolder, require_free
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.storage import remove, replacing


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


@takes_keywords
def export(*arguments: str) -> Path:
    """Write a policy into `run.dir` as its own library stores it, and return that folder."""
    settings, _ = load(arguments)
    source = settings.policy.path
    require(source is not None, "policy.path", source, "the policy to export, such as a run's policy/ folder")
    folder, device = RunFolder.new(settings.run.dir, "export").path, choose_device(settings.device)
    spec = read_trained_in(find_folder(str(source), files=[TRAINED_IN])) or settings.sim.spec()
    policy = require_open(settings.policy.for_export().load(spec, device), "export")
    display = Display()
    display.say(f"Exporting {policy.label} to {folder}", "bold")
    display.note(*policy.caveats)
    reference = ReferenceActions(policy, settings.sampler, spec)

    with _filling(folder.resolve()) as aside:
        policy.export(aside)
        write_trained_in(aside, spec, read_seen_starts(settings.policy), read_sim(str(source)))
        settings.policy.place_export(aside, folder.resolve())
        del policy  # two copies may not fit in memory
        gc.collect()
        # Load it by its path alone, since the export must hold all its other settings.
        exported = load([as_argument("policy.path", aside), *_custom_class(arguments)])[0].policy
        loaded = require_open(exported.for_export().load(spec, device), "export")
        error = reference.difference(loaded)
        adapters = f" Its adapters change them by {reference.adapter_effect:.2g}." if reference.adapter_effect else ""
        if not error <= reference.tolerance:
            raise RunError(
                f"Loaded again, the export's actions differ by {error:.2g} of their scale, and the limit is "
                f"{reference.tolerance:.2g}, so it was not kept.{adapters} {source} is unchanged, and still a "
                "policy.path."
            )
        display.note(*_usage_notes(loaded.conventions), *exported.export_caveats(spec))
        require_free(folder, "run.dir", beside_litter=True)
    display.say(f"Loaded again, its actions differ by {error:.2g} of their scale.{adapters}\nCheckpoint: {folder}")
    return folder


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move to `folder` once all are written.

    A `folder` that exists is not replaced, since it may be a mount point or somebody's working directory.
    """
    existed = folder.exists()
    whole = folder / ".vla-rl-export.partial" / "whole" if existed else folder
    try:
        with replacing(whole) as aside:
            aside.mkdir()
            yield aside
        if existed:
            # These two come last, so that an interrupted move does not look like a checkpoint.
            for each in sorted(whole.iterdir(), key=lambda each: each.name in (MANIFEST, "config.json")):
                each.rename(folder / each.name)
    finally:
        if existed:
            remove(whole.parent)


def _usage_notes(conventions: Conventions) -> list[str]:
    """Return notes on what no library's files can store: flipped frames, and rescaled actions."""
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


def _custom_class(arguments: Sequence[str]) -> list[str]:
    return [argument for argument in arguments if argument.lstrip("+").startswith("policy._target_=")]
