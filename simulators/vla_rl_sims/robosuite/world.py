"""One slot of a robosuite task."""

from collections.abc import Hashable
from typing import Any

import mujoco
import numpy as np

from vla_rl.contracts import SPLITS, Episode, unknown
from vla_rl_sims.osc.opengl import import_robosuite
from vla_rl_sims.osc.simulation import RobosuiteSimulation
from vla_rl_sims.osc.world import OscWorld

ENVIRONMENTS = ("Lift", "PickPlaceCan", "NutAssemblySquare")
"""robosuite's class for each task."""

_HALF_SIDE = (0.020, 0.022)  # metres; each of the three is drawn on its own
_CUBE = '<mujoco><worldbody><body><freejoint/><geom type="box" size="{}" density="{}"/></body></worldbody></mujoco>'
_OF_GEOMS, _OF_BODY = ("geom_size", "geom_rbound", "geom_aabb"), ("body_mass", "body_inertia")
_DERIVED = ("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0")


class RobosuiteWorld(OscWorld):
    def reset(self, episode: Episode) -> None:
        self._begin(episode, self._sample_layout(episode, start_seed(episode)))

    def _key(self, episode: Episode) -> Hashable:
        return ENVIRONMENTS[episode.task]

    def _build(self, episode: Episode) -> RobosuiteSimulation:
        name = ENVIRONMENTS[episode.task]
        problem = import_robosuite(None).environments.base.REGISTERED_ENVS[name]
        return _SIMULATIONS.get(name, RobosuiteSimulation)(name, problem)


class LiftSimulation(RobosuiteSimulation):
    """Lift, whose hard reset recompiles with a cube of a new size. This resizes it in place, to the same values."""

    def __init__(self, name: str, problem: Any) -> None:
        super().__init__(name, problem)
        model, self._body = self.model, self._env.cube_body_id
        self._bounds = model.bvh_aabb[model.body_bvhadr[self._body] :][: model.body_bvhnum[self._body]]
        self.edited += [self._bounds, *(getattr(model, field) for field in (*_OF_GEOMS, *_OF_BODY, *_DERIVED))]

    def _redraw_model(self) -> None:
        model, cube = self.model, self._env.cube
        cube.size = np.random.uniform(*_HALF_SIDE, 3)  # the sampler rests the cube on the table by it
        alone = mujoco.MjSpec.from_string(_CUBE.format(" ".join(map(str, cube.size)), cube.density)).compile()
        for field in _OF_GEOMS:
            getattr(model, field)[model.geom_bodyid == self._body] = getattr(alone, field)[0]
        for field in _OF_BODY:
            getattr(model, field)[self._body] = getattr(alone, field)[1]
        self._bounds[:] = alone.bvh_aabb[0]
        mujoco.mj_setConst(model, self.data)


_SIMULATIONS = {"Lift": LiftSimulation}  # the tasks whose hard reset changes the model


def start_seed(episode: Episode) -> tuple[int, int]:
    """Return the episode's 64-bit seed as the two 32-bit words that NumPy's global generator takes."""
    if episode.split not in SPLITS:
        raise unknown("split", episode.split, SPLITS)
    return divmod(episode.start_seed, 2**32)
