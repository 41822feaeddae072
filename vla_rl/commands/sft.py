"""`vla-rl sft`."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vla_rl.algorithms.sft import FineTuning, SFTConfig
from vla_rl.config.arguments import by_key
from vla_rl.config.sections import ResumableRunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import require, usable_cores
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.examples import supply_examples
from vla_rl.data.reading import DamagedPictures, demonstrated, read_demonstrations
from vla_rl.distributed.device import choose_device
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.policy import Motion, PolicyConfig, TokenPolicy
from vla_rl.policy.memory import GIB
from vla_rl.policy.trained_in import read_seen_starts
from vla_rl.reports.run import write_report
from vla_rl.runs.folder import Summary
from vla_rl.runs.hashes import hash_checkpoint, hash_policy
from vla_rl.runs.job import Job, Values, open_run
from vla_rl.runs.progress import Display
from vla_rl.training.supervised import Fitting

_MAY_CHANGE = "data.path", "sft.micro_batch", "sft.host_cache_gib"
_ENCODE_BATCH = 16


@dataclass
class SFTSettings:
    policy: PolicyConfig
    data: DataConfig
    sft: SFTConfig
    run: ResumableRunConfig
    seed: int = 0
    device: str = "auto"

    def unused_keys(self) -> dict[str, str]:
        return {"data.video": "only `collect` writes videos"}


def sft(*arguments: str) -> Summary:
    """Fine-tune a policy on demonstrations. Takes the command line's `key=value` arguments."""
    settings, job = open_run("sft", arguments, load, _MAY_CHANGE)
    with job:
        fitting = Fitting(job, job.folder.policy)
        return fitting.finished() or _fine_tune(settings, by_key(arguments), job, fitting)


def load(arguments: Sequence[str], stored: Values | None = None) -> tuple[SFTSettings, Values]:
    settings = load_settings(SFTSettings, arguments, stored)
    return settings, to_values(settings)


def _fine_tune(settings: SFTSettings, typed: Collection[str], job: Job, fitting: Fitting) -> Summary:
    folder, device, config = job.folder, choose_device(settings.device), settings.sft
    data = read_demonstrations(settings.data, to_imitate=True)
    motions = [Motion(episode.unseen, episode.actions, data.conventions) for episode in data.episodes]
    policy = settings.policy.load_for_sft(data.spec, device, motions)
    if config.token_spread and "sft.token_spread" in typed:
        expected = f"0, since {policy.label} has no token head"
        require(isinstance(policy, TokenPolicy), "sft.token_spread", config.token_spread, expected)
    fitting.check({"demonstrations": _fingerprint(data.episodes), "starting weights": hash_policy(policy)})
    job.settle(settings.policy.resolved(data.spec, policy))
    exposure, display = read_seen_starts(settings.policy) | demonstrated(settings.data, data), Display()
    display.say(f"Fine-tuning {policy.label} on {len(data.episodes)} demonstrations in {folder.path}", "bold")
    display.note(*policy.caveats, *data.notes)

    damage = DamagedPictures(settings.data, len(data.episodes), display.note)
    examples = supply_examples(
        policy,
        data.episodes,
        budget=int(config.host_cache_gib * GIB),
        draws=config.steps * config.batch_size,
        at_once=min(config.micro_batch or config.batch_size, _ENCODE_BATCH),
        seed=settings.seed,
        threads=usable_cores(),
        on_damage=damage,
    )
    with examples as supply:
        display.say(f"{sum(map(len, data.episodes))} examples, {supply.how}")
        tuning = FineTuning(policy, supply, config, settings.seed)
        loss = fitting.run(tuning, config.steps, device, display, "Fine-tuning")
    folder.save_policy(policy, data.spec, exposure)
    display.say(f"Final loss {loss:.3f}\nPolicy: {folder.policy}")
    facts = {"demonstrations": len(data.episodes), "caveats": [*data.notes, *damage.notes, *fitting.caveats]}
    summary = folder.summarise([SuitePlan(data.spec)], policy, job.wall_s(), 0, hash_checkpoint(policy), **facts)
    write_report(folder)
    fitting.close()
    return summary


def _fingerprint(episodes: Sequence[Demonstration]) -> str:
    """Of all but the pictures, which stay on disk."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(episode.unseen.instructions[0].encode())
        for numbers in (episode.actions, *episode.unseen.state.values()):
            digest.update(numbers.tobytes())
    return digest.hexdigest()
