"""The settings of `sim=tabletop`."""

from dataclasses import dataclass

import mujoco

from vla_rl.contracts import EnvSpec, Task, World, WorldConfig
from vla_rl.contracts.errors import require, unknown
from vla_rl_sims.tabletop.panda import ACTION
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.world import CAMERAS, TabletopWorld


@dataclass
class TabletopConfig(WorldConfig):
    suite: str = "pick_place"
    slots: int = 128
    image_size: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        require(16 <= self.image_size <= 1024, "sim.image_size", self.image_size, "from 16 to 1024")

    def describe(self) -> EnvSpec:
        if self.suite not in SUITES:
            raise unknown("tabletop suite", self.suite, SUITES)
        suite = SUITES[self.suite]
        tasks = [
            Task(index, text.replace(" ", "_"), text, suite.max_steps) for index, text in enumerate(suite.instructions)
        ]
        return EnvSpec(
            simulator="tabletop",
            suite=self.suite,
            tasks=self.choose_tasks(tasks),
            cameras=dict.fromkeys(CAMERAS, (self.image_size, self.image_size)),
            state={"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7},
            action=ACTION,
            protocol={"renderer": f"built in, {self.image_size} px", "mujoco": mujoco.mj_versionString()},
        )

    def make_world(self) -> World:
        return TabletopWorld(self.suite, self.image_size)
