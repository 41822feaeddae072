"""Where a simulator runs: in this process, in workers, or under another Python."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from vla_rl.contracts.env import Env, SimConfig
from vla_rl.contracts.errors import require
from vla_rl.contracts.machine import usable_cores
from vla_rl.contracts.side_environment import SideEnvironment, find_python
from vla_rl.contracts.specs import EnvSpec


@dataclass
class HostedConfig(SimConfig):
    """What `WorldConfig` and `WorldBatchConfig` share.

    The settings are copied to each worker. The trainer may lack the simulator and the worker may lack torch, so
    the module that defines them imports the simulator only inside methods.
    """

    workers: int | None = None  # processes; 0: this process; null: as suits the simulator
    slots: int = 8  # episodes that run at once, over all workers
    timeout_s: float = 600.0  # a worker that is silent for longer is restarted
    restarts: int = 3  # of a worker that finishes no episode in between; one more death stops the run
    max_growth_gib: float | None = 4.0  # of a worker's memory after its first episode; then it is replaced
    python: str | None = None  # the workers' interpreter, or its environment; null: see `_interpreter`

    _side: ClassVar[SideEnvironment | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.workers is None or self.workers >= 0, "sim.workers", self.workers, "0 or more")
        require(self.slots > 0, "sim.slots", self.slots, "at least 1")
        require(self.timeout_s > 0, "sim.timeout_s", self.timeout_s, "positive")
        require(self.restarts >= 0, "sim.restarts", self.restarts, "0 or more")
        growth = self.max_growth_gib
        require(growth is None or growth > 0, "sim.max_growth_gib", growth, "positive, or null")
        require(self.python is None or self.workers != 0, "sim.workers", 0, "at least 1 with sim.python")

    @abstractmethod
    def describe(self) -> EnvSpec:
        """The spec, worked out under the simulator's Python. Refuses unknown suites and tasks."""

    def prepare(self) -> dict[str, str]:
        """Check drivers and fetch assets, under the simulator's Python. Returns variables for the workers."""
        return {}

    def spec(self) -> EnvSpec:
        known = vars(self).get("_described")  # describing may take a process and a scene; workers inherit it
        if known is None or known[0] != repr(self):
            known = vars(self)["_described"] = repr(self), self._ask("describe")
        return known[1]

    def open(self) -> Env:
        from vla_rl.rollout.pool import WorkerPool

        self.spec()  # refuses bad settings before any download
        python, variables = self._interpreter(), self._ask("prepare")
        workers = self._count_workers()
        env = WorkerPool.here(self, workers, python, variables) if workers else self._host(self.slots)
        env._groups = self._count_groups()
        return env

    def _with_workers(self, workers: int) -> HostedConfig:
        other = replace(self, workers=workers)
        vars(other)["_described"] = repr(other), self.spec()
        return other

    def _count_workers(self) -> int:
        """0: the simulator runs in this process."""
        return self._wanted_workers() if self._interpreter() is None else max(self._wanted_workers(), 1)

    def _wanted_workers(self) -> int:
        return min(self._default_workers() if self.workers is None else self.workers, self.slots)

    def _count_groups(self) -> int:
        return 1

    @abstractmethod
    def _host(self, slots: int) -> Env:
        """So many slots in this process."""

    def _default_workers(self) -> int:
        return max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)  # torchrun's learners share them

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
        return getattr(self, method)() if python is None else ask_once(self, method, python)
