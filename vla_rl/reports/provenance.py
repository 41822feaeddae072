"""What someone needs in order to repeat a measurement, without the user's folders, addresses and secrets."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from vla_rl.policy.start_states import UNSEEDED_STARTS
from vla_rl.reports.results import RunResults

HIDDEN = "…"

_SECRET_KEY = re.compile(r"(^|_)(url|host|hostname|address|entity|user|username|token|password|secret|api_key)$")
_ROS_KEY = re.compile(r"_(topic|action)$")  # their values only look like paths
_SCHEME = re.compile(r"[a-z][a-z0-9+]*://")
_REMOTE_URL = re.compile(rf"\b({_SCHEME.pattern})(?!127\.0\.0\.1\b)[^\s'\"<>)]*[^\s'\"<>).,;]")
_PATH = re.compile(r"(?<![^\s'\"(=\[,])~?(/[^\s'\"(),/]+){2,}/?")
_COMMON_NAMES = ("policy", "classifier", "pretrained_model")  # shown with their parent folder


Facts = dict[str, str | list[tuple[str, str]]]  # a value, or each value with the suites that have it

_OVERLAP = {
    "none": "None found: the evaluated episodes have seeds of their own, and none was seen to begin as in training.",
    "some": "Some: the policy has met evaluated start states, so the score is not a held-out one.",
    "unknown": "Unknown: the evaluated start states may have occurred in training.",
}
_ALGORITHMS = {"Residual": "residual RL"}
# Stored values of `reward._target_`. The first release stored none, and learnt from success.
_SUCCESS_REWARD, _ENV_REWARD = "vla_rl.rewards.RewardConfig", "vla_rl.rewards.EnvRewardConfig"


def facts(results: RunResults) -> dict[str, Facts]:
    """Return the page's section "How it was measured", by heading."""
    summary, policy, environment = results.summary, public_summary(results)["policy"], results.environment
    hardware = environment.get("hardware", {})
    groups: dict[str, dict[str, Any]] = {
        "Policy": {
            "name": policy.get("label"),
            "loaded from": public_values(results.setting("policy", "path")),
            "weights' hash": policy.get("hash") or "unknown",
            "starting policy's hash": summary.get("base_hash"),
            "actions per observation": policy.get("chunk"),
            "seed": results.settings.get("seed"),
            "learnt from": reward_source(results),
            "overlap with training": _OVERLAP[overlap(results)] if results.stages else None,
        },
        "Protocol": _protocol(results),
        "Robot": _robot(summary.get("robot") or {}),
        "Software and machine": {
            "versions": ", ".join(f"{name} {version}" for name, version in environment.get("versions", {}).items()),
            "commit": environment.get("commit"),
            "processor": hardware and f"{hardware.get('processor')}, {hardware.get('cores')} cores",
            "policy's device": hardware.get("device"),
            "system": hardware.get("system"),
            "started": environment.get("started", "")[:16].replace("T", " "),
        },
    }
    kept = {title: {k: v for k, v in group.items() if v not in (None, "", {})} for title, group in groups.items()}
    return {
        title: {name: value if isinstance(value, list) else str(value) for name, value in group.items()}
        for title, group in kept.items()
        if group
    }


def overlap(results: RunResults) -> str:
    """Return whether the evaluated start states occurred in training: none, some or unknown."""
    return found if (found := results.summary.get("overlap")) in _OVERLAP else "unknown"


def played_alike(results: RunResults) -> bool:
    """Return whether all stages played the same episodes, from start states that follow from their numbers."""
    first, *others = (results.outcomes(stage).keys() for stage in results.stages)
    return (
        all(each == first for each in others)
        and UNSEEDED_STARTS not in results.summary.get("caveats", ())
        and not ("robot" in results.settings or any("start_states" in suite.protocol for suite in results.suites))
    )


def algorithm(results: RunResults) -> str | None:
    """Return a name for how the run trained, or None if it only evaluated."""
    if target := results.setting("algo", "_target_"):
        name = target.rpartition(".")[2].removesuffix("Config")
        return _ALGORITHMS.get(name, name)
    return "supervised fine-tuning" if "sft" in results.settings else None


def reward_source(results: RunResults) -> str | None:
    """Return the words that follow "It learnt from", or None if the run did not learn from a reward."""
    if "algo" not in results.settings:
        return None
    if target := custom_reward(results):
        return f"the reward that {target} defines"
    if results.setting("reward", "_target_") == _ENV_REWARD:
        return "the environment's own reward (reward=env)"
    judged = "" if results.setting("reward", "path") is None else ", as a classifier judges it"
    return f"success alone{judged}"


def custom_reward(results: RunResults) -> str | None:
    """Return `reward._target_` if it names a user's own reward model or success detector."""
    target = results.setting("reward", "_target_")
    return None if target in (None, _SUCCESS_REWARD, _ENV_REWARD) else str(target)


def _protocol(results: RunResults) -> dict[str, Any]:
    """Return the suites' protocols. A value that all suites share is stated once."""
    values: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for suite in results.suites:
        stated = {"environment": suite.simulator, **{k.replace("_", " "): v for k, v in suite.protocol.items()}}
        stated["step limit"] = ", ".join(map(str, sorted({task.max_steps for task in suite.tasks})))
        for name, value in stated.items():
            values[name][public_text(str(value), results.settings)].append(suite.title)
    shown: dict[str, Any] = {"split": ", ".join(sorted({each.split for each in results.episodes}))}
    for name, found in values.items():
        listed = [(value, "; ".join(titles)) for value, titles in found.items()]
        shown[name] = listed[0][0] if len(found[listed[0][0]]) == len(results.suites) else listed
    return shown


def _robot(robot: dict[str, Any]) -> dict[str, Any]:
    ages = {f"age of {name.replace('_', ' ')}": ms for name, ms in robot.get("age_ms", {}).items()}
    times = {"policy's answer": robot.get("answer_ms"), **ages}
    return {
        "actions": robot.get("actions"),
        "actions waited for": robot.get("pauses"),
        "share of the motion covered": robot.get("covered") and f"{robot['covered']:.0%}",
        "episodes played again": robot.get("restarts"),
        "safety holds": robot and (", ".join(f"{why} {n}" for why, n in robot.get("holds", {}).items()) or "none"),
        **{f"{name}, median": f"{ms:g} ms" for name, ms in times.items() if ms is not None},
    }


def public_summary(results: RunResults) -> dict[str, Any]:
    """Return the summary with paths and addresses removed from the policy's label and from the caveats."""
    summary, quoted = results.summary, [str(results.folder.path), results.settings]
    label = public_text(str(summary["policy"].get("label")), quoted)
    caveats = [public_text(caveat, quoted) for caveat in summary.get("caveats", ())]
    return {**summary, "policy": {**summary["policy"], "label": label}, "caveats": caveats}


def public_values(values: Any, key: str = "") -> Any:
    """Return settings, or any other plain values, with paths shortened and addresses and secrets hidden."""
    if isinstance(values, Mapping):
        return {name: public_values(each, str(name)) for name, each in values.items()}
    if isinstance(values, list | tuple):
        return [public_values(each, key) for each in values]
    if not isinstance(values, str) or key == "instruction" or _ROS_KEY.search(key):
        return values
    if scheme := _SCHEME.match(values):
        return scheme[0] + HIDDEN
    if _SECRET_KEY.search(key):
        return HIDDEN
    return _shortened(values) if values.startswith(("/", "~/")) else public_text(values)


def public_text(text: str, settings: Any = None) -> str:
    """Shorten the paths in `text` and hide its addresses. Pass any `settings` that it quotes: paths may hold spaces."""
    for private, public in sorted(_replacements(settings), key=lambda pair: -len(pair[0])):
        text = re.sub(rf"(?<![\w.]){re.escape(private)}(?!\w)", public.replace("\\", r"\\"), text)
    text = _REMOTE_URL.sub(rf"\1{HIDDEN}", text.replace(f"{Path.home()}/", "~/"))
    return _PATH.sub(lambda found: _shortened(found[0]), text)


def _replacements(values: Any, key: str = "") -> list[tuple[str, str]]:
    """Return each private string among `values`, with its public form."""
    if isinstance(values, Mapping):
        return [pair for name, each in values.items() for pair in _replacements(each, str(name))]
    if isinstance(values, list | tuple):
        return [pair for each in values for pair in _replacements(each, key)]
    public = public_values(values, key)
    return [(values, public)] if values and public != values else []


def _shortened(text: str) -> str:
    path = PurePosixPath(text)
    if path == Path.home() or path.parent.as_posix() in ("/home", "/Users"):
        return "~"
    named_above = path.name in _COMMON_NAMES and len(path.parts) > 2
    return f"{_shortened(str(path.parent))}/{path.name}" if named_above else f"{HIDDEN}/{path.name}"
