"""`vla-rl sft`."""

import time
from dataclasses import dataclass
from statistics import fmean

from vla_rl.algorithms.sft import SFTConfig, fit
from vla_rl.config.sections import RunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts.machine import usable_cores
from vla_rl.data.config import DataConfig
from vla_rl.data.examples import supply_examples
from vla_rl.data.exposure import demonstrated
from vla_rl.data.reading import read_demonstrations
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.evaluation.report import write_report
from vla_rl.policy import Motion, PolicyConfig
from vla_rl.policy.room import GIB
from vla_rl.policy.trained_in import read_exposure
from vla_rl.runs.device import choose_device
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.hashes import hash_checkpoint
from vla_rl.runs.progress import Display
from vla_rl.runs.summary import Summary

_LOG_EVERY = 100
_ENCODE_BATCH = 16


@dataclass
class SFTSettings:
    policy: PolicyConfig
    data: DataConfig
    sft: SFTConfig
    run: RunConfig
    seed: int = 0
    device: str = "auto"


def sft(*arguments: str) -> Summary:
    """Fine-tune a policy on demonstrations. Takes the command line's `key=value` arguments."""
    started = time.monotonic()
    settings = load_settings(SFTSettings, arguments)
    folder, device, config = RunFolder.new(settings.run.dir, "sft"), choose_device(settings.device), settings.sft
    data = read_demonstrations(settings.data, to_imitate=True)
    policy = settings.policy.load_for_sft(data.spec, device, [Motion(e.unseen, e.actions) for e in data.episodes])
    exposure, display = read_exposure(settings.policy) | demonstrated(settings.data, data), Display()
    display.say(f"Fine-tuning {policy.label} on {len(data.episodes)} demonstrations in {folder.path}", "bold")
    display.note(*policy.caveats, *data.notes)

    examples = supply_examples(
        policy,
        data.episodes,
        budget=int(config.host_cache_gib * GIB),
        draws=config.steps * config.batch_size,
        at_once=min(config.micro_batch or config.batch_size, _ENCODE_BATCH),
        seed=settings.seed,
        threads=usable_cores(),
    )
    losses = []
    with examples as supply:
        values = to_values(settings)
        values["policy"] |= settings.policy.resolved(data.spec, policy)
        folder.create(values, device)
        display.say(f"{sum(map(len, data.episodes))} examples, {supply.how}")
        with display.bar("Fine-tuning", config.steps) as show:
            for step, loss in enumerate(fit(policy, supply, config, settings.seed), start=1):
                losses.append(loss)
                recent = fmean(losses[-_LOG_EVERY:])
                show(step, f"loss {recent:.3f}")
                if step % _LOG_EVERY == 0 or step == config.steps:
                    folder.append(folder.metrics, [{"step": step, "loss": recent}])
    folder.save_policy(policy, data.spec, exposure)
    display.say(f"Final loss {recent:.3f}\nPolicy: {folder.policy}")
    weights, facts = hash_checkpoint(policy), {"demonstrations": len(data.episodes), "caveats": data.notes}
    summary = folder.summarise([SuitePlan(data.spec)], policy, time.monotonic() - started, 0, weights, **facts)
    write_report(folder)
    return summary
