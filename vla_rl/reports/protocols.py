"""Finding where runs were measured in different ways, so that their scores are not averaged or ranked."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vla_rl.evaluation.statistics import LEVEL, paired_difference
from vla_rl.policy.trained_in import task_settings
from vla_rl.reports.provenance import custom_reward
from vla_rl.reports.results import RunStage, StartState, SuiteRecord
from vla_rl.reports.scores import shared_starts
from vla_rl.runs.hashes import same_acting, same_hash
from vla_rl.runs.scoring import Conditions

_OF_TRAINING = ("train_states",)  # protocol entries that concern only training, which the overlap flag covers
_PAIRED_BY = ("tasks", "shift", "max_steps")  # settings that show in the episodes' identities and step limits
_NOT_ACTING = ("path", "train", "fast_path", "timeout_s")  # keys of a policy or a sampler that change no action
_UNSTATED = "not stated"

Flags = dict[tuple[str, str | None], list[str]]  # by suite and shift, a sentence for each difference


def mismatches(runs: Sequence[RunStage]) -> Flags:
    """Flag each suite in which the runs played their shared tasks under different protocols or settings."""
    shared = {(start.suite, start.shift, start.task) for start in shared_starts([run.outcomes for run in runs])}
    found = {}
    for suite in runs[0].results.suites:
        if tasks := [task.index for task in suite.tasks if (*suite.key, task.index) in shared]:
            protocols = [_protocol(run, suite.key, tasks) for run in runs]
            if sentences := [*_protocol_differences(runs, protocols), *_setting_differences(runs, suite)]:
                found[suite.key] = [f"In {suite.title}, {sentence}." for sentence in sentences]
    return found


def unexplained_differences(first: RunStage, second: RunStage, shared: Sequence[StartState]) -> Flags:
    """Flag the suites in which two runs of one policy score differently, which no setting explains."""
    if not _act_alike(first, second):
        return {}

    def change(starts: Sequence[StartState]) -> tuple[int, bool]:
        pairs = [(first.outcomes[start], second.outcomes[start]) for start in starts]
        gained, lost = pairs.count((False, True)), pairs.count((True, False))
        return gained - lost, (paired_difference(gained, lost, len(pairs)).p or 0) < LEVEL

    found, in_total = {}, change(shared)[1]
    for suite in first.results.suites:
        if starts := [start for start in shared if (start.suite, start.shift) == suite.key]:
            net, clear = change(starts)
            if clear or (in_total and net):
                found[suite.key] = [
                    f"In {suite.title}, {first.name} and {second.name} have the same weights and settings, and their "
                    f"successes differ by {abs(net)} of {len(starts)}. The environment's code or the software may "
                    "have changed, or else it is chance."
                ]
    return found


def _act_alike(first: RunStage, second: RunStage) -> bool:
    """Return whether two runs have the same weights, and the same settings for turning them into actions."""
    if first.weights is None or not (
        same_hash(first.weights, second.weights) or same_hash(second.weights, first.weights)
    ):
        return False
    conditions = [Conditions.read(run.results.folder) for run in (first, second)]
    if conditions[0] and conditions[1] and not same_acting(conditions[0].acting, conditions[1].acting):
        return False
    for section in ("policy", "sampler"):
        ours, theirs = (run.results.settings.get(section) or {} for run in (first, second))
        if any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys() if key not in _NOT_ACTING):
            return False
    return bool(first.results.summary["policy"].get("chunk") == second.results.summary["policy"].get("chunk"))


def _setting_differences(runs: Sequence[RunStage], suite: SuiteRecord) -> Iterator[str]:
    """Describe differing settings. A key that one run lacks is of another release, or of a class that is flagged."""
    ours, reported = _environment(runs[0], suite), set()
    for run in runs[1:]:
        theirs = _environment(run, suite)
        for key in ours:
            if key in theirs and key not in reported and ours[key] != theirs[key]:
                reported.add(key)
                for name, first, second in _leaves(key, ours[key], theirs[key]):
                    yield f"{name} is '{first}' in {runs[0].name} and '{second}' in {run.name}"


def _environment(run: RunStage, suite: SuiteRecord) -> dict[str, Any]:
    """Return the `sim.*` or `robot.*` settings that define the task, except those that its protocol states."""
    group = "robot" if "robot" in run.results.settings else "sim"
    settings = task_settings(run.results.settings.get(group) or {})
    if isinstance(entries := settings.get("suite"), list):
        settings["suite"] = next((each for each in entries if str(each).rpartition(":")[2] == suite.name), suite.name)
    stated = {*_PAIRED_BY, *suite.protocol, "instruction"}
    return {f"{group}.{key}": value for key, value in settings.items() if key not in stated}


def _leaves(key: str, ours: Any, theirs: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the name and both values wherever two settings differ, down to single entries of mappings."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for name in {**ours, **theirs}:
            yield from _leaves(f"{key}.{name}", ours.get(name, _UNSTATED), theirs.get(name, _UNSTATED))
    elif ours != theirs:
        first, second = (each if isinstance(each, str) else json.dumps(each, default=str) for each in (ours, theirs))
        yield key, first, second


def _protocol(run: RunStage, key: tuple[str, str | None], indices: list[int]) -> dict[str, dict[int | None, str]]:
    """Return each protocol entry's value by task index, or under None if it holds for the whole suite."""
    results = run.results
    suite = next(suite for suite in results.suites if suite.key == key)
    tasks = [task for task in suite.tasks if task.index in indices]
    stated = {
        "simulator": suite.simulator,
        **{name.replace("_", " "): value for name, value in suite.protocol.items() if name not in _OF_TRAINING},
        "judge of success": _judge(run),
        "order of instructions": "shuffled" if results.setting("eval", "shuffle_instructions") else "their own",
    }
    entries: dict[str, dict[int | None, str]] = {name: {None: str(value)} for name, value in stated.items()}
    entries["task name"] = {task.index: task.name for task in tasks}
    entries["instruction"] = {task.index: task.instruction for task in tasks}
    entries["step limit"] = {task.index: str(task.max_steps) for task in tasks}
    return entries


def _judge(run: RunStage) -> str:
    """Name who judged success. A classifier is named by its hash, which covers its threshold and survives a move."""
    setting = run.results.setting
    if not (run.stage == "eval" or setting("reward", "evaluates")):
        return "the environment"
    if setting("reward", "path") is None:
        return custom_reward(run.results) or "the environment"
    conditions = Conditions.read(run.results.folder)
    return f"classifier {conditions.reward[:12] if conditions and conditions.reward else setting('reward', 'path')}"


def _protocol_differences(runs: Sequence[RunStage], protocols: list[dict[str, dict[int | None, str]]]) -> Iterator[str]:
    for name in dict.fromkeys(name for protocol in protocols for name in protocol):
        ours, *others = (protocol.get(name, {None: _UNSTATED}) for protocol in protocols)
        for run, theirs in zip(runs[1:], others, strict=True):
            if ours != theirs:
                task = next(task for task in (*ours, *theirs) if ours.get(task) != theirs.get(task))
                where = (
                    "" if task is None or len({*ours.values()}) == len({*theirs.values()}) == 1 else f" of task {task}"
                )
                yield (
                    f"the {name}{where} is '{ours.get(task, _UNSTATED)}' in {runs[0].name} "
                    f"and '{theirs.get(task, _UNSTATED)}' in {run.name}"
                )
                break
