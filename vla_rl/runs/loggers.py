"""Optional copies of `metrics.jsonl` for dashboards."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from netrc import NetrcParseError, netrc
from pathlib import Path
from typing import Any, cast

from vla_rl.contracts import InputError
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require_extra, unknown
from vla_rl.storage import read_json

Log = Callable[[int, Mapping[str, float]], None]


class LoggerConfig(ABC):
    """The `logger.*` settings, as a dataclass named by `logger._target_`."""

    def check(self) -> None:  # noqa: B027 - optional
        """Refuse now what would fail in `open`."""

    @abstractmethod
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> AbstractContextManager[Log]:
        """Yield `log(iteration, metrics)` for a run that starts or resumes after `iteration`."""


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
    mode: str | None = None  # "online" or "offline"; null: WANDB_MODE, else online

    def check(self) -> None:
        require_extra("wandb", "logger=wandb", "wandb")
        if self.mode not in (None, "online", "offline"):
            raise unknown("logger.mode", self.mode, ("online", "offline"))
        if (self.mode or os.environ.get("WANDB_MODE", "online")) == "online" and not _has_wandb_key():
            raise InputError("logger=wandb found no API key. Run `wandb login`, or set logger.mode=offline.")

    @contextmanager
    def open(self, folder: Path, settings: Mapping[str, Any], iteration: int) -> Iterator[Log]:
        import wandb

        started = read_json(folder / "environment.json")["started"]
        with wandb.init(
            project=self.project,
            entity=self.entity,
            mode=cast(Any, self.mode),
            dir=folder,
            name=folder.name,
            id=f"{derive_seed(started):x}",  # a resumed run continues its own charts
            resume="allow",
            config=dict(settings),
            settings=wandb.Settings(quiet=True, console="off"),
        ) as run:
            run.define_metric("*", step_metric="iteration")
            yield lambda iteration, metrics: run.log({**metrics, "iteration": iteration})


def _has_wandb_key() -> bool:
    """Where `wandb login` may have put one. Without it wandb would prompt, and hang an unattended job."""
    if any(os.environ.get(name) for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")):
        return True
    try:
        return any(login == "user" for login, _, _ in netrc(os.environ.get("NETRC")).hosts.values())
    except (OSError, NetrcParseError):
        return False
