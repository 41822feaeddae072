"""One robosuite slot."""

from collections.abc import Hashable

from vla_rl.contracts import Episode
from vla_rl_sims.osc.library import Simulation
from vla_rl_sims.osc.quiet_import import import_robosuite
from vla_rl_sims.osc.world import OscWorld
from vla_rl_sims.robosuite.library import LiftSimulation
from vla_rl_sims.robosuite.tasks import ENVIRONMENTS, start_seed


class RobosuiteWorld(OscWorld):
    def reset(self, episode: Episode) -> None:
        self._begin(episode, self._sample_layout(episode, start_seed(episode)))

    def _key(self, episode: Episode) -> Hashable:
        return ENVIRONMENTS[episode.task]

    def _build(self, episode: Episode) -> Simulation:
        name = ENVIRONMENTS[episode.task]
        problem = import_robosuite(None).environments.base.REGISTERED_ENVS[name]
        return (LiftSimulation if name == "Lift" else Simulation)(name, problem)
