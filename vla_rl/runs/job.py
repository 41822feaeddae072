"""A job: one command's turn at a run's folder, which it starts or resumes."""

import shlex
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

import torch

from vla_rl.config.settings import folder_to_resume
from vla_rl.contracts import InputError, RunError
from vla_rl.runs.environment import device_name, installed_versions
from vla_rl.runs.folder import RunFolder, Summary
from vla_rl.runs.progress import Display
from vla_rl.runs.scoring import Conditions
from vla_rl.storage import read_json, user_path

# Where and how fast it runs. What another path or address would change is caught by the hash of the weights.
_MAY_CHANGE = (
    *("run", "device", "policy.path", "policy.url", "policy.timeout_s", "reward.path"),
    *("sim.workers", "sim.slots", "sim.groups", "sim.timeout_s", "sim.restarts", "sim.max_growth_gib"),
    *("sim.assets", "sim.python", "sim.kept_tasks", "sampler.fast_path"),
    *("robot.python", "robot.host", "robot.cameras", "robot.connect_s"),
)


Values = dict[str, Any]
T = TypeVar("T")
Load = Callable[[Sequence[str], Values | None], tuple[T, Values]]
"""Gives the settings and their plain values, from arguments over stored values."""

# The first of these sections that a stored configuration has tells which command wrote it.
_COMMANDS = {"algo": "train", "sft": "sft", "classifier": "classifier", "robot": "deploy", "eval": "eval"}
_CLOCK_INTERVAL_S = 10.0
_UNCHECKED = "The evaluation was resumed, and its policy has no weights here by which to check that it is the same."


def require_same_run(folder: str, stored: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> None:
    """Refuse settings that differ from the `stored` ones. `free` names the command's keys that may."""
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


def open_run(
    command: str, arguments: Sequence[str], load: Load[T], may_change: Collection[str] = (), label: str | None = None
) -> tuple[T, "Job"]:
    """Return the settings and the job of a new run or a resumed one. It writes nothing.

    `may_change` names the command's own keys or sections that a resumed run may be given anew. A folder that is
    named by the clock ends in `label`, or else in the command.
    """
    started = time.monotonic()
    if (wanted := folder_to_resume(arguments)) is None:
        settings, values = load(arguments, None)
        if not values["run"]["resume"]:
            folder = RunFolder.new(values["run"]["dir"], command, label)
            return settings, Job(command, folder, values, False, started)
        wanted = values["run"]["dir"]

    folder = RunFolder(user_path(wanted))
    stored = folder.read_config() if folder.config.is_file() else {}
    if (found := next((name for section, name in _COMMANDS.items() if section in stored), None)) != command:
        advice = f"Resume it with `vla-rl {found}`." if found else "Leave out run.resume to start one."
        raise InputError(f"run.dir={wanted} holds no `{command}` run to resume. {advice}")
    stored["run"] = stored.get("run", {}) | {"dir": wanted, "resume": True}
    settings, values = load(arguments, stored)
    require_same_run(wanted, load([], stored)[1], values, may_change)
    return settings, Job(command, folder, values, True, started)


def how_to_continue(command: str, folder: RunFolder) -> str:
    return f"To continue: vla-rl {command} run.resume=true run.dir={shlex.quote(str(folder.path))}"


class Job:
    """A context in which the folder is locked, and an interruption says how to go on. `open` is its first write."""

    def __init__(self, command: str, folder: RunFolder, values: Values, resumes: bool, started: float) -> None:
        self.folder, self.resumes = folder, resumes
        self._command, self._values, self._started = command, values, started
        self._stack, self._earlier_s, self._noted = ExitStack(), 0.0, started
        self._conditions: Conditions | None = None
        self._opened = False

    def __enter__(self) -> Self:
        if self.resumes:
            self._stack.enter_context(self.folder.locked())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if not self._opened or not self.folder.config.exists():
                return
            if self._conditions is not None:
                with suppress(RunError):  # the disk may be what stopped it, and only the clock is lost
                    self._conditions.write(self.folder, self.wall_s())
            if isinstance(error, KeyboardInterrupt | RunError | torch.OutOfMemoryError):
                Display().say(how_to_continue(self._command, self.folder))

    def finished(self) -> Summary | None:
        """Return the summary of a resumed run that has written one, and say so. Call it once no work is left."""
        if not self.resumes or (summary := self.folder.finished()) is None:
            return None
        Display().say(f"The run in {self.folder.path} is finished, and stays as it is.")
        return summary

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

    def open(self, device: torch.device, earlier_s: float = 0.0) -> None:
        """Make the folder, or mend that of a resumed run, which has taken `earlier_s` so far."""
        values = self._values | {"run": self._values["run"] | {"resume": False}}
        if self.resumes:
            self.folder.reopen(values, device)
        else:
            self.folder.create(values, device)
            self._stack.enter_context(self.folder.locked())
        self._opened, self._earlier_s = True, earlier_s

    def begin(self, conditions: Conditions, device: torch.device) -> list[str]:
        """`check` an evaluation's folder, and `open` it. Returns caveats."""
        caveats = []
        if earlier := self.check(conditions):
            caveats = _other_environment(self.folder, device)
            if conditions.weights is None:
                caveats.insert(0, _UNCHECKED)
        self.open(device, earlier.wall_s if earlier else 0.0)
        conditions.write(self.folder, self.wall_s())
        self._conditions = conditions
        return caveats

    def tick(self) -> None:
        """Note the time now and then, so that a job that is killed still counts."""
        if self._conditions is not None and time.monotonic() - self._noted > _CLOCK_INTERVAL_S:
            self.folder.require_there()
            self._conditions.write(self.folder, self.wall_s())
            self._noted = time.monotonic()

    def wall_s(self) -> float:
        return self._earlier_s + time.monotonic() - self._started


def _other_environment(folder: RunFolder, device: torch.device) -> list[str]:
    """Return a caveat if versions or the device differ from the first job's, which the report shows."""
    stored = read_json(folder.environment, "versions", "hardware")
    then = stored["versions"] | {"the device": stored["hardware"].get("device")}
    now = installed_versions() | {"the device": device_name(device)}
    changed = [f"{name} {now[name]} in place of {was}" for name, was in then.items() if now.get(name, was) != was]
    return [f"The evaluation was resumed with {', '.join(changed)}."] if changed else []
