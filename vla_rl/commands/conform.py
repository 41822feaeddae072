"""`vla-rl conform`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import RunError, SimConfig, unknown
from vla_rl.diagnosis import conformance
from vla_rl.diagnosis.conformance import BrokenError, NotApplicableError, Probe
from vla_rl.envs.config import HostedConfig
from vla_rl.runs.progress import Display

_CHECKS = {
    check.__name__: check
    for check in (
        *(
            conformance.shapes,
            conformance.seeding,
            conformance.fresh_frame,
            conformance.chunks,
            conformance.partial_reset,
        ),
        *(conformance.stepping_apart, conformance.last_observation),
        *(conformance.upright_images, conformance.translation, conformance.rotation, conformance.gripper),
    )
}


@dataclass
class ConformSettings:
    sim: SimConfig


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[ConformSettings, dict[str, Any]]:
    settings = load_settings(ConformSettings, arguments)
    return settings, to_values(settings)


def conform(*arguments: str) -> dict[str, str]:
    """Check a simulator against the contract. Returns each check's outcome, and raises `RunError` if any fails."""
    sim, display = load(arguments)[0].sim, Display()
    if isinstance(sim, HostedConfig):  # slots disturb each other only where they share a process
        workers = sim.default_workers() if sim.workers is None else sim.workers
        sim = replace(sim, slots=min(sim.slots or 2, 2), workers=1 if workers else sim.workers)
    exempt = sim.exemptions()
    for name in exempt.keys() - _CHECKS.keys():
        raise unknown(f"check in {type(sim).__name__}.exemptions:", name, _CHECKS)
    outcomes, failures = {}, []
    with sim.open() as env:
        probe = Probe(env, repeatable="seeding" not in exempt)
        for name, check in _CHECKS.items():
            try:
                if name in exempt:
                    raise NotApplicableError(exempt[name])
                check(probe)
                outcomes[name] = "passed"
            except NotApplicableError as reason:
                outcomes[name] = f"not applicable: {reason}"
            except (BrokenError, RunError) as fault:
                if isinstance(fault, RunError) and name != "shapes":
                    raise
                outcomes[name] = "FAILED"
                if name == "seeding":  # the checks that play an episode twice would only repeat the news
                    probe.repeatable = False
                failures.append(f"{name}: {str(fault).rstrip('.')}.")
            display.say(f"{name:18}{outcomes[name]}")
            if outcomes["shapes"] == "FAILED":  # the other checks rely on them
                break
    if failures:
        raise RunError("\n".join([f"sim={env.spec.simulator} breaks the environment contract.", *failures]))
    return outcomes
