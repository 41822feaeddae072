"""What each learner's process does, from opening its simulators to the report."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from vla_rl.config.settings import to_values
from vla_rl.contracts import RunError, usable_cores
from vla_rl.distributed.group import LearnerGroup
from vla_rl.hub import is_pinned
from vla_rl.rollout.play import on_actions
from vla_rl.runs.environment import earlier_jobs, record_job
from vla_rl.runs.folder import RunFolder, Summary
from vla_rl.runs.loggers import open_guarded
from vla_rl.runs.progress import Display, clock
from vla_rl.stop import Stop
from vla_rl.training.backend import RolloutBackend
from vla_rl.training.loop import Member
from vla_rl.training.online import Training
from vla_rl.training.plan import Forecast, Workload
from vla_rl.training.settings import RLSettings


def work(
    settings: RLSettings,
    folder: RunFolder,
    ranks: LearnerGroup,
    device: torch.device,
    open_players: Callable[[], RolloutBackend],
    display: Display,
    stop: Stop,
    started: float,
) -> Summary:
    """The first learner alone speaks, and writes all but the others' shards."""
    folder = ranks.broadcast(folder)  # one that is named by the clock may differ
    # So may the commit of a Hub name, which can move between two learners' look-ups.
    commits = ranks.broadcast({key: value for key, value in vars(settings.policy).items() if is_pinned(value)})
    if commits and ranks.rank:
        settings = replace(settings, policy=replace(settings.policy, **commits))
    with ExitStack() as stack:

        def start() -> Member:
            if settings.run.resume and not ranks.rank:
                stack.enter_context(folder.locked())
            players = stack.enter_context(closing(open_players()))
            return stack.enter_context(closing(Member(settings, ranks, players, device, folder, stop)))

        try:
            member = ranks.run_or_fail_all(start)
            if ranks.rank:
                return member.follow()
            try:
                summary = _lead(settings, folder, member, device, display, stop, started, stack)
            except BaseException as error:
                member.dismiss(error)
                raise
            member.dismiss(summary)
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The GPU ran out of memory. Stop other programs on it, or lower sim.slots (with PPO and GRPO also "
                "algo.device_cache_gib or algo.micro_batch), and add run.resume=true to continue."
            ) from error
    display.say(f"After: {summary.after}, in {clock(summary.wall_s)}", "bold")
    display.say(f"Report: {folder.report}\nPolicy: {folder.policy}")
    return summary


def _lead(
    settings: RLSettings,
    folder: RunFolder,
    member: Member,
    device: torch.device,
    display: Display,
    stop: Stop,
    started: float,
    held: ExitStack,
) -> Summary:
    training = Training(settings, member, folder, display, stop, started)
    if summary := training.finished():
        display.say(f"The run in {folder.path} is finished, and stays as it is. {training.how_to_extend()}")
        return summary
    policy, spec, values = member.policy, member.players.env.spec, to_values(settings)
    policy.caveats += member.players.preflight(policy)
    values["policy"] |= settings.policy.resolved(spec, policy)
    values["run"] |= {"resume": False, "max_hours": None}  # these belong to one job
    if settings.run.resume:
        member.require_shared(folder.config)  # whatever may refuse comes before the first write
        earlier_jobs(folder.environment)
        folder.reopen(values, device)
    else:
        folder.create(values, device)
        held.enter_context(folder.locked())
        member.require_shared(folder.config)
    record_job(folder.environment, device, chosen := _chosen(member))
    where = f"{device}, {member.ranks.size} learners" if member.ranks.size > 1 else device
    display.say(f"Training {policy.label} on {spec.simulator}/{spec.suite} ({where}) in {folder.path}", "bold")
    display.note(*policy.caveats, *spec.caveats)
    display.say(f"Sizes: {', '.join(f'{name} {size:,}' for name, size in chosen.items())}.")
    workload = Workload.left_in(folder, settings, spec)
    forecast = Forecast(settings, spec, workload, member.algorithm, member.ranks.size, display)
    logger = open_guarded(settings.logger, folder.path, values, training.counters.iteration, training.warn)
    with logger as log, on_actions(forecast.on_actions):

        def on_iteration(number: int, row: Mapping[str, float]) -> None:
            log(number, row)
            forecast.on_iteration(number, row)

        return training.run(on_iteration)


def _chosen(member: Member) -> dict[str, int]:
    """What the first learner runs with, whether the user set it or it followed from the machine."""
    env = member.players.env
    machine = {"cores": usable_cores(), "threads": torch.get_num_threads()}
    return machine | {"slots": env.slots, "workers": env.workers, "groups": env.slot_groups} | member.algorithm.chosen()
