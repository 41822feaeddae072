"""The `runtime.*` settings."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require, unknown

_PARALLEL, _PLACEMENTS = ("ddp", "fsdp"), ("shared", "mixed", "separate")


def launched() -> int:
    """How many processes torchrun started."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and "RANK" in os.environ else 1


@dataclass
class RuntimeConfig(ABC):
    parallel: str = "ddp"  # how several learners share an update; "fsdp" shards gradients and optimiser state
    offload: bool = False  # between updates, the optimiser's state waits on the host
    timeout_s: float = 1800.0  # the longest wait for another learner or for an actor
    grace_s: float = 20.0  # to end an iteration in after a signal. Slurm, Kubernetes and torchrun kill after 30 s.

    def __post_init__(self) -> None:
        if self.parallel not in _PARALLEL:
            raise unknown("runtime.parallel", self.parallel, _PARALLEL)
        require(0 < self.timeout_s <= 10**6, "runtime.timeout_s", self.timeout_s, "positive, and at most 1000000")
        require(0 <= self.grace_s <= 10**6, "runtime.grace_s", self.grace_s, "from 0 to 1000000")

    @abstractmethod
    def count_learners(self) -> int: ...


@dataclass
class LocalRuntime(RuntimeConfig):
    """This process learns, or each of those that torchrun started."""

    def count_learners(self) -> int:
        return launched()


@dataclass
class RayRuntime(RuntimeConfig):
    address: str | None = None  # HOST:PORT of a cluster's head, or "auto"; null: a cluster of its own on this machine
    learners: int = 1
    # "shared": learners act too, beside their simulators. "mixed": inference actors share a GPU with their simulators.
    # "separate": simulators are spread over the cluster as well.
    placement: str = "shared"
    inference: int = 1  # actors for each learner, unless the placement is shared
    simulator_gpus: int = 0  # for all simulators together, where the placement is separate
    staleness: int = 0  # updates by which the weights that explore may lag; 0: synchronous
    restarts: int = 3  # of learners with no checkpoint in between, or of an inference actor with no result

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.placement not in _PLACEMENTS:
            raise unknown("runtime.placement", self.placement, _PLACEMENTS)
        for key, least in {"learners": 1, "inference": 1, "simulator_gpus": 0, "staleness": 0, "restarts": 0}.items():
            require(getattr(self, key) >= least, f"runtime.{key}", getattr(self, key), f"at least {least}")
        if self.placement == "shared":
            advice = "while the learners act themselves. Add runtime.placement=mixed or separate"
            require(self.inference == 1, "runtime.inference", self.inference, f"1 {advice}")
            require(self.staleness == 0, "runtime.staleness", self.staleness, f"0 {advice}")
        if self.placement != "separate":
            expected = "0 while simulators use the GPU of whoever acts. Add runtime.placement=separate"
            require(self.simulator_gpus == 0, "runtime.simulator_gpus", self.simulator_gpus, expected)
        expected = "HOST:PORT or auto. Run the command on a node of the cluster, or through `ray job submit`"
        require("://" not in (self.address or ""), "runtime.address", self.address, expected)

    def count_learners(self) -> int:
        if launched() > 1:
            raise InputError("runtime=ray starts its own learners. Leave out torchrun, and set runtime.learners.")
        return self.learners

    def count_actors(self) -> int:
        """That hold a policy."""
        return self.learners * (1 if self.placement == "shared" else 1 + self.inference)
