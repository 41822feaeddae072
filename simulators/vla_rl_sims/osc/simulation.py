"""A robosuite task that is compiled once, with soft resets that equal robosuite's hard ones.

Only this module, `libero.simulation` and `robosuite.world` touch robosuite's private attributes. The simulators'
`side_environment` pins the versions, and tests compare the results with unmodified robosuite.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import mujoco
import numpy as np

from vla_rl.contracts import RunError
from vla_rl_sims.osc.loop import ControlLoop

Seed = tuple[int, int]  # 64 bits, in the 32-bit words that NumPy's global generator takes
_PLACEMENT_TRIES = 20

_TETRAHEDRON = "0 0 0  0.001 0 0  0 0.001 0  0 0 0.001"


class RobosuiteSimulation:
    """One task. robosuite samples its layouts and judges success, and `loop` steps it."""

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
        self.loop = ControlLoop(self.model, self.data, self.tool)
        self.edited = [self.model.body_pos, self.model.body_quat, self.model.site_rgba]  # what episodes change
        self._as_compiled = [values.copy() for values in self.edited]

    def sample_layout(self, seed: Seed, exact: bool = True) -> np.ndarray:
        """Reset as a new environment's first hard reset does after seeding with `seed`. Returns `state()`."""
        from robosuite.utils.errors import RandomizationError

        with _global_seed(seed), contextlib.nullcontext() if exact else self._without_contacts():
            for _ in range(_PLACEMENT_TRIES):
                with contextlib.suppress(RandomizationError):
                    self._reset()
                    return self.state()
        raise RunError(f"The objects of {self.name} could not be placed in {_PLACEMENT_TRIES} tries.")

    def state(self) -> np.ndarray:
        """Return time, qpos and qvel in one vector, which `load` takes."""
        return np.concatenate([[self.data.time], self.data.qpos, self.data.qvel])

    def load(self, state: np.ndarray) -> None:
        self._env.sim.set_state_from_flattened(state)
        mujoco.mj_forward(self.model, self.data)
        self.loop.contacts = self.data.contact.geom

    def begin_action(self) -> None:
        """Do what the task does between two actions. By default that is nothing."""

    def solved(self) -> bool:
        """Return the task's own success test. Call it straight after an action or a `load`."""
        return bool(self._env._check_success())

    def _redraw_model(self) -> None:
        """Sample whatever a hard reset samples while it rebuilds the model. By default that is nothing."""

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
        """Disable constraints. A reset solves several times with all objects overlapping, only to warm-start."""
        before = self.model.opt.disableflags
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
        try:
            yield
        finally:
            self.model.opt.disableflags = before


def compile_model(xml: str, textures: bool = True, visual_meshes: bool = True) -> Any:
    """Compile `xml` to an `MjModel` in which every element keeps its name and number.

    Without textures and visual meshes it has the same physics, in a hundredth of the memory.
    """
    root = ElementTree.fromstring(xml)
    if not textures:
        _blank_textures(root)
    if not visual_meshes:
        _shrink_visual_meshes(root)
    model = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode")).compile()
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # the wrist's force sensor, which nothing reads
    return model


def release_memory() -> None:
    """Return to the system the memory that compiling or dropping meshes and textures left free."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def _compiled_once(problem: Any) -> Any:
    """Return a subclass of `problem` whose constructor places nothing, and whose resets look up no names again."""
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
    """Seed NumPy's global generator, which robosuite uses, and restore it afterwards for the rest of the process."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


def _blank_textures(root: ElementTree.Element) -> None:
    for texture in root.iter("texture"):
        kept = {key: value for key, value in texture.items() if key in ("name", "type")}
        texture.attrib = {**kept, "builtin": "flat", "width": "1", "height": "1"}


def _shrink_visual_meshes(root: ElementTree.Element) -> None:
    """Replace each mesh that neither collides nor has mass by a tetrahedron. In robosuite only group 0 has mass."""
    physical = {
        geom.get("mesh")
        for geom in root.iter("geom")
        if geom.get("group", "0") == "0" or (geom.get("contype"), geom.get("conaffinity")) != ("0", "0")
    }
    # MuJoCo processes a file once, so a visual mesh decides whether a solid one of the same file gets a convex hull.
    files = {mesh.get("file") for mesh in root.iter("mesh") if mesh.get("name") in physical}
    for mesh in root.iter("mesh"):
        if (name := mesh.get("name")) is not None and mesh.get("file") not in files:
            mesh.attrib = {"name": name, "vertex": _TETRAHEDRON}
