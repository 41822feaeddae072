"""How many workers, slots and loaded scenes suit a machine."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vla_rl.contracts import Footprint, Resources

_GIB = 2**30
_SLOTS_PER_WORKER = 4  # two in each group; a slot itself costs next to nothing
_HOST_SHARE = 0.45
_GPU_SHARE = 0.25
_POLICY_GPU_BYTES = 48 * _GIB  # what lies beyond is the renderers' too, if they need it


class Costs(NamedTuple):
    """In GiB, of a process and of each scene that it has loaded."""

    host: float
    host_per_scene: float
    gpu: float = 0.0
    gpu_per_scene: float = 0.0


COSTS = {
    "none": Costs(0.4, 0.05),
    "fast": Costs(0.9, 0.1),
    "opengl": Costs(1.0, 0.6),
    # Estimates: a context, and 63 million texels with mipmaps, a shadow map of 4096 x 4096 and the meshes.
    "opengl on a GPU": Costs(1.2, 0.15, 0.15, 0.45),
}


@dataclass(frozen=True)
class Needs:
    """Of the chosen `tasks`, which play in so many `scenes`."""

    costs: Costs
    tasks: int
    scenes: int

    def choose(self, resources: Resources, slots: int | None, workers: int | None, kept: int | None) -> dict[str, int]:
        """`sim.slots`, `sim.workers` and `sim.kept_tasks`, where they are None.

        The slots make the policy's batches, which decide how its actions round. So they never follow `sim.workers`.
        """
        most = min(resources.cores, slots or resources.cores)
        fitting = (n for n in range(most, 0, -1) if self._fits(resources, n, self._in_use(n, slots)))
        suitable = next(fitting, 1)
        slots = slots or _SLOTS_PER_WORKER * suitable
        workers = suitable if workers is None else min(workers, slots)
        if kept is None:
            processes = max(workers, 1)
            met = min(self.scenes, math.ceil(self.tasks / processes) + 2)  # its own, and one of each neighbour's
            kept = processes * next((n for n in range(met, 0, -1) if self._fits(resources, processes, n)), 1)
        return {"slots": slots, "workers": workers, "kept_tasks": kept}

    def footprint(self, slots: int, workers: int, kept: int) -> Footprint:
        processes = max(workers, 1)
        loaded = max(math.ceil(kept / processes), self._busiest(processes, math.ceil(slots / processes)))
        return self._taken(processes, min(loaded, self.scenes))

    def _in_use(self, processes: int, slots: int | None) -> int:
        """Slots beyond the usual number do not count, since fewer workers would hold no fewer of their scenes."""
        slots_each = math.ceil(slots / processes) if slots else _SLOTS_PER_WORKER
        return self._busiest(processes, min(slots_each, _SLOTS_PER_WORKER))

    def _busiest(self, processes: int, slots_each: int) -> int:
        """The scenes in which one process has episodes at once. Neighbouring slots play neighbouring tasks."""
        return min(self.scenes, slots_each, math.ceil(self.scenes / processes) + 1)

    def _taken(self, processes: int, scenes_each: int) -> Footprint:
        host = self.costs.host + scenes_each * self.costs.host_per_scene
        gpu = self.costs.gpu + scenes_each * self.costs.gpu_per_scene
        return Footprint(int(processes * host * _GIB), int(processes * gpu * _GIB))

    def _fits(self, resources: Resources, processes: int, scenes_each: int) -> bool:
        taken = self._taken(processes, scenes_each)
        gpu = max(_GPU_SHARE * resources.gpu_bytes, resources.gpu_bytes - _POLICY_GPU_BYTES)
        unknown_gpu = not resources.gpu_bytes  # it draws on one that CUDA does not know
        return taken.host_bytes <= _HOST_SHARE * resources.host_bytes and (unknown_gpu or taken.gpu_bytes <= gpu)
