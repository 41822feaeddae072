"""A robosuite task that is built once, with soft resets that equal hard ones.

This module and the `library` of each simulator are the only ones that touch robosuite's private attributes. The
simulators' `side_environment` pins the versions, and the tests compare the results with stock stepping.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from vla_rl.contracts import RunError
from vla_rl_sims.osc.compiler import compile_model
from vla_rl_sims.osc.loop import Loop

Seed = tuple[int, int]  # 64 bits, in the 32-bit words that NumPy's global generator takes
_PLACEMENT_TRIES = 20


class Simulation:
    """robosuite samples the layouts and judges success. `loop` does the stepping."""

    def __init__(self, name: str, problem: Any, **arguments: Any) -> None:
        from robosuite import load_controller_config

        with _global_seed((0, 0)):
            self._env = env = _compiled_once(problem)(
                robots=["Panda"],
                controller_configs=load_controller_config(default_controller="OSC_POSE"),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                **arguments,
            )
        env.deterministic_reset = False
        weakref.finalize(self, vars(env.sim).clear)  # robosuite's cycles would hold the model until a full collection
        self.xml: str = env.scene_xml  # `model` lacks its textures and visual meshes
        self.name, self.model, self.data = name, env.sim.model._model, env.sim.data._data
        self.tool, self.hand = env.robots[0].eef_site_id, self.model.body(env.robots[0].robot_model.eef_name).id
        self.loop = Loop(self.model, self.data, self.tool)
        self.edited = [self.model.body_pos, self.model.body_quat, self.model.site_rgba]  # by episodes
        self._as_compiled = [values.copy() for values in self.edited]

    def sample_layout(self, seed: Seed, exact: bool = True) -> np.ndarray:
        """Equal the first hard reset of a new environment after `seed`. Returns time, qpos and qvel."""
        from robosuite.utils.errors import RandomizationError

        with _global_seed(seed), contextlib.nullcontext() if exact else self._without_contacts():
            for _ in range(_PLACEMENT_TRIES):
                with contextlib.suppress(RandomizationError):
                    self._reset()
                    return self.state()
        raise RunError(f"The objects of {self.name} could not be placed in {_PLACEMENT_TRIES} tries.")

    def state(self) -> np.ndarray:
        """Time, qpos and qvel."""
        return np.concatenate([[self.data.time], self.data.qpos, self.data.qvel])

    def load(self, state: np.ndarray) -> None:
        self._env.sim.set_state_from_flattened(state)
        mujoco.mj_forward(self.model, self.data)
        self.loop.contacts = self.data.contact.geom

    def begin_action(self) -> None:
        """Whatever the task does between two actions."""

    def solved(self) -> bool:
        """The task's own verdict, straight after an action or a `load`."""
        return bool(self._env._check_success())

    def _redraw_model(self) -> None:
        """Draw what a hard reset draws while it rebuilds the model."""

    def _reset(self) -> None:
        env = self._env
        for values, compiled in zip(self.edited, self._as_compiled, strict=False):
            values[:] = compiled
        self._redraw_model()
        env.sim.reset()
        # A hard reset solves after compiling and again for its renderer. Each solve warm-starts the next.
        env.sim.forward()
        env.sim.forward()
        env._reset_internal()
        env.visualize(dict.fromkeys(env._visualizations, False))

    @contextlib.contextmanager
    def _without_contacts(self) -> Iterator[None]:
        """A reset solves several times while all objects lie inside one another, only to warm-start."""
        before = self.model.opt.disableflags
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
        try:
            yield
        finally:
            self.model.opt.disableflags = before


@functools.cache
def _compiled_once(problem: Any) -> Any:
    """`problem` with a constructor that places nothing, and resets that look up no names again."""
    from robosuite.environments.base import REGISTERED_ENVS
    from robosuite.utils.binding_utils import MjSim

    def initialize_sim(env: Any) -> None:
        env.scene_xml = env.model.get_xml()
        env.sim = MjSim(compile_model(env.scene_xml, textures=False, visual_meshes=False))
        env.initialize_time(env.control_freq)
        env.deterministic_reset = True

    def setup_references(env: Any) -> None:
        if env.deterministic_reset:
            problem._setup_references(env)

    methods = {"_initialize_sim": initialize_sim, "_setup_references": setup_references}
    subclass = type(problem.__name__, (problem,), methods)  # LIBERO checks the name
    REGISTERED_ENVS[problem.__name__] = problem  # a subclass registers itself for `robosuite.make`
    return subclass


@contextlib.contextmanager
def _global_seed(seed: Seed) -> Iterator[None]:
    """robosuite draws from NumPy's global generator, which the rest of the process may use too."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
