"""Online RL for robot vision-language-action policies.

Public: the names below, `vla_rl.contracts` and `vla_rl.policy`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vla_rl.cli.calibrate import calibrate
    from vla_rl.cli.classifier import classifier
    from vla_rl.cli.collect import collect
    from vla_rl.cli.compare import compare
    from vla_rl.cli.conform import conform
    from vla_rl.cli.deploy import deploy
    from vla_rl.cli.doctor import doctor
    from vla_rl.cli.eval import eval
    from vla_rl.cli.export import export
    from vla_rl.cli.serve import serve
    from vla_rl.cli.setup import setup
    from vla_rl.cli.sft import sft
    from vla_rl.cli.train import train
    from vla_rl.contracts import InputError, RunError
    from vla_rl.diagnosis.findings import Diagnosis
    from vla_rl.evaluation.comparison import Comparison
    from vla_rl.evaluation.statistics import Difference, Score
    from vla_rl.runs.summary import Summary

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
    "Comparison": "evaluation.comparison",
    "Diagnosis": "diagnosis.findings",
    "Difference": "evaluation.statistics",
    "InputError": "contracts",
    "RunError": "contracts",
    "Score": "evaluation.statistics",
    "Summary": "runs.summary",
}


def __getattr__(name: str) -> Any:
    """Import on first use: simulator workers import this package, and must not pay for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'vla_rl' has no attribute '{name}'")
    return getattr(import_module(f"vla_rl.{_HOMES.get(name, f'cli.{name}')}"), name)
