"""Starting or resuming the folder of `eval` or `deploy`."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import torch

from vla_rl.config.sections import ResumableRunConfig
from vla_rl.config.values import Typed, convert
from vla_rl.contracts import InputError, RunError
from vla_rl.runs.conditions import Conditions
from vla_rl.runs.environment import device_name, installed_versions
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.progress import Display
from vla_rl.runs.resuming import require_same_run
from vla_rl.storage import read_json, user_path

Values = dict[str, Any]
T = TypeVar("T")

_MAY_CHANGE = "robot.python", "robot.host", "robot.cameras", "robot.connect_s"
_CLOCK_INTERVAL_S = 10.0
_UNCHECKED = "The evaluation was resumed, and its policy has no weights here by which to check that it is the same."


def open_sitting(
    command: str, place: str, arguments: Sequence[str], load: Callable[[Sequence[str], Values | None], tuple[T, Values]]
) -> tuple[T, "Sitting"]:
    """`load` gives the settings and their plain values, from arguments over stored values. `place` is sim or robot."""
    started = time.monotonic()
    typed = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    wanted = convert(Typed(typed.get("run.dir", "")), str | None, "run.dir")
    if wanted is None or not convert(Typed(typed.get("run.resume", "false")), bool, "run.resume"):
        settings, values = load(arguments, None)
        run = ResumableRunConfig(**values["run"])
        if not run.resume:
            return settings, Sitting(command, RunFolder.new(run.dir, command), values, False, started)
        wanted = str(run.dir)

    folder = RunFolder(user_path(wanted))
    stored = folder.read_config() if folder.config.is_file() else {}
    if "algo" in stored or not {place, "eval"} <= stored.keys():
        raise InputError(f"run.dir={wanted} holds no `{command}` run to resume. Leave out run.resume to start one.")
    settings, values = load([*arguments, "run.resume=true", f"run.dir='{wanted}'"], stored)
    require_same_run(wanted, stored, values, _MAY_CHANGE)
    return settings, Sitting(command, folder, values, True, started)


class Sitting:
    """Within it the folder is locked, and an interruption says how to go on. Only `begin` writes anything."""

    def __init__(self, command: str, folder: RunFolder, values: Values, resumes: bool, started: float) -> None:
        self.folder, self.resumes = folder, resumes
        self._command, self._values, self._started = command, values, started
        self._stack, self._earlier_s, self._noted = ExitStack(), 0.0, started
        self._conditions: Conditions | None = None

    def __enter__(self) -> Self:
        if self.resumes:
            self._stack.enter_context(self.folder.locked())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if self._conditions is not None:
                self._conditions.write(self.folder, self.wall_s())
                if isinstance(error, KeyboardInterrupt | RunError | torch.OutOfMemoryError):
                    folder = shlex.quote(str(self.folder.path))
                    Display().say(f"To continue: vla-rl {self._command} run.resume=true run.dir={folder}")

    def settle(self, policy: Values) -> None:
        """Store what loading has settled of the `policy` section, such as a Hub name's commit."""
        self._values = self._values | {"policy": self._values["policy"] | policy}

    def check(self, conditions: Conditions) -> Conditions | None:
        """Refuse to add episodes to those of other conditions. Returns the stored ones, if there are any."""
        folder = self.folder
        earlier = Conditions.read(folder) if self.resumes else None
        if earlier is None and folder.rows(folder.episodes):
            raise InputError(f"{folder.conditions} is missing, so the run cannot be checked. Start a new run.")
        if earlier and (change := conditions.change_from(earlier)):
            raise InputError(f"The run in {folder.path} began with {change}. Restore that, or start a new run.")
        return earlier

    def begin(self, conditions: Conditions, device: torch.device) -> list[str]:
        """Make the folder, or `check` it. Returns caveats."""
        folder, caveats = self.folder, []
        values = self._values | {"run": self._values["run"] | {"resume": False}}
        if not self.resumes:
            folder.create(values, device)
            self._stack.enter_context(folder.locked())
        elif earlier := self.check(conditions):
            self._earlier_s = earlier.wall_s
            caveats = [_UNCHECKED] * (conditions.weights is None) + _other_environment(folder, device)
        folder.reopen(values, device)
        conditions.write(folder, self.wall_s())
        self._conditions = conditions
        return caveats

    def tick(self) -> None:
        """Note the time now and then, so that a sitting that is killed still counts."""
        if self._conditions is not None and time.monotonic() - self._noted > _CLOCK_INTERVAL_S:
            self._conditions.write(self.folder, self.wall_s())
            self._noted = time.monotonic()

    def wall_s(self) -> float:
        return self._earlier_s + time.monotonic() - self._started


def _other_environment(folder: RunFolder, device: torch.device) -> list[str]:
    """The report's provenance is that of the first sitting."""
    stored = read_json(folder.environment, "versions", "hardware")
    then = stored["versions"] | {"the device": stored["hardware"].get("device")}
    now = installed_versions() | {"the device": device_name(device)}
    changed = [f"{name} {now[name]} in place of {was}" for name, was in then.items() if now.get(name, was) != was]
    return [f"The evaluation was resumed with {', '.join(changed)}."] if changed else []
