"""`vla-rl sft`."""

import time
from dataclasses import dataclass, replace
from statistics import fmean

from vla_rl.algorithms.flow_matching import SFTConfig, encode_examples, fit
from vla_rl.config.sections import DataConfig, RunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import EnvSpec, InputError
from vla_rl.data.demonstrations import Demonstration, read_demonstrations
from vla_rl.policy import FlowPolicy, Motion, PolicyConfig
from vla_rl.runs.device import choose_device
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.progress import Display
from vla_rl.runs.summary import Summary
from vla_rl.storage import user_path

_LOG_EVERY = 100


@dataclass
class SFTSettings:
    policy: PolicyConfig
    data: DataConfig
    sft: SFTConfig
    run: RunConfig
    seed: int = 0
    device: str = "auto"


def sft(*arguments: str) -> Summary:
    """Fine-tune a policy's head on demonstrations. Takes the command line's `key=value` arguments."""
    started = time.monotonic()
    settings = load_settings(SFTSettings, arguments)
    folder, device = RunFolder.new(settings.run.dir, "sft"), choose_device(settings.device)
    spec, demonstrations = _read(settings.data)
    policy = settings.policy.load_for_sft(spec, device, [Motion(d.observation, d.actions) for d in demonstrations])
    if not isinstance(policy, FlowPolicy):
        raise InputError(f"sft trains flow-matching policies, such as mini and pi0, not {policy.label}.")
    folder.create(to_values(settings), device)
    display = Display()
    display.say(f"Fine-tuning {policy.label} on {len(demonstrations)} demonstrations in {folder.path}", "bold")
    display.note(*policy.caveats)

    examples, losses = encode_examples(policy, demonstrations), []
    with display.bar("Fine-tuning", settings.sft.steps) as show:
        for step, loss in enumerate(fit(policy, examples, settings.sft, settings.seed), start=1):
            losses.append(loss)
            if step % _LOG_EVERY == 0 or step == settings.sft.steps:
                recent = fmean(losses[-_LOG_EVERY:])
                folder.append(folder.metrics, [{"step": step, "loss": recent}])
                show(step, f"loss {recent:.3f}")
    folder.save_policy(policy, spec)
    display.say(f"Final loss {recent:.3f}\nPolicy: {folder.policy}")
    return folder.summarise(spec, policy, time.monotonic() - started, demonstrations=len(demonstrations))


def _read(data: DataConfig) -> tuple[EnvSpec, list[Demonstration]]:
    """All the folders' demonstrations, and one spec with all their tasks."""
    paths = [user_path(path) for path in (data.path if isinstance(data.path, list) else [data.path])]
    specs, parts = zip(*(read_demonstrations(path, data.episodes_per_task) for path in paths), strict=True)
    for path, spec in zip(paths, specs, strict=True):
        for part in ("action", "cameras", "state"):
            if getattr(spec, part) != getattr(specs[0], part):
                raise InputError(f"{path} and {paths[0]} differ in their {part}. Fine-tune on one kind of data.")
    suites = "+".join(dict.fromkeys(spec.suite for spec in specs))
    spec = replace(specs[0], suite=suites, tasks=tuple(task for spec in specs for task in spec.tasks))
    return spec, [each for part in parts for each in part]
