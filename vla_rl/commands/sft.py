"""`vla-rl sft`."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from vla_rl.algorithms.sft import FineTuning, SFTConfig, example_weights
from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.arguments import by_key
from vla_rl.config.groups import compose_groups
from vla_rl.config.sections import ResumableRunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import InputError, require, usable_cores
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.examples import supply_examples
from vla_rl.data.reading import DamagedImageCounter, Demonstrations, demonstrated_start_states, read_demonstrations
from vla_rl.distributed.config import RuntimeConfig
from vla_rl.distributed.group import LearnerGroup
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.policy import Motion, Policy, PolicyConfig, TokenPolicy
from vla_rl.policy.memory import GIB
from vla_rl.policy.trained_in import read_seen_starts
from vla_rl.reports.run import write_report
from vla_rl.runs.folder import Summary
from vla_rl.runs.hashes import hash_checkpoint, hash_policy, hash_weights
from vla_rl.runs.job import Job, Values, open_run
from vla_rl.runs.progress import Display
from vla_rl.stop import Stop
from vla_rl.training.loop import LearnerRank
from vla_rl.training.ranks import local_ranks, own_device, run_on_ranks
from vla_rl.training.supervised import SupervisedRun

_MAY_CHANGE = "runtime", "data.path", "data.split", "sft.micro_batch", "sft.host_cache_gib"
_ENCODE_BATCH = 16


@dataclass
class SFTSettings:
    policy: PolicyConfig
    data: DataConfig
    sft: SFTConfig
    runtime: RuntimeConfig
    run: ResumableRunConfig
    seed: int = 0
    device: str = "auto"

    def unused_keys(self) -> dict[str, str]:
        return {"data.video": "only `collect` writes videos"}


@takes_keywords
def sft(*arguments: str) -> Summary:
    """Fine-tune a policy on demonstrations. Takes the command line's `key=value` arguments."""
    settings, job = open_run("sft", arguments, load, _MAY_CHANGE)
    typed = by_key(arguments)
    if settings.runtime.uses_ray and any(key.startswith("runtime") for key in typed):  # a recipe's is for `train`
        raise InputError(
            "`sft` does not run under Ray. Leave out runtime=ray, and start several learners with torchrun."
        )
    device, run = own_device(settings.device), SupervisedRun(job, job.folder.policy)
    with local_ranks(settings.runtime, device) as ranks, ExitStack() as stack:
        earlier = None
        with ranks.shared_errors():
            if ranks.rank == 0:
                stack.enter_context(job)
                earlier = run.earlier_result()
        if summary := ranks.broadcast(earlier):
            return summary
        return _fine_tune(settings, typed, job, run, ranks, device, stack)


def load(arguments: Sequence[str], stored: Values | None = None) -> tuple[SFTSettings, Values]:
    if stored is not None:  # format version 1 has no such section
        stored = {"runtime": compose_groups({})["runtime"]} | stored
    settings = load_settings(SFTSettings, arguments, stored)
    return settings, to_values(settings)


def _fine_tune(
    settings: SFTSettings,
    typed: Collection[str],
    job: Job,
    run: SupervisedRun,
    ranks: LearnerGroup,
    device: torch.device,
    stack: ExitStack,
) -> Summary:
    """Every rank reads the demonstrations and loads the policy. Rank 0 alone prints, and owns `job` and `run`."""
    config, folder, stop, display = settings.sft, job.folder, Stop(), Display(silent=ranks.rank > 0)
    with ranks.shared_errors():
        data, policy, weights = _load(settings, typed, device)
    identity = {"demonstrations": _fingerprint(data.episodes), "starting weights": hash_policy(policy)}
    if weights is not None:
        identity["example weights"] = hash_weights({"": weights}, None)
    for theirs in ranks.all_gather(identity):
        if differing := [name for name in identity if theirs[name] != identity[name]]:
            raise InputError(f"The learners have different {differing[0]}. Give all of them the same files and seeds.")
    with ranks.shared_errors():
        run.check(identity)
    display.say(f"Fine-tuning {policy.label} on {len(data.episodes)} demonstrations in {folder.path}", "bold")
    display.note(*policy.caveats, *data.notes)
    damage = DamagedImageCounter(settings.data, len(data.episodes), display.note)
    examples = supply_examples(
        policy,
        data.episodes,
        budget=int(config.host_cache_gib * GIB),
        draws=config.steps * config.batch_size,
        at_once=min(config.micro_batch or config.batch_size, _ENCODE_BATCH),
        seed=settings.seed,
        threads=max(usable_cores() // ranks.on_node, 1),
        on_damage=damage,
    )
    with ranks.shared_errors():
        supply = stack.enter_context(examples)
    display.say(f"{sum(map(len, data.episodes))} examples, {supply.how}")

    def lead(learner: LearnerRank) -> Summary:
        job.settle(settings.policy.resolved(data.spec, policy))
        seen = read_seen_starts(settings.policy) | demonstrated_start_states(settings.data, data)
        loss = run.run(learner, config.steps, device, display, "Fine-tuning", stop)
        folder.save_policy(policy.save, data.spec, seen)
        display.say(f"Final loss {loss:.3f}\nPolicy: {folder.policy}")
        facts = {"demonstrations": len(data.episodes), "caveats": [*data.notes, *damage.notes, *run.caveats]}
        summary = folder.summarise([SuitePlan(data.spec)], policy, job.wall_s(), 0, hash_checkpoint(policy), **facts)
        write_report(folder)
        run.close()
        return summary

    algorithm = FineTuning(policy, supply, config, settings.seed, ranks, weights)
    with stop.on_signals(settings.runtime.grace_s, display.say):
        return run_on_ranks(algorithm, ranks, stop, None, lead)


def _load(
    settings: SFTSettings, typed: Collection[str], device: torch.device
) -> tuple[Demonstrations, Policy, torch.Tensor | None]:
    """Return the demonstrations, the policy and the examples' weights."""
    config, data = settings.sft, read_demonstrations(settings.data, to_imitate=True)
    weights = None if config.weights is None else example_weights(config.weights, data.episodes)
    motions = [Motion(episode.low_dim, episode.actions, data.conventions) for episode in data.episodes]
    policy = settings.policy.load_for_sft(data.spec, device, motions)
    if config.token_spread and "sft.token_spread" in typed:
        expected = f"0, since {policy.label} has no token head"
        require(isinstance(policy, TokenPolicy), "sft.token_spread", config.token_spread, expected)
    return data, policy, weights


def _fingerprint(episodes: Sequence[Demonstration]) -> str:
    """Return a hash of all but the pictures, which stay on disk."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(episode.low_dim.instructions[0].encode())
        for numbers in (episode.actions, *episode.low_dim.state.values()):
            digest.update(numbers.tobytes())
    return digest.hexdigest()
