"""Where a simulator runs: in this process, in workers, or under another Python."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.contracts.env import Env, SimConfig
from vla_rl.contracts.errors import require
from vla_rl.contracts.machine import Footprint, Resources
from vla_rl.contracts.ranges import MAX_BATCH, MAX_GIB, bounded
from vla_rl.contracts.side_environment import SideEnvironment, find_python
from vla_rl.contracts.specs import EnvSpec

if TYPE_CHECKING:
    from typing import Self

_SLOTS = 8
_MOST_WORKERS = 4_096
_WORKER_BYTES = 2**28  # Python, NumPy and a small simulator


@dataclass
class HostedConfig(SimConfig):
    """What `WorldConfig` and `WorldBatchConfig` share.

    The settings are copied to each worker. The trainer may lack the simulator and the worker may lack torch, so
    the module that defines them imports the simulator only inside methods.
    """

    workers: int | None = bounded(None, ge=0, le=_MOST_WORKERS)  # processes; 0: this one; null: as suits the simulator
    slots: int | None = bounded(_SLOTS, ge=1, le=MAX_BATCH)  # episodes at once, over all workers; null: as suits it
    timeout_s: float = bounded(600.0, gt=0)  # a worker that is silent for longer is restarted
    restarts: int = bounded(3, ge=0)  # of a worker that finishes no episode in between; one more death stops the run
    max_growth_gib: float | None = bounded(4.0, gt=0, le=MAX_GIB)  # of a worker; then it is replaced
    python: str | None = None  # the workers' interpreter, or its environment; null: see `_interpreter`

    _side: ClassVar[SideEnvironment | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.python is None or self.workers != 0, "sim.workers", 0, "at least 1 with sim.python")

    def unused_keys(self) -> dict[str, str]:
        """The settings that would have no effect, each with the reason."""
        reason = "the simulator runs in the command's own process, unless sim.workers is at least 1"
        return dict.fromkeys(("timeout_s", "restarts", "max_growth_gib"), reason) if self._stays_in_process() else {}

    @abstractmethod
    def describe(self) -> EnvSpec:
        """The spec, worked out under the simulator's Python. Refuses unknown suites and tasks."""

    def prepare(self) -> dict[str, str]:
        """Check drivers and fetch assets, under the simulator's Python. Returns variables for the workers."""
        return {}

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        """What all slots together may come to take, which the memory plan leaves free. 0 workers: this process."""
        return Footprint(host_bytes=workers * _WORKER_BYTES)

    def spec(self) -> EnvSpec:
        known = vars(self).get("_described")  # describing may take a process and a scene; workers inherit it
        if known is None or known[0] != repr(self):
            known = vars(self)["_described"] = repr(self), self._ask("describe")
        return known[1]

    def fitted(self, resources: Resources | None = None) -> Self:
        """These settings, with the sizes that are null chosen for `resources`: by default this learner's."""
        return self._with(**self._choose(self.spec(), resources))

    def open(self) -> Env:
        from vla_rl.rollout.pool import WorkerPool

        config = self.fitted()  # refuses bad settings before any download
        python, variables = self._interpreter(), self._ask("prepare")
        workers = config._count_workers()
        env = WorkerPool.here(config, workers, python, variables) if workers else config._host(config._count_slots())
        return config._stating_sizes(env, workers)

    def _stating_sizes(self, env: Env, workers: int) -> Env:
        footprint = self.footprint(env.spec, env.slots, workers)
        env.workers, env._groups = workers, self._count_groups()
        env.host_bytes, env.gpu_bytes = footprint.host_bytes, footprint.gpu_bytes
        return env

    def _choose(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        """Sizes by key, for a simulator whose defaults follow from the machine."""
        return {}

    def _with(self, **sizes: int) -> Self:
        """A copy that keeps the spec, which no size changes."""
        if not sizes:
            return self
        other = replace(self, **sizes)  # type: ignore[arg-type]
        vars(other)["_described"] = repr(other), self.spec()
        return other

    def _with_workers(self, workers: int) -> HostedConfig:
        return self._with(workers=workers)

    def _count_slots(self) -> int:
        return self.slots or self.fitted().slots or type(self).slots or _SLOTS

    def _count_workers(self) -> int:
        """0: the simulator runs in this process."""
        return self._wanted_workers() if self._interpreter() is None else max(self._wanted_workers(), 1)

    def _wanted_workers(self) -> int:
        return min(self._default_workers() if self.workers is None else self.workers, self._count_slots())

    def _count_groups(self) -> int:
        return 1

    @abstractmethod
    def _host(self, slots: int) -> Env:
        """So many slots in this process."""

    def _default_workers(self) -> int:
        return Resources.here(gpu=False).cores

    def _package(self) -> str:
        """The one that defines the simulator, which a worker under another Python borrows."""
        return type(self).__module__.partition(".")[0]

    def _require_side(self) -> None:
        if self._side is not None:
            self._side.require()

    def _set_up(self, say: Callable[[str], None]) -> None:
        """What `vla-rl setup` does besides building `_side`."""

    def _interpreter(self) -> str | None:
        """`sim.python`, else the one that `vla-rl setup` built if this one lacks the simulator. None: this one."""
        if self.python is not None:
            return find_python(self.python)
        if self._side is None or not self._side.lacking() or not self._side.built():
            return None
        expected = f"at least 1, since sim={self._side.name} runs under {self._side.python}"
        require(self.workers != 0, "sim.workers", 0, expected)
        return str(self._side.python)

    def _ask(self, method: str) -> Any:
        from vla_rl.rollout.process import ask_once

        python = self._interpreter()
        apart = python is not None or (method == "describe" and self._describes_in_worker())
        return ask_once(self, method, python) if apart else getattr(self, method)()

    def _stays_in_process(self) -> bool:
        """Whether the settings alone show that there will be no worker."""
        return self.workers == 0

    def _describes_in_worker(self) -> bool:
        """Whether `describe` plays the simulator, and so needs a worker's deadline."""
        return False
