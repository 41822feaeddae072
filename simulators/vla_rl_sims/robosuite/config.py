"""The `sim=robosuite` settings, and its tasks by the names that robomimic gave them."""

from dataclasses import dataclass
from typing import ClassVar

from vla_rl.contracts import EnvSpec, Task, World, unknown
from vla_rl.envs import SideEnvironment
from vla_rl_sims.osc.config import PINS, OscConfig

SUITE = "robosuite"
STEP_LIMIT = 400

TASKS = (
    Task(0, "Lift", "lift the cube", STEP_LIMIT),
    Task(1, "Can", "put the can in its bin", STEP_LIMIT),
    Task(2, "Square", "put the square nut on the square peg", STEP_LIMIT),
)


@dataclass
class RobosuiteConfig(OscConfig):
    suite: str = SUITE

    # robosuite imports termcolor without requiring it.
    side_environment: ClassVar[SideEnvironment] = SideEnvironment(
        "robosuite", PINS, ("numba>=0.61", "termcolor"), "libero"
    )

    def describe(self) -> EnvSpec:
        self._require_packages()
        if self.suite != SUITE:
            raise unknown("robosuite suite", self.suite, [SUITE])
        tasks = self.choose_tasks(TASKS)
        return self._describe(
            "robosuite", tasks, {"robosuite": PINS["robosuite"], "step_limit": str(tasks[0].max_steps)}, []
        )

    def make_world(self) -> World:
        cameras = self._camera_settings()
        from vla_rl_sims.robosuite.world import RobosuiteWorld

        return RobosuiteWorld(cameras, self.physics == "exact", self.kept_per_process())
