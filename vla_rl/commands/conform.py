"""`vla-rl conform`: check that a simulator keeps the environment contract."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import SimConfig
from vla_rl.diagnosis.conformance import check_conformance
from vla_rl.runs.progress import Display


@dataclass
class ConformSettings:
    sim: SimConfig


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[ConformSettings, dict[str, Any]]:
    settings = load_settings(ConformSettings, arguments)
    return settings, to_values(settings)


@takes_keywords
def conform(*arguments: str) -> dict[str, str]:
    """Check a simulator against the contract. Return each check's outcome by name, or raise `RunError` if any fails."""
    sim, display = load(arguments)[0].sim, Display()
    return check_conformance(sim, lambda name, outcome: display.say(f"{name:18}{outcome}"))
