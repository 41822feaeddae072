"""The `sim=libero` settings."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from vla_rl.contracts import Download, EnvSpec, InputError, Task, World, require_extra
from vla_rl.envs import SideEnvironment
from vla_rl_sims.libero.assets import REPOSITORY, asset_downloads, local_assets, obtain_assets
from vla_rl_sims.libero.suites import PROTOCOLS, scene_of, suite_tasks
from vla_rl_sims.osc.config import PINS, OscConfig
from vla_rl_sims.osc.opengl import working_opengl


@dataclass
class LiberoConfig(OscConfig):
    suite: str = "libero_spatial"
    assets: str | None = None  # a folder; null: the development wheels, else the official download
    train_on_test_states: bool = False  # train on the official start states, as published RL results do
    shift: Literal["layout"] | None = None  # objects trade places and move
    protocol: Literal["standard", "lerobot", "rlinf"] = "standard"  # whose step limits and settling steps

    side_environment: ClassVar[SideEnvironment] = SideEnvironment(
        "libero", {**PINS, "hf-libero": "0.1.6"}, ("numba>=0.61", "filelock>=3.12", "huggingface-hub>=1.0"), "libero"
    )

    def describe(self) -> EnvSpec:
        self._require_packages()
        require_extra("libero", "sim=libero", "libero")  # the pins pass where only the package's metadata is left
        tasks = self.choose_tasks([replace(task, max_steps=self._limit()) for task in suite_tasks(self.suite)])
        named = PROTOCOLS[self.protocol]
        departures = [] if self.protocol == "standard" else [f"{named.owner} protocol"]
        departures += [] if self.max_steps in (None, self._limit()) else ["custom step limit"]
        departures += [f"{self.shift} shift"] if self.shift else []
        protocol = {
            "name": ", ".join(["LIBERO", *departures]) if departures else "LIBERO standard",
            "step_limit": str(tasks[0].max_steps),
            "settling_steps": str(named.settling_steps),
            "train_states": "official test states" if self.train_on_test_states else "freshly sampled",
        }
        return self._describe("libero", tasks, protocol, self._caveats())

    def downloads(self) -> tuple[Download, ...]:
        return () if self.ask_simulator("_has_assets") else asset_downloads()

    def prepare(self) -> dict[str, str]:
        obtain_assets(self.assets)
        return super().prepare()

    def make_world(self) -> World:
        cameras = self._camera_settings()
        from vla_rl_sims.libero.world import LiberoWorld

        return LiberoWorld(self, cameras, obtain_assets(self.assets))

    def _has_assets(self) -> bool:
        return local_assets(self.assets) is not None

    def _scene_of(self, suite: str, task: Task) -> str:
        return scene_of(suite, task)

    def _limit(self) -> int:
        return PROTOCOLS[self.protocol].step_limits[self.suite]

    def _caveats(self) -> list[str]:
        caveats = []
        if self.train_on_test_states:
            caveats.append(
                "Training uses the official test start states (sim.train_on_test_states=true), so test "
                "success is not a held-out score."
            )
        named = PROTOCOLS[self.protocol]
        if self.max_steps not in (None, self._limit()):
            caveats.append(
                f"Episodes of {self.suite} stop after {self.max_steps} actions, not {named.owner} {self._limit()}, "
                "so success is not comparable with published LIBERO scores."
            )
        elif self.protocol != "standard":
            caveats.append(
                f"Episodes follow {named.owner} protocol (sim.protocol={self.protocol}), not the standard one. "
                "Compare success only with scores that do too."
            )
        if self.shift:
            caveats.append(
                "Objects are moved from their usual places (sim.shift=layout), so success is not comparable with "
                "published LIBERO scores."
            )
        return caveats


def unavailable() -> str | None:
    """Return why LIBERO cannot run here without a download, with the command that fixes it, or None if it can."""
    try:
        LiberoConfig()._require_packages()
        if local_assets(None) is None:
            return (
                "LIBERO's assets are not on this machine. In the vla-rl checkout, run `make install`, or "
                f"`hf download {REPOSITORY} --repo-type dataset --local-dir ~/.cache/libero/assets`."
            )
        working_opengl()
    except InputError as error:
        return str(error)
    return None
