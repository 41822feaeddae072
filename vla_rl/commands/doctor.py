"""`vla-rl doctor`: check a set-up before training. The checks are in `vla_rl.diagnosis`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import Any

from vla_rl.commands.keywords import takes_keywords
from vla_rl.commands.train import load as load_training
from vla_rl.commands.train import settings_and_folder, typed_keys
from vla_rl.config.settings import load_settings
from vla_rl.diagnosis.examination import DoctorConfig, Examination
from vla_rl.diagnosis.findings import Diagnosis
from vla_rl.runs.folder import DIAGNOSIS
from vla_rl.runs.progress import Display
from vla_rl.storage import write_json
from vla_rl.training.preflight import Finding
from vla_rl.training.settings import RobotTrainSettings, TrainSettings

_STYLES = {"ok": None, "unknown": "cyan", "warning": "yellow", "fault": "bold red"}
_INDENT = 29


@dataclass
class DoctorSettings:
    """The settings that `doctor` has besides those of `train`."""

    doctor: DoctorConfig


def load(
    arguments: Sequence[str], stored: dict[str, Any] | None = None
) -> tuple[TrainSettings | RobotTrainSettings, dict[str, Any]]:
    """Return the settings of `train`, and their plain values together with the `doctor` section."""
    config, shared = _own_and_shared(arguments)
    settings, values = load_training(shared, stored)
    return settings, values | {"doctor": asdict(config)}


@takes_keywords
def doctor(*arguments: str) -> Diagnosis:
    """Check what `train` would do with the same settings, and return the findings. A fault raises nothing."""
    config, shared = _own_and_shared(arguments)
    settings, run = settings_and_folder(shared, "doctor")
    if not (settings.algo.takes_demonstrations or "path" in typed_keys(shared, "data")):  # a recipe's is for `sft`
        settings = replace(settings, data=replace(settings.data, path=None))
    folder = run.path
    if settings.run.dir is not None:  # write into a subfolder, so that `train` can still use run.dir
        names = (f"{DIAGNOSIS}-{n}" if n > 1 else DIAGNOSIS for n in count(1))
        folder = next(run.path / name for name in names if not (run.path / name).exists())
    folder.mkdir(parents=True)

    display = Display(bars=False)
    examination = Examination(settings, config, folder, _Printer(display).show)
    examination.run()
    diagnosis = Diagnosis(folder, tuple(examination.findings))
    write_json(
        folder / "findings.json", {"ok": diagnosis.ok, "findings": [asdict(each) for each in diagnosis.findings]}
    )
    counts = Counter(each.status for each in diagnosis.findings)
    faults = ", ".join(dict.fromkeys(each.check for each in diagnosis.faults)) or "none found"
    display.say(f"\nFaults: {faults}. Warnings: {counts['warning']}. Unknown: {counts['unknown']}.", "bold")
    display.say(f"Files: {folder}")
    return diagnosis


def _own_and_shared(arguments: Sequence[str]) -> tuple[DoctorConfig, list[str]]:
    """Return the `doctor.*` settings, and the remaining arguments, which are `train`'s."""
    own = [each for each in arguments if each.lstrip("+").startswith(("doctor.", "doctor="))]
    shared = [each for each in arguments if each not in own]
    recipe = [each for each in shared if each.lstrip("+").startswith("recipe=")]
    return load_settings(DoctorSettings, [*recipe, *own]).doctor, shared


class _Printer:
    """Prints findings. Where several in a row have the same text, only the first prints it."""

    def __init__(self, display: Display) -> None:
        self._display, self._last = display, ""

    def show(self, finding: Finding) -> None:
        repeated = str(finding) == self._last
        self._last = str(finding)
        status = finding.status.upper() if finding.status == "fault" else finding.status
        head = f"{status:9}{finding.check}".ljust(_INDENT)
        self._display.say(head + ("Likewise." if repeated else finding.text), _STYLES[finding.status])
        if finding.fix and not repeated:
            self._display.say(f"{'':{_INDENT}}{'' if finding.status == 'unknown' else 'Fix: '}{finding.fix}")
