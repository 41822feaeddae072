"""The `runtime.*` settings."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from vla_rl.contracts import InputError, bounded, require

_MOST_ACTORS = 4096


def launched() -> int:
    """Return how many processes torchrun started, or 1 without it."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and "RANK" in os.environ else 1


@dataclass
class RuntimeConfig(ABC):
    uses_ray: ClassVar[bool] = False

    parallel: Literal["ddp", "fsdp"] = "ddp"  # "fsdp" shards gradients and optimiser state among the learners
    offload: bool = False  # between updates, the optimiser's state waits on the host
    timeout_s: float = bounded(1800.0, gt=0, le=10**6)  # the longest wait for another learner or for an actor
    # To end an iteration in after a signal. Slurm, Kubernetes and torchrun kill after 30 s.
    grace_s: float = bounded(20.0, ge=0, le=10**6)

    @abstractmethod
    def count_learners(self) -> int: ...

    @property
    def acts_remotely(self) -> bool:
        """Whether inference actors play the learners' episodes."""
        return False

    def allowed_staleness(self) -> int:
        """Return by how many updates the weights that explore may lag."""
        return 0


@dataclass
class LocalRuntime(RuntimeConfig):
    """This process learns, or each of those that torchrun started."""

    def count_learners(self) -> int:
        return launched()


@dataclass
class RayRuntime(RuntimeConfig):
    """`runtime=ray`: the command starts its learners as Ray actors."""

    uses_ray: ClassVar[bool] = True

    address: str | None = None  # HOST:PORT of a cluster's head, or "auto"; null: a cluster of its own on this machine
    learners: int = bounded(1, ge=1, le=_MOST_ACTORS)
    # "shared": learners act too, beside their simulators. "mixed": inference actors share a GPU with their simulators.
    # "separate": simulators are spread over the cluster as well.
    placement: Literal["shared", "mixed", "separate"] = "shared"
    inference: int = bounded(1, ge=1, le=_MOST_ACTORS)  # actors for each learner, unless the placement is shared
    simulator_gpus: int = bounded(0, ge=0, le=_MOST_ACTORS)  # for all simulators together, if they are separate
    staleness: int = bounded(0, ge=0, le=100)  # updates by which the weights that explore may lag; 0: synchronous
    restarts: int = bounded(3, ge=0)  # of learners with no checkpoint between, or of an inference actor with no result

    def __post_init__(self) -> None:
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

    @property
    def acts_remotely(self) -> bool:
        return self.placement != "shared"

    def allowed_staleness(self) -> int:
        return self.staleness

    def count_actors(self) -> int:
        """Return how many actors hold a policy."""
        return self.learners * (1 if self.placement == "shared" else 1 + self.inference)
