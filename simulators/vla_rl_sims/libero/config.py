"""The `sim=libero` settings."""

from dataclasses import dataclass

from vla_rl.contracts import ActionSpec, EnvSpec, InputError, World, WorldConfig
from vla_rl.contracts.errors import require
from vla_rl_sims.libero.assets import REPOSITORY, local_assets, obtain_assets
from vla_rl_sims.libero.install import PINS, check_packages
from vla_rl_sims.libero.opengl import OpenGL, backend_variables, requested_backend, working_opengl
from vla_rl_sims.libero.protocol import CAMERAS, SETTLING_STEPS, STATE
from vla_rl_sims.libero.suites import STEP_LIMITS, suite_tasks


@dataclass
class LiberoConfig(WorldConfig):
    suite: str = "libero_spatial"
    slots: int = 4  # each holds a compiled scene and its textures
    image_size: int = 256  # pixels per side, for both cameras
    assets: str | None = None  # a folder; null: the development wheels, else the official download
    train_on_test_states: bool = False  # train on the official start states, as published RL results do

    def __post_init__(self) -> None:
        super().__post_init__()
        require(8 <= self.image_size <= 4096, "sim.image_size", self.image_size, "from 8 to 4096")
        require(self.assets != "", "sim.assets", self.assets, "a folder, or null")

    def describe(self) -> EnvSpec:
        check_packages()
        tasks = self.choose_tasks(suite_tasks(self.suite))
        opengl = working_opengl()
        return EnvSpec(
            simulator="libero",
            suite=self.suite,
            tasks=tasks,
            cameras=dict.fromkeys(CAMERAS, (self.image_size, self.image_size)),
            state={field: size for field, (_, size) in STATE.items()},
            action=ActionSpec(),
            protocol={
                "name": "LIBERO standard" if self._has_standard_limit() else "LIBERO, custom step limit",
                "step_limit": str(tasks[0].max_steps),
                "settling_steps": str(SETTLING_STEPS),
                "train_states": "official test states" if self.train_on_test_states else "freshly sampled",
                "renderer": str(opengl),
                "mujoco": PINS["mujoco"],
                "image_size": str(self.image_size),
            },
            caveats=self._caveats(opengl),
        )

    def prepare(self) -> dict[str, str]:
        obtain_assets(self.assets)
        return backend_variables(working_opengl().backend)

    def make_world(self) -> World:
        from vla_rl_sims.libero.world import LiberoWorld  # imports MuJoCo

        backend = requested_backend() or working_opengl().backend  # a worker is told, and skips the trial
        return LiberoWorld(obtain_assets(self.assets), backend, self.image_size, self.train_on_test_states)

    def _has_standard_limit(self) -> bool:
        return self.max_steps in (None, STEP_LIMITS[self.suite])

    def _caveats(self, opengl: OpenGL) -> tuple[str, ...]:
        caveats = []
        if self.train_on_test_states:
            caveats.append(
                "Training uses the official test start states (sim.train_on_test_states=true), so test "
                "success is not a held-out score."
            )
        if not self._has_standard_limit():
            caveats.append(
                f"Episodes stop after {self.max_steps} actions, not the standard {STEP_LIMITS[self.suite]}, "
                "so success is not comparable with published LIBERO scores."
            )
        if opengl.software:
            caveats.append("OpenGL found no GPU, so LIBERO's frames are drawn in software, which is slow.")
        return tuple(caveats)


def unavailable() -> str | None:
    """Why `sim=libero` cannot run here without a download, and the command that fixes it. None if it can."""
    try:
        check_packages()
        if local_assets(None) is None:
            return (
                "LIBERO's assets are not on this machine. In the vla-rl checkout, run `make install`, or "
                f"`hf download {REPOSITORY} --repo-type dataset --local-dir ~/.cache/libero/assets`."
            )
        working_opengl()
    except InputError as error:
        return str(error)
    return None
