"""The `sim.*` and `robot.*` settings that make the task, as against those that say where and how fast it runs."""

from collections.abc import Mapping
from typing import Any

_OF_THE_MACHINE = (
    *("workers", "slots", "groups", "timeout_s", "restarts", "max_growth_gib", "kept_tasks", "vector"),
    *("python", "device", "assets", "host", "connect_s", "waive_realtime", "unattended"),
)
_OF_TRAINING = ("train_on_test_states",)


def task_settings(section: Mapping[str, Any]) -> dict[str, Any]:
    """A key that is not known to leave the task alone counts, such as any that a user's own simulator adds."""
    return {key: value for key, value in section.items() if key not in (*_OF_THE_MACHINE, *_OF_TRAINING)}
