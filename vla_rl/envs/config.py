"""The settings of a simulator that we host: in this process, in workers, or under another Python."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.contracts import Env, EnvSpec, Footprint, Resources, SimConfig, World, WorldBatch, bounded, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB
from vla_rl.envs.side_environment import SideEnvironment, find_python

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
    python: str | None = None  # the workers' interpreter, or its environment; null: see `find_interpreter`

    side_environment: ClassVar[SideEnvironment | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.python is None or self.workers != 0, "sim.workers", 0, "at least 1 with sim.python")

    def unused_keys(self) -> dict[str, str]:
        """The settings that would have no effect, each with the reason."""
        reason = "the simulator runs in the command's own process, unless sim.workers is at least 1"
        return dict.fromkeys(("timeout_s", "restarts", "max_growth_gib"), reason) if self.stays_in_process() else {}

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
            known = vars(self)["_described"] = repr(self), self.ask_simulator("describe")
        return known[1]

    def fitted(self, resources: Resources | None = None) -> Self:
        """These settings, with the sizes that are null chosen for `resources`: by default this learner's."""
        return self.with_sizes(**self.choose_sizes(self.spec(), resources))

    def open(self) -> Env:
        from vla_rl.envs.pool import WorkerPool

        config = self.fitted()  # refuses bad settings before any download
        python, variables = self.find_interpreter(), self.ask_simulator("prepare")
        workers = config.count_workers()
        env = (
            WorkerPool.here(config, workers, python, variables)
            if workers
            else config.open_in_process(config.count_slots())
        )
        return config.note_sizes(env, workers)

    def note_sizes(self, env: Env, workers: int) -> Env:
        footprint = self.footprint(env.spec, env.slots, workers)
        env.workers, env.slot_groups = workers, self._count_groups()
        env.host_bytes, env.gpu_bytes = footprint.host_bytes, footprint.gpu_bytes
        return env

    def choose_sizes(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        """Sizes by key, for a simulator whose defaults follow from the machine."""
        return {}

    def with_sizes(self, **sizes: int) -> Self:
        """A copy that keeps the spec, which no size changes."""
        if not sizes:
            return self
        other = replace(self, **sizes)  # type: ignore[arg-type]
        vars(other)["_described"] = repr(other), self.spec()
        return other

    def with_workers(self, workers: int) -> HostedConfig:
        return self.with_sizes(workers=workers)

    def count_slots(self) -> int:
        return self.slots or self.fitted().slots or type(self).slots or _SLOTS

    def count_workers(self) -> int:
        """0: the simulator runs in this process."""
        return self.wanted_workers() if self.find_interpreter() is None else max(self.wanted_workers(), 1)

    def wanted_workers(self) -> int:
        return min(self.default_workers() if self.workers is None else self.workers, self.count_slots())

    def _count_groups(self) -> int:
        return 1

    @abstractmethod
    def open_in_process(self, slots: int) -> Env:
        """So many slots in this process."""

    def default_workers(self) -> int:
        return Resources.here(gpu=False).cores

    def source_package(self) -> str:
        """The one that defines the simulator, which a worker under another Python borrows."""
        return type(self).__module__.partition(".")[0]

    def require_side_environment(self) -> None:
        if self.side_environment is not None:
            self.side_environment.require()

    def finish_setup(self, say: Callable[[str], None]) -> None:
        """What `vla-rl setup` does besides building `side_environment`."""

    def find_interpreter(self) -> str | None:
        """`sim.python`, else the one that `vla-rl setup` built if this one lacks the simulator. None: this one."""
        if self.python is not None:
            return find_python(self.python)
        if self.side_environment is None or not self.side_environment.lacking() or not self.side_environment.built():
            return None
        expected = f"at least 1, since sim={self.side_environment.name} runs under {self.side_environment.python}"
        require(self.workers != 0, "sim.workers", 0, expected)
        return str(self.side_environment.python)

    def ask_simulator(self, method: str) -> Any:
        from vla_rl.envs.worker import ask_once

        python = self.find_interpreter()
        apart = python is not None or (method == "describe" and self.describes_in_worker())
        return ask_once(self, method, python) if apart else getattr(self, method)()

    def stays_in_process(self) -> bool:
        """Whether the settings alone show that there will be no worker."""
        return self.workers == 0

    def describes_in_worker(self) -> bool:
        """Whether `describe` plays the simulator, and so needs a worker's deadline."""
        return False


@dataclass
class WorldConfig(HostedConfig):
    """Settings of a simulator made of `World`s."""

    # Of slots, each with a batch of its own. One is simulated while the policy acts for another.
    groups: int = bounded(1, ge=1, le=MAX_BATCH)

    @abstractmethod
    def make_world(self) -> World:
        """Build one slot."""

    def _count_groups(self) -> int:
        return self.groups

    def open_in_process(self, slots: int) -> Env:
        from vla_rl.envs.local import LocalEnv

        return LocalEnv(self.make_world, self.spec(), slots)


@dataclass
class WorldBatchConfig(HostedConfig):
    """Settings of a simulator that is a `WorldBatch`. Unless `sim.workers` says otherwise, there is one batch."""

    @abstractmethod
    def make_batch(self, size: int) -> WorldBatch:
        """Build `size` slots."""

    def batched(self) -> bool:
        """False where the simulator can only make batches of one. They are then spread over a worker per core."""
        return True

    def exemptions(self) -> dict[str, str]:
        return {"stepping_apart": "all slots step together"} if self.batched() else {}

    def runs_on_gpu(self, spec: EnvSpec) -> bool | None:
        """Whether `spec` was described for a GPU. None: the simulator does not choose by the GPUs that it sees."""
        return None

    def describe_in_subprocess(self) -> None:
        """Work the spec out anew, for the GPUs that this process sees, in another that takes its GPU memory along."""
        from vla_rl.envs.worker import ask_once

        if getattr(self, "device", "cpu") != "cpu":
            spec = ask_once(self, "describe", self.find_interpreter() or sys.executable)
            vars(self)["_described"] = repr(self), spec

    def _count_groups(self) -> int:
        return 1  # a slot that is left out of a step is over

    def default_workers(self) -> int:
        return 0 if self.batched() else super().default_workers()

    def open_in_process(self, slots: int) -> Env:
        from vla_rl.envs.local import BatchOfOne, LocalEnv, LockstepEnv

        spec = self.spec()
        if self.batched():
            return LockstepEnv(self.make_batch(slots), spec, slots)
        return LocalEnv(lambda: BatchOfOne(self.make_batch(1)), spec, slots)
