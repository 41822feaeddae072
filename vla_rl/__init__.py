"""Online RL for robot vision-language-action policies.

Public: the names below, `vla_rl.contracts` and `vla_rl.policy`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vla_rl.commands.calibrate import calibrate
    from vla_rl.commands.classifier import classifier
    from vla_rl.commands.collect import collect
    from vla_rl.commands.compare import compare
    from vla_rl.commands.conform import conform
    from vla_rl.commands.deploy import deploy
    from vla_rl.commands.doctor import doctor
    from vla_rl.commands.eval import eval
    from vla_rl.commands.export import export
    from vla_rl.commands.serve import serve
    from vla_rl.commands.setup import setup
    from vla_rl.commands.sft import sft
    from vla_rl.commands.train import train
    from vla_rl.contracts import InputError, RunError
    from vla_rl.evaluation.statistics import Difference, Score
    from vla_rl.reports.comparison import Comparison
    from vla_rl.runs.folder import Summary
    from vla_rl.training.preflight import Diagnosis

__all__ = [
    "Comparison",
    "Diagnosis",
    "Difference",
    "InputError",
    "RunError",
    "Score",
    "Summary",
    "calibrate",
    "classifier",
    "collect",
    "compare",
    "conform",
    "deploy",
    "doctor",
    "eval",
    "export",
    "serve",
    "setup",
    "sft",
    "train",
]

_HOMES = {
    "Comparison": "reports.comparison",
    "Diagnosis": "training.preflight",
    "Difference": "evaluation.statistics",
    "InputError": "contracts",
    "RunError": "contracts",
    "Score": "evaluation.statistics",
    "Summary": "runs.folder",
}


def __getattr__(name: str) -> Any:
    """Import on first use: simulator workers import this package, and must not pay for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'vla_rl' has no attribute '{name}'")
    return getattr(import_module(f"vla_rl.{_HOMES.get(name, f'commands.{name}')}"), name)
