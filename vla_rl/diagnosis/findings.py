"""The result of `doctor`, and the findings of checks that failed to run."""

from dataclasses import dataclass
from pathlib import Path

from vla_rl.training.preflight import Finding


@dataclass(frozen=True)
class Diagnosis:
    """All the findings of `doctor`, in order. `dir` holds its files, and `ok` says that there is no fault."""

    dir: Path
    findings: tuple[Finding, ...]

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(each for each in self.findings if each.status == "fault")

    @property
    def ok(self) -> bool:
        return not self.faults


def fault_from(check: str, error: Exception) -> Finding:
    """Return the fault for an `InputError` or a `RunError`, whose message holds its own advice."""
    return Finding(check, "fault", str(error), "Correct that, and run `vla-rl doctor` again.")


def unchecked(checks: tuple[str, ...], why: str, how: str = "") -> list[Finding]:
    """Return an "unknown" finding for each of `checks`. `how` says how to find out."""
    return [Finding(check, "unknown", why, how) for check in checks]
