"""Online RL for robot vision-language-action policies.

Each command of `vla-rl` is a function here, and `load_policy` and `make_env` play episodes one at a time. See
docs/guides/python.md.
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
    from vla_rl.commands.interactive import LoadedPolicy, SingleEnv, load_policy, make_env
    from vla_rl.commands.serve import serve
    from vla_rl.commands.setup import setup
    from vla_rl.commands.sft import sft
    from vla_rl.commands.train import train
    from vla_rl.contracts import InputError, RunError
    from vla_rl.diagnosis.findings import Diagnosis
    from vla_rl.evaluation.statistics import Difference, Score
    from vla_rl.reports.comparison import Comparison
    from vla_rl.runs.folder import Summary

__all__ = [
    "Comparison",
    "Diagnosis",
    "Difference",
    "InputError",
    "LoadedPolicy",
    "RunError",
    "Score",
    "SingleEnv",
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
    "load_policy",
    "make_env",
    "serve",
    "setup",
    "sft",
    "train",
]

_MODULES = {
    "Comparison": "reports.comparison",
    "Diagnosis": "diagnosis.findings",
    "Difference": "evaluation.statistics",
    "InputError": "contracts",
    "LoadedPolicy": "commands.interactive",
    "RunError": "contracts",
    "Score": "evaluation.statistics",
    "SingleEnv": "commands.interactive",
    "Summary": "runs.folder",
    "load_policy": "commands.interactive",
    "make_env": "commands.interactive",
}

COMMANDS = tuple(name for name in __all__ if name not in _MODULES)
"""Each is the function of that name in `vla_rl.commands.NAME`."""


def __getattr__(name: str) -> Any:
    """Import on first use: simulator workers import this package, and must not pay for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'vla_rl' has no attribute '{name}'")
    module = _MODULES.get(name, f"commands.{name}")
    return getattr(import_module(f"vla_rl.{module}"), name)


def __dir__() -> "list[str]":
    """Let a notebook complete the names that are not imported yet."""
    return sorted({*globals(), *__all__})
