"""A loaded LIBERO task. Only this module touches LIBERO's private attributes."""

import functools
import itertools
import json
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl_sims.libero.assets import libero_folder
from vla_rl_sims.osc.opengl import import_robosuite, quiet_import
from vla_rl_sims.osc.simulation import RobosuiteSimulation

_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))


class LiberoSimulation(RobosuiteSimulation):
    """What LIBERO's `ControlEnv` builds, without that wrapper, whose reset retries forever after any error."""

    def __init__(self, bddl: Path, assets: Path) -> None:
        envs = import_libero(assets)
        problem = envs.TASK_MAPPING[envs.bddl_utils.get_problem_info(str(bddl))["problem_name"]]
        super().__init__(bddl.stem, problem, bddl_file_name=str(bddl), initialization_noise=None)
        env = self._env
        # A hard reset lists the drawer and knob samplers again, and their draws decide where fixtures stand.
        env.object_property_initializers *= 2
        env.check_contact = functools.partial(LiberoSimulation._check_contact, weakref.proxy(self))
        self._geoms: dict[str, np.ndarray] = {}
        self.problem: dict[str, Any] = env.parsed_problem  # the BDDL file
        self.objects = {name: env.obj_body_id[name] for name in env.objects_dict}  # body ids of the free objects
        self.fixtures = {name: env.obj_body_id[name] for name in env.fixtures_dict}

    def begin_action(self) -> None:
        """Turn the stove's light on or off. LIBERO does so after drawing an action's frames, which is equivalent."""
        self._env._post_process()

    def _check_contact(self, one: Any, other: Any) -> bool:
        """Replace robosuite's `check_contact`, which slowly compares the names of every contact in Python."""
        ones, others = (self._contact_geoms(thing)[self.loop.contacts] for thing in (one, other))
        return bool((ones & others[:, ::-1]).any())

    def _contact_geoms(self, thing: Any) -> np.ndarray:
        if thing.name not in self._geoms:
            names = set(thing.contact_geoms)
            self._geoms[thing.name] = np.array([self.model.geom(i).name in names for i in range(self.model.ngeom)])
        return self._geoms[thing.name]


class CollisionBoxes:
    """The bounding boxes of the collision shapes of one top-level body and its children."""

    def __init__(self, model: Any, body: int) -> None:
        solid = (model.geom_contype | model.geom_conaffinity) != 0
        self._geoms = np.flatnonzero(solid & (model.body_rootid[model.geom_bodyid] == body))
        boxes = model.geom_aabb[self._geoms, None]
        self._corners = boxes[..., :3] + _CORNERS * boxes[..., 3:]

    def points(self, data: Any) -> np.ndarray:
        """Return the boxes' corners `[N, 3]` in the world's frame."""
        rotations = data.geom_xmat[self._geoms].reshape(-1, 3, 3)
        return (self._corners @ rotations.transpose(0, 2, 1) + data.geom_xpos[self._geoms, None]).reshape(-1, 3)


def import_libero(assets: Path) -> Any:
    """Return the module `libero.libero.envs`, set to read the folder `assets`."""
    envs = _import_envs()
    vars(sys.modules["libero.libero"])["_assets_path_cache"] = str(assets)  # it has no public setting
    return envs


@functools.cache
def _import_envs() -> Any:
    """Import `libero.libero.envs` with no prompt and no write to ~/.libero."""
    import_robosuite(None)
    with quiet_import({"LIBERO_CONFIG_PATH": _settings_folder().name}):
        from libero.libero import envs
    return envs


@functools.cache
def _settings_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that replaces ~/.libero until the process ends. Without a settings file, LIBERO prompts."""
    folder = tempfile.TemporaryDirectory(prefix="vla-rl-libero-")
    root = libero_folder()
    paths = {"benchmark_root": root, "bddl_files": root / "bddl_files", "init_states": root / "init_files"}
    (Path(folder.name) / "config.yaml").write_text(json.dumps(paths, default=str))
    return folder
