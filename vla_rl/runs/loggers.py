"""Optional copies of `metrics.jsonl` for dashboards."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from netrc import NetrcParseError, netrc
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from vla_rl.contracts import InputError, derive_seed, require_extra
from vla_rl.storage import read_json

Log = Callable[[int, Mapping[str, float]], None]


class LoggerConfig(ABC):
    """The `logger.*` settings, as a dataclass named by `logger._target_`."""

    def check(self) -> None:  # noqa: B027 - optional
        """Refuse now what would fail in `open`."""

    @abstractmethod
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> AbstractContextManager[Log]:
        """Yield `log(iteration, metrics)` for a run that starts or resumes after `iteration`."""


@contextmanager
def open_guarded(
    logger: LoggerConfig, folder: Path, settings: Mapping[str, Any], iteration: int, warn: Callable[[str], None]
) -> Iterator[Log]:
    """Open `logger`. Its first failure ends the logging and is given to `warn`, and the run goes on."""
    failed = False

    @contextmanager
    def guard(when: str) -> Iterator[None]:
        nonlocal failed
        try:
            yield
        except Exception as error:
            if not failed:
                warn(f"The logger failed {when} ({type(error).__name__}: {error}). metrics.jsonl has every iteration.")
            failed = True

    def guarded(number: int, metrics: Mapping[str, float]) -> None:
        if not failed:
            with guard(f"at iteration {number}"):
                log(number, metrics)

    opened = ExitStack()
    with guard("to start"):
        log = opened.enter_context(logger.open(folder, settings, iteration))
    try:
        yield guarded
    finally:
        ending = sys.exc_info()
        with guard("to finish"):
            opened.__exit__(*ending)


@dataclass
class NoLogger(LoggerConfig):
    @contextmanager
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> Iterator[Log]:
        yield lambda iteration, metrics: None


@dataclass
class TensorBoard(LoggerConfig):
    def check(self) -> None:
        require_extra("tensorboard", "logger=tensorboard", "tensorboard")

    @contextmanager
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> Iterator[Log]:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what an interrupted run logged after its last checkpoint.
        with SummaryWriter(str(folder / "tensorboard"), purge_step=iteration + 1, flush_secs=10) as writer:

            def log(iteration: int, metrics: Mapping[str, float]) -> None:
                for name, value in metrics.items():
                    writer.add_scalar(name, value, iteration)

            yield log


@dataclass
class Wandb(LoggerConfig):
    project: str = "vla-rl"
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None  # null: as WANDB_MODE or `wandb offline` says, else online

    def check(self) -> None:
        require_extra("wandb", "logger=wandb", "wandb")
        if self.mode == "offline":
            return
        import wandb

        known = wandb.setup().settings  # from its variables and its files
        if (self.mode or known.mode) == "online" and not _has_wandb_key(known):
            raise InputError("logger=wandb found no API key. Run `wandb login`, or set logger.mode=offline.")

    @contextmanager
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> Iterator[Log]:
        import wandb

        started = read_json(folder / "environment.json")["started"]
        run = wandb.init(
            project=self.project,
            entity=self.entity,
            mode=self.mode,
            dir=folder,
            name=folder.name,
            id=f"{derive_seed(started):x}",  # a resumed run continues its own charts
            resume="allow",
            config=dict(settings),
            settings=wandb.Settings(quiet=True, console="off"),
        )
        exit_code = 0
        try:
            run.define_metric("*", step_metric="iteration")
            # wandb drops a step that it has, as after a kill, when the iterations since the checkpoint come again.
            yield lambda iteration, metrics: run.log({**metrics, "iteration": iteration}, step=iteration, commit=True)
        except Exception:  # a stop that was asked for is no failure
            exit_code = 1
            raise
        finally:
            _finish(run, exit_code)


def _finish(run: Any, exit_code: int) -> None:
    import wandb

    try:
        run.finish(exit_code)
    except Exception:
        with suppress(Exception, SystemExit):
            wandb.teardown()  # else it tries its dead service again as Python exits, and prints a traceback
        raise


def _has_wandb_key(known: Any) -> bool:
    """Without one wandb would prompt, and hang an unattended job. Its own `login` would rewrite the user's settings."""
    if known.api_key or known.identity_token_file:
        return True
    for file in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, NetrcParseError):
            if netrc(Path(file).expanduser()).authenticators(urlsplit(known.base_url).netloc):
                return True
    return False
