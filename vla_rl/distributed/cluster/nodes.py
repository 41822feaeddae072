"""Where in the cluster an actor goes. Ray reserves GPUs for us; cores are dealt out here and not reserved.

So an actor whose node is lost always finds room on another, where it makes the run slower and does not stall it.
"""

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass(frozen=True)
class Surroundings:
    """What an actor needs in order to find the same files and modules as the command."""

    folder: str
    path: list[str]

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(str(Path.cwd()), [str(Path(entry).absolute()) for entry in sys.path])

    def adopt(self) -> None:
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])


def in_rays_words(error: Exception) -> str:
    """Why an actor is gone, such as for lack of memory, without the lines that only identify it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return f"(Ray: {' '.join(lines)[:600]})"


def resources(kind: str) -> dict[str, int]:
    """How many of "CPU" or "GPU" each living node has, beginning with the head, which no run outlives anyway."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: ("node:__internal_head__" not in node["Resources"], node["NodeID"]))
    return {node["NodeID"]: int(node["Resources"].get(kind, 0)) for node in nodes}


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def policies_here(device_type: str, count: int) -> int:
    """How many of `count` actors that each hold a policy may be on this node."""
    if device_type == "cuda":
        return max(min(resources("GPU")[this_node()], count), 1)
    cores = resources("CPU")
    return max(math.ceil(count * cores[this_node()] / max(sum(cores.values()), 1)), 1)


def among_cores(number: int, count: int) -> dict[str, Any]:
    """The options of one of `count` actors that are spread evenly over the cluster's cores."""
    cores = [node for node, cores in resources("CPU").items() for _ in range(cores)] or [this_node()]
    # With a byte of memory, since Ray puts an actor that asks for nothing on a random node, whatever it prefers.
    affinity = NodeAffinitySchedulingStrategy(cores[number * len(cores) // count], soft=True)
    return {"num_cpus": 0, "memory": 1, "scheduling_strategy": affinity}


def on_gpu(share: float) -> dict[str, Any]:
    return {"num_cpus": 0, "num_gpus": share}


def for_policy(device_type: str, number: int, count: int) -> dict[str, Any]:
    """The options of one of `count` actors that each hold a policy."""
    return on_gpu(1) if device_type == "cuda" else among_cores(number, count)
