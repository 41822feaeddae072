"""The settings that `sim=libero` and `sim=robosuite` share."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NoReturn, Self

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
from vla_rl_sims.mujoco_check import refuse_mixed_mujoco
from vla_rl_sims.osc.opengl import HARDWARE, requested_backend, working_opengl
from vla_rl_sims.osc.quiet_import import import_robosuite
from vla_rl_sims.osc.sizing import COSTS, Needs

if TYPE_CHECKING:
    from vla_rl_sims.osc.cameras import Optics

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


@dataclass
class OscConfig(WorldConfig):
    distinct_starts: ClassVar[bool] = True

    slots: int | None = None  # null, as for `workers` and `kept_tasks`: as suits the machine
    groups: int = 2
    image_size: int = bounded(256, ge=8, le=MAX_PIXELS)  # pixels per side, for both cameras
    physics: Literal["exact", "lean"] = "exact"  # the second is faster, and nearly the same
    renderer: Literal["opengl", "fast", "none"] = "opengl"  # "fast" needs no OpenGL, and "none" has no cameras
    kept_tasks: int | None = bounded(None, ge=1)  # loaded ones, over all workers; those of one scene count as one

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
        return self._needs(spec).footprint(slots, workers, self._count_kept())

    def choose_sizes(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        if None not in (self.slots, self.workers, self.kept_tasks):
            return {}
        resources = resources or Resources.here(gpu=self._draws_on_gpu(spec))
        return self._needs(spec).choose(resources, self.slots, self.workers, self.kept_tasks)

    def for_one_pass(self) -> Self:
        return self.with_sizes(kept_tasks=1) if self.kept_tasks is None else self

    def _needs(self, spec: EnvSpec) -> Needs:
        scenes = {self._scene_of(part.suite, task) for part in spec.parts or [spec] for task in part.tasks}
        costs = COSTS["opengl on a GPU" if self._draws_on_gpu(spec) else self.renderer]
        return Needs(costs, len(spec.tasks), len(scenes))

    def _scene_of(self, suite: str, task: Task) -> str:
        """A name that is equal for tasks that share their meshes and textures."""
        return task.name

    def _draws_on_gpu(self, spec: EnvSpec) -> bool:
        return self.renderer == "opengl" and f", {HARDWARE}: " in spec.protocol["renderer"]

    def _count_kept(self) -> int:
        return self.kept_tasks or self.choose_sizes(self.spec(), None)["kept_tasks"]

    def _kept_per_process(self) -> int:
        return math.ceil(self._count_kept() / max(self.wanted_workers(), 1))

    def _require_packages(self) -> None:
        assert self.side_environment is not None
        self.side_environment.require()
        refuse_mixed_mujoco()

    def _describe(
        self, simulator: str, tasks: tuple[Task, ...], protocol: dict[str, str], caveats: list[str]
    ) -> EnvSpec:
        """The spec, with the physics and the renderer added to `protocol` and `caveats`."""
        renderer, caveats = str(self.renderer), list(caveats)
        if self.physics == "lean":
            caveats.append(
                "sim.physics=lean departs slightly from the stock physics. Score with sim.physics=exact to "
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

    def _optics(self) -> "Optics":
        """Also imports robosuite, which must come before any module that imports MuJoCo."""
        # A worker is told its back end, and skips the trial.
        backend = (requested_backend() or working_opengl().backend) if self.renderer == "opengl" else None
        import_robosuite(backend)
        from vla_rl_sims.osc.cameras import Optics

        return Optics(tuple(self._cameras().items()), self.image_size, backend)
