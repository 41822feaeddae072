"""Which settings a resumed run may change."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from vla_rl.contracts import InputError

# Where and how fast it runs. What another path or address would change is caught by the hash of the weights.
_MAY_CHANGE = (
    *("run", "device", "policy.path", "policy.url", "policy.timeout_s", "reward.path"),
    *("sim.workers", "sim.slots", "sim.groups", "sim.timeout_s", "sim.restarts", "sim.max_growth_gib"),
    *("sim.assets", "sim.python", "sim.kept_tasks", "sampler.fast_path"),
    *("robot.python", "robot.host", "robot.cameras", "robot.connect_s"),
)


def require_same_run(folder: str, stored: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> None:
    """`free` names the command's own keys or sections that may change too."""
    before = dict(_flatten(stored))
    for key, value in _flatten(now):
        if _plain(value) != _plain(before.get(key, value)) and not {key, key.split(".")[0]} & {*_MAY_CHANGE, *free}:
            raise InputError(
                f"The run in {folder} has {key}={before[key]}, and resuming cannot change it to {value}. "
                "Leave it out, or start a new run."
            )


def _flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from (
            ((f"{name}.{key}", each) for key, each in value.items()) if isinstance(value, dict) else [(name, value)]
        )


def _plain(value: Any) -> Any:
    """YAML stores a tuple as a list."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
