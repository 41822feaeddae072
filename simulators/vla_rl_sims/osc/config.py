"""The settings that `sim=libero` and `sim=robosuite` share, and their default numbers of workers, slots and scenes."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, NoReturn, Self

from vla_rl.contracts import (
    MAX_PIXELS,
    ActionSpec,
    EnvSpec,
    Footprint,
    InputError,
    Resources,
    Task,
    WorldConfig,
    bounded,
)
from vla_rl_sims.imports import refuse_mixed_mujoco
from vla_rl_sims.osc.opengl import HARDWARE, import_robosuite, requested_backend, working_opengl

if TYPE_CHECKING:
    from vla_rl_sims.osc.cameras import CameraSettings

PINS = {"mujoco": "3.3.2", "robosuite": "1.4.0"}

CAMERAS = {"scene": "agentview", "wrist": "robot0_eye_in_hand"}
"""robosuite's camera for each role."""

STATE = {
    "eef_pos": ("robot0_eef_pos", 3),
    "eef_quat": ("robot0_eef_quat", 4),
    "finger_pos": ("robot0_gripper_qpos", 2),
    "joint_pos": ("robot0_joint_pos", 7),
}
"""robosuite's observable for each state field, and its size."""

_GIB = 2**30
_SLOTS_PER_WORKER = 4  # two in each group; a slot itself costs next to nothing
_HOST_SHARE = 0.45
_GPU_SHARE = 0.25
_POLICY_GPU_BYTES = 48 * _GIB  # the renderers may also use whatever a GPU has beyond this


class MemoryCosts(NamedTuple):
    """The GiB that a process takes, and that each scene which it has loaded adds."""

    host: float
    host_per_scene: float
    gpu: float = 0.0
    gpu_per_scene: float = 0.0


@dataclass(frozen=True)
class Workload:
    """How many `tasks` are chosen, how many different `scenes` they have, and what those cost."""

    costs: MemoryCosts
    tasks: int
    scenes: int

    def choose(self, resources: Resources, slots: int | None, workers: int | None, kept: int | None) -> dict[str, int]:
        """Return `sim.slots`, `sim.workers` and `sim.kept_tasks`, choosing those that are None to fit `resources`.

        The slots form the policy's batches, and batches decide how its actions round. So they never follow
        `sim.workers`.
        """
        most = min(resources.cores, slots or resources.cores)
        fitting = (n for n in range(most, 0, -1) if self._fits(resources, n, self._scenes_needed(n, slots)))
        suitable = next(fitting, 1)
        slots = slots or _SLOTS_PER_WORKER * suitable
        workers = suitable if workers is None else min(workers, slots)
        if kept is None:
            processes = max(workers, 1)
            visited = min(self.scenes, math.ceil(self.tasks / processes) + 2)  # and one from each neighbour
            kept = processes * next((n for n in range(visited, 0, -1) if self._fits(resources, processes, n)), 1)
        return {"slots": slots, "workers": workers, "kept_tasks": kept}

    def footprint(self, slots: int, workers: int, kept: int) -> Footprint:
        processes = max(workers, 1)
        loaded = max(math.ceil(kept / processes), self._active_scenes(processes, math.ceil(slots / processes)))
        return self._memory(processes, min(loaded, self.scenes))

    def _scenes_needed(self, processes: int, slots: int | None) -> int:
        """Return the scenes that a process must hold. Extra slots are ignored: fewer workers would not help."""
        slots_each = math.ceil(slots / processes) if slots else _SLOTS_PER_WORKER
        return self._active_scenes(processes, min(slots_each, _SLOTS_PER_WORKER))

    def _active_scenes(self, processes: int, slots_each: int) -> int:
        """Return the most scenes in which one process has episodes at once. Neighbouring slots play similar tasks."""
        return min(self.scenes, slots_each, math.ceil(self.scenes / processes) + 1)

    def _memory(self, processes: int, scenes_each: int) -> Footprint:
        host = self.costs.host + scenes_each * self.costs.host_per_scene
        gpu = self.costs.gpu + scenes_each * self.costs.gpu_per_scene
        return Footprint(int(processes * host * _GIB), int(processes * gpu * _GIB))

    def _fits(self, resources: Resources, processes: int, scenes_each: int) -> bool:
        taken = self._memory(processes, scenes_each)
        gpu = max(_GPU_SHARE * resources.gpu_bytes, resources.gpu_bytes - _POLICY_GPU_BYTES)
        unknown_gpu = not resources.gpu_bytes  # OpenGL draws on a GPU that CUDA does not list
        return taken.host_bytes <= _HOST_SHARE * resources.host_bytes and (unknown_gpu or taken.gpu_bytes <= gpu)


@dataclass
class OscConfig(WorldConfig):
    distinct_starts: ClassVar[bool] = True

    slots: int | None = None  # null, as for `workers` and `kept_tasks`: as suits the machine
    groups: int = 2
    image_size: int = bounded(256, ge=8, le=MAX_PIXELS)  # pixels per side, for both cameras
    physics: Literal["exact", "lean"] = "exact"  # "lean" is faster, and nearly the same
    renderer: Literal["opengl", "fast", "none"] = "opengl"  # "fast" needs no OpenGL, and "none" has no cameras
    kept_tasks: int | None = bounded(None, ge=1)  # loaded tasks over all workers; one scene's count as one

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | ({"image_size": "sim.renderer is none"} if self.renderer == "none" else {})

    def with_rewards(self) -> NoReturn:
        raise InputError(
            "reward=env needs the simulator's own rewards, but sim=libero and sim=robosuite report only success. "
            "Leave it out, or name a reward model with reward._target_."
        )

    def prepare(self) -> dict[str, str]:
        return working_opengl().variables() if self.renderer == "opengl" else {}

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        return self._workload(spec).footprint(slots, workers, self._count_kept())

    def choose_sizes(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        if None not in (self.slots, self.workers, self.kept_tasks):
            return {}
        resources = resources or Resources.here(gpu=self._draws_on_gpu(spec))
        return self._workload(spec).choose(resources, self.slots, self.workers, self.kept_tasks)

    def for_one_pass(self) -> Self:
        return self.with_sizes(kept_tasks=1) if self.kept_tasks is None else self

    def _workload(self, spec: EnvSpec) -> Workload:
        scenes = {self._scene_of(part.suite, task) for part in spec.parts or [spec] for task in part.tasks}
        costs = COSTS["opengl on a GPU" if self._draws_on_gpu(spec) else self.renderer]
        return Workload(costs, len(spec.tasks), len(scenes))

    def _scene_of(self, suite: str, task: Task) -> str:
        """Return a name that is equal for tasks that share their meshes and textures."""
        return task.name

    def _draws_on_gpu(self, spec: EnvSpec) -> bool:
        return self.renderer == "opengl" and f", {HARDWARE}: " in spec.protocol["renderer"]

    def _count_kept(self) -> int:
        return self.kept_tasks or self.choose_sizes(self.spec(), None)["kept_tasks"]

    def kept_per_process(self) -> int:
        return math.ceil(self._count_kept() / max(self.wanted_workers(), 1))

    def _require_packages(self) -> None:
        assert self.side_environment is not None
        self.side_environment.require()
        refuse_mixed_mujoco()

    def _describe(
        self, simulator: str, tasks: tuple[Task, ...], protocol: dict[str, str], caveats: list[str]
    ) -> EnvSpec:
        """Return the spec, with the physics and the renderer added to `protocol` and `caveats`."""
        renderer, caveats = str(self.renderer), list(caveats)
        if self.physics == "lean":
            caveats.append(
                "sim.physics=lean departs slightly from robosuite's own physics. Score with sim.physics=exact to "
                "compare with published results."
            )
        if self.renderer == "fast":
            caveats.append(
                "sim.renderer=fast draws frames that differ slightly from OpenGL's. Score with "
                "sim.renderer=opengl to compare with published results."
            )
        if self.renderer == "opengl":
            opengl = working_opengl()
            renderer = str(opengl)
            if opengl.software:
                caveats.append(
                    "OpenGL found no GPU, so frames are drawn in software, which is slow. sim.renderer=fast is "
                    "made for such machines."
                )
        size = {"image_size": str(self.image_size)} if self._cameras() else {}
        return EnvSpec(
            simulator=simulator,
            suite=self.suite,
            tasks=tasks,
            cameras=dict.fromkeys(self._cameras(), (self.image_size, self.image_size)),
            state={field: size for field, (_, size) in STATE.items()},
            action=ActionSpec(low=-1.0, high=1.0),
            protocol={**protocol, "physics": self.physics, "renderer": renderer, "mujoco": PINS["mujoco"], **size},
            caveats=tuple(caveats),
            state_frame="world",
        )

    def _cameras(self) -> dict[str, str]:
        return {} if self.renderer == "none" else CAMERAS

    def _camera_settings(self) -> "CameraSettings":
        """Return the cameras' settings. This also imports robosuite, which must come before any import of MuJoCo."""
        # A worker is told its back end, and skips the trial.
        backend = (requested_backend() or working_opengl().backend) if self.renderer == "opengl" else None
        import_robosuite(backend)
        from vla_rl_sims.osc.cameras import CameraSettings

        return CameraSettings(tuple(self._cameras().items()), self.image_size, backend)


COSTS = {
    "none": MemoryCosts(0.4, 0.05),
    "fast": MemoryCosts(0.9, 0.1),
    "opengl": MemoryCosts(1.0, 0.6),
    # Estimates: a context, and 63 million texels with mipmaps, a shadow map of 4096 x 4096 and the meshes.
    "opengl on a GPU": MemoryCosts(1.2, 0.15, 0.15, 0.45),
}
