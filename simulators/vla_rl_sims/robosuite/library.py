"""Lift, whose hard reset rebuilds the model around a cube of a new size."""

from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.library import Simulation

_HALF_SIDE = (0.020, 0.022)  # metres; each of the three is drawn on its own
_CUBE = '<mujoco><worldbody><body><freejoint/><geom type="box" size="{}" density="{}"/></body></worldbody></mujoco>'
_OF_GEOMS, _OF_BODY = ("geom_size", "geom_rbound", "geom_aabb"), ("body_mass", "body_inertia")
_DERIVED = ("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0")


class LiftSimulation(Simulation):
    """Resizes the cube in place, to the values that compiling would give."""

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
