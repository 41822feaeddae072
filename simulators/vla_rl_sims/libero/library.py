"""A LIBERO task. This is the only module that touches LIBERO's private attributes."""

import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl_sims.libero.quiet_import import import_quietly
from vla_rl_sims.osc.library import Simulation


def import_libero(assets: Path) -> Any:
    """The module `libero.libero.envs`, set to read `assets`."""
    envs = import_quietly()
    vars(sys.modules["libero.libero"])["_assets_path_cache"] = str(assets)  # it has no public setting
    return envs


class LiberoSimulation(Simulation):
    """What LIBERO's `ControlEnv` builds, without that wrapper, whose reset retries every error forever."""

    def __init__(self, bddl: Path, assets: Path) -> None:
        envs = import_libero(assets)
        problem = envs.TASK_MAPPING[envs.bddl_utils.get_problem_info(str(bddl))["problem_name"]]
        super().__init__(bddl.stem, problem, bddl_file_name=str(bddl), initialization_noise=None)
        env = self._env
        # A hard reset lists the drawer and knob samplers again, and their draws decide where fixtures stand.
        env.object_property_initializers *= 2
        env.check_contact = functools.partial(LiberoSimulation._touch, weakref.proxy(self))
        self._geoms: dict[str, np.ndarray] = {}
        self.problem: dict[str, Any] = env.parsed_problem  # the BDDL file
        self.objects = {name: env.obj_body_id[name] for name in env.objects_dict}  # the free ones, with their bodies
        self.fixtures = {name: env.obj_body_id[name] for name in env.fixtures_dict}

    def begin_action(self) -> None:
        """Light or darken the stove. LIBERO does so after an action's frames are drawn, which is the same."""
        self._env._post_process()

    def _touch(self, one: Any, other: Any) -> bool:
        """robosuite's `check_contact`, which compares the names of every contact in Python."""
        ones, others = (self._contact_geoms(thing)[self.loop.contacts] for thing in (one, other))
        return bool((ones & others[:, ::-1]).any())

    def _contact_geoms(self, thing: Any) -> np.ndarray:
        if thing.name not in self._geoms:
            names = set(thing.contact_geoms)
            self._geoms[thing.name] = np.array([self.model.geom(i).name in names for i in range(self.model.ngeom)])
        return self._geoms[thing.name]
