"""The settings of a simulator that we host: in this process, in workers, or under another Python."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.contracts import (
    Download,
    Env,
    EnvSpec,
    Footprint,
    InputError,
    Resources,
    SimConfig,
    World,
    WorldBatch,
    bounded,
    require,
)
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB
from vla_rl.contracts.specs import joint_spec
from vla_rl.envs.local import BatchOfOne, JointWorld, LocalEnv, LockstepEnv
from vla_rl.envs.side_environment import SideEnvironment, find_python

if TYPE_CHECKING:
    from typing import Self

_DEFAULT_SLOTS = 8
_MAX_WORKERS = 4_096
_WORKER_BYTES = 2**28  # Python, NumPy and a small simulator


@dataclass
class HostedConfig(SimConfig):
    """The base of `WorldConfig` and `WorldBatchConfig`, which decides where the simulator runs and how large it is.

    A simulator must define `describe`, and may override the other methods. The settings are copied to each worker. The
    trainer may lack the simulator and a worker may lack PyTorch, so import the simulator only inside methods.
    """

    workers: int | None = bounded(None, ge=0, le=_MAX_WORKERS)  # processes; 0: this one; null: the simulator chooses
    slots: int | None = bounded(_DEFAULT_SLOTS, ge=1, le=MAX_BATCH)  # episodes at once in all; null: as for `workers`
    timeout_s: float = bounded(600.0, gt=0)  # a worker that is silent for longer is restarted
    restarts: int = bounded(3, ge=0)  # of a worker that finishes no episode in between; one more death stops the run
    max_growth_gib: float | None = bounded(4.0, gt=0, le=MAX_GIB)  # a worker that grows more is replaced
    python: str | None = None  # the workers' interpreter, or its environment; null: see `find_interpreter`

    side_environment: ClassVar[SideEnvironment | None] = None  # the packages that `vla-rl setup` installs for it

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.python is None or self.workers != 0, "sim.workers", 0, "at least 1 with sim.python")

    def unused_keys(self) -> dict[str, str]:
        reason = "the simulator runs in the command's own process, unless sim.workers is at least 1"
        return dict.fromkeys(("timeout_s", "restarts", "max_growth_gib"), reason) if self.stays_in_process() else {}

    @abstractmethod
    def describe(self) -> EnvSpec:
        """Return the spec. It runs under the simulator's Python, and refuses unknown suites and tasks."""

    def prepare(self) -> dict[str, str]:
        """Check drivers and fetch assets, under the simulator's Python. Return the workers' environment variables."""
        return {}

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        """Return the most memory that all slots may take, which the memory plan leaves free. `workers` may be 0."""
        return Footprint(host_bytes=workers * _WORKER_BYTES)

    def spec(self) -> EnvSpec:
        known = vars(self).get("_described")  # describing may take a process and a scene; workers inherit it
        if known is None or known[0] != repr(self):
            known = vars(self)["_described"] = repr(self), self.ask_simulator("describe")
        return known[1]

    def fitted(self, resources: Resources | None = None) -> Self:
        """Return these settings with each null size chosen for `resources`, by default those of this process."""
        return self.with_sizes(**self.choose_sizes(self.spec(), resources))

    def open(self) -> Env:
        from vla_rl.envs.pool import WorkerPool

        config = self.fitted()  # refuses bad settings before any download
        python, variables = self.find_interpreter(), self.ask_simulator("prepare")
        workers = config.count_workers()
        if workers:
            return config.note_sizes(WorkerPool.here(config, workers, python, variables), workers)
        return config.note_sizes(config.open_in_process(config.count_slots()), workers)

    def note_sizes(self, env: Env, workers: int) -> Env:
        """Record on `env` its workers, its groups of slots and its memory, and return it."""
        footprint = self.footprint(env.spec, env.slots, workers)
        env.workers, env.slot_groups = workers, self.count_groups()
        env.host_bytes, env.gpu_bytes = footprint.host_bytes, footprint.gpu_bytes
        return env

    def choose_sizes(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        """Return values by key for the sizes that are null, such as `slots`, where the machine decides them."""
        return {}

    def with_sizes(self, **sizes: int) -> Self:
        """Return a copy with these sizes. It keeps the cached spec, which no size changes."""
        if not sizes:
            return self
        other = replace(self, **sizes)  # type: ignore[arg-type]
        vars(other)["_described"] = repr(other), self.spec()
        return other

    def with_workers(self, workers: int) -> HostedConfig:
        return self.with_sizes(workers=workers)

    def count_slots(self) -> int:
        """Return how many episodes run at once, over all workers."""
        return self.slots or self.fitted().slots or type(self).slots or _DEFAULT_SLOTS

    def count_workers(self) -> int:
        """Return how many workers are started: at least 1 under another Python, and 0 to run in this process."""
        return self.wanted_workers() if self.find_interpreter() is None else max(self.wanted_workers(), 1)

    def wanted_workers(self) -> int:
        """Return `sim.workers` or its default, but no more than there are slots."""
        return min(self.default_workers() if self.workers is None else self.workers, self.count_slots())

    def count_groups(self) -> int:
        """Return how many groups of slots take turns. It must be 1 if all slots step together."""
        return 1

    @abstractmethod
    def open_in_process(self, slots: int) -> Env:
        """Return an environment of `slots` slots in the calling process, which may be a worker."""

    def default_workers(self) -> int:
        """Return the number of workers where `sim.workers` is null. By default it is one per core."""
        return Resources.here(gpu=False).cores

    def source_packages(self) -> set[str]:
        """Return the packages that define this class and its bases, which a worker under another Python borrows."""
        return {each.__module__.partition(".")[0] for each in type(self).__mro__ if issubclass(each, SimConfig)}

    def require_side_environment(self) -> None:
        """Refuse the running interpreter unless it has the versions that `side_environment` pins."""
        if self.side_environment is not None:
            self.side_environment.require()

    def finish_setup(self, say: Callable[[str], None]) -> None:
        """Do what `vla-rl setup` must do after it has installed `side_environment`. `say` prints a line."""

    def find_interpreter(self) -> str | None:
        """Return the workers' Python, or None for this one.

        It is `sim.python`, or else the one that `vla-rl setup` built, if this one lacks the simulator.
        """
        if self.python is not None:
            return find_python(self.python)
        if self.side_environment is None or not self.side_environment.lacking() or not self.side_environment.built():
            return None
        expected = f"at least 1, since sim={self.side_environment.name} runs under {self.side_environment.python}"
        require(self.workers != 0, "sim.workers", 0, expected)
        return str(self.side_environment.python)

    def ask_simulator(self, method: str) -> Any:
        """Call `method` of these settings under the simulator's Python, and return its result."""
        from vla_rl.envs.worker import ask_once

        python = self.find_interpreter()
        if python is not None or (method == "describe" and self.describes_in_worker()):
            return ask_once(self, method, python)
        return getattr(self, method)()

    def stays_in_process(self) -> bool:
        """Return whether the settings alone show that there will be no worker."""
        return self.workers == 0

    def describes_in_worker(self) -> bool:
        """Return whether `describe` runs the simulator, and so needs a worker, which `sim.timeout_s` can stop."""
        return False


@dataclass
class WorldConfig(HostedConfig):
    """Settings of a simulator made of `World`s."""

    # Groups of slots that take turns: one is simulated while the policy acts for another. Each is one batch.
    groups: int = bounded(1, ge=1, le=MAX_BATCH)

    @abstractmethod
    def make_world(self) -> World:
        """Build one slot."""

    def join_suites(self, sims: Sequence[SimConfig], tasks: Any) -> SimConfig:
        return JointConfig.of(sims, tasks)

    def count_groups(self) -> int:
        return self.groups

    def open_in_process(self, slots: int) -> Env:
        return LocalEnv(self.make_world, self.spec(), slots)


@dataclass
class WorldBatchConfig(HostedConfig):
    """Settings of a simulator that is a `WorldBatch`. Unless `sim.workers` says otherwise, there is one batch."""

    @abstractmethod
    def make_batch(self, size: int) -> WorldBatch:
        """Build `size` slots."""

    def batched(self) -> bool:
        """Return False if the simulator can only make batches of one. They are then spread over a worker per core."""
        return True

    def exemptions(self) -> dict[str, str]:
        return {"stepping_apart": "all slots step together"} if self.batched() else {}

    def runs_on_gpu(self, spec: EnvSpec) -> bool | None:
        """Return whether `spec` was described for a GPU, or None if the visible GPUs do not affect the simulator."""
        return None

    def describe_in_subprocess(self) -> None:
        """Describe the simulator again for the GPUs now visible, in a child, so that this process uses none."""
        from vla_rl.envs.worker import ask_once

        if getattr(self, "device", "cpu") != "cpu":
            spec = ask_once(self, "describe", self.find_interpreter() or sys.executable)
            vars(self)["_described"] = repr(self), spec

    def default_workers(self) -> int:
        return 0 if self.batched() else super().default_workers()

    def open_in_process(self, slots: int) -> Env:
        spec = self.spec()
        if self.batched():
            return LockstepEnv(self.make_batch(slots), spec, slots)
        return LocalEnv(lambda: BatchOfOne(self.make_batch(1)), spec, slots)


@dataclass
class JointConfig(WorldConfig):
    """The settings of `sim.suite=[a,b]`: one environment in which any slot may play any of the suites."""

    sims: tuple[WorldConfig, ...] = ()  # alike but for `suite` and `tasks`

    @classmethod
    def of(cls, sims: Sequence[Any], tasks: Any) -> JointConfig:
        """Join `WorldConfig`s of one class. `tasks` is `sim.tasks` as the user gave it for all the suites."""
        shared = {field.name: getattr(sims[0], field.name) for field in fields(WorldConfig)}
        return cls(**{**shared, "suite": "+".join(sim.suite for sim in sims), "tasks": tasks}, sims=tuple(sims))

    def by_suite(self) -> tuple[SimConfig, ...]:
        return self.sims

    def stored_values(self) -> dict[str, Any]:
        return {**self.sims[0].stored_values(), "suite": [sim.suite for sim in self.sims], "tasks": self.tasks}

    def with_rewards(self) -> JointConfig:
        return JointConfig.of([sim.with_rewards() for sim in self.sims], self.tasks)

    def spec(self) -> EnvSpec:
        specs = [sim.spec() for sim in self.sims]
        if len({spec.suite for spec in specs}) < len(specs):
            raise InputError(f"Two entries of sim.suite have the same name: {', '.join(s.suite for s in specs)}.")
        for spec in specs:
            if (spec.cameras, spec.state) != (specs[0].cameras, specs[0].state):
                raise InputError(
                    f"{specs[0].suite} and {spec.suite} have other cameras or state fields, so their episodes cannot "
                    "share a batch. Train on them in separate commands."
                )
        return joint_spec(specs)

    def describe(self) -> EnvSpec:
        return self.spec()

    def downloads(self) -> tuple[Download, ...]:
        return tuple(dict.fromkeys(each for sim in self.sims for each in sim.downloads()))

    def exemptions(self) -> dict[str, str]:
        return {check: reason for sim in self.sims for check, reason in sim.exemptions().items()}

    def prepare(self) -> dict[str, str]:
        return {name: value for sim in self.sims for name, value in sim.prepare().items()}

    def make_world(self) -> World:
        return JointWorld({sim.spec().suite: sim for sim in self.sims})

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        return self.sims[0].footprint(spec, slots, workers)

    def choose_sizes(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        return self.sims[0].choose_sizes(spec, resources)

    def with_sizes(self, **sizes: int) -> JointConfig:
        return JointConfig.of([sim.with_sizes(**sizes) for sim in self.sims], self.tasks)

    def find_interpreter(self) -> str | None:
        return self.sims[0].find_interpreter()

    def source_packages(self) -> set[str]:
        return self.sims[0].source_packages()
