"""The `sim=robosuite` settings."""

from dataclasses import dataclass
from typing import ClassVar

from vla_rl.contracts import EnvSpec, World, unknown
from vla_rl.envs import SideEnvironment
from vla_rl_sims.osc.config import PINS, OscConfig
from vla_rl_sims.robosuite.tasks import SUITE, TASKS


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
        optics = self._optics()
        from vla_rl_sims.robosuite.world import RobosuiteWorld

        return RobosuiteWorld(optics, self.physics == "exact", self._kept_per_process())
