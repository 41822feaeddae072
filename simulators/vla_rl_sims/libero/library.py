"""LIBERO's physics, with soft resets that equal hard ones.

This is the only module that touches their private attributes. `install.PINS` holds the versions it is
written for, and the tests compare its results with stock stepping bit for bit.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import InputError, RunError
from vla_rl_sims.libero.protocol import STATE
from vla_rl_sims.libero.quiet_import import import_quietly

_PLACEMENT_TRIES = 20
_EDITED_BY_EPISODES = ("body_pos", "body_quat", "site_rgba")  # fixture poses and the stove's glow


def import_libero(assets: Path, backend: str) -> Any:
    """The module `libero.libero.envs`, set to read `assets`."""
    envs = import_quietly(backend)
    vars(sys.modules["libero.libero"])["_assets_path_cache"] = str(assets)  # it has no public setting
    return envs


class Simulation:
    """One task on robosuite's own control loop, with no renderer and no rebuild between episodes."""

    def __init__(self, bddl: Path, assets: Path, backend: str) -> None:
        self._env = env = _build(import_libero(assets, backend), bddl, assets)
        self.model, self.data = env.sim.model._model, env.sim.data._data
        self._as_compiled = {name: getattr(self.model, name).copy() for name in _EDITED_BY_EPISODES}
        # A hard reset lists the drawer and knob samplers again, and their draws decide where fixtures stand.
        env.object_property_initializers *= 2
        for name in env.observation_names - {observable for observable, _ in STATE.values()}:
            env.modify_observable(name, "enabled", False)

    def on_sample(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever robosuite would sample a camera: within an action, not at its end."""
        from robosuite.utils.observables import Observable, sensor

        @sensor(modality="clock")
        def tick(_cache: object) -> float:
            callback()
            return 0.0

        self._env.add_observable(Observable("tick", tick, sampling_rate=self._env.control_freq, active=False))

    def sample_layout(self, seed: tuple[int, int]) -> np.ndarray:
        """Equal the first hard reset of a new environment after `seed`. Returns time, qpos and qvel."""
        from robosuite.utils.errors import RandomizationError

        with _global_seed(seed):
            for _ in range(_PLACEMENT_TRIES):
                with contextlib.suppress(RandomizationError):
                    self._reset()
                    return self._env.sim.get_state().flatten()
        task = Path(self._env.bddl_file_name).stem
        raise RunError(f"LIBERO could not place the objects of {task} in {_PLACEMENT_TRIES} tries.")

    def load(self, state: np.ndarray) -> None:
        """LIBERO's `set_init_state`. Each call also advances the sampling clock by one physics step."""
        env = self._env
        env.sim.set_state_from_flattened(state)
        env.sim.forward()
        env._check_success()
        env._post_process()
        env._update_observables(force=True)

    def step(self, action: np.ndarray) -> bool:
        """Execute one action. True means success."""
        return bool(self._env.step(action)[2])

    def robot_state(self) -> dict[str, np.ndarray]:
        """The state fields as they were last sampled."""
        sampled = self._env._get_observations()
        return {field: sampled[observable] for field, (observable, _) in STATE.items()}

    def close(self) -> None:
        self._env.close()

    def _reset(self) -> None:
        env = self._env
        for name, values in self._as_compiled.items():
            getattr(self.model, name)[:] = values
        gripper = env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        env.sim.reset()
        # A hard reset solves after compiling and again for its renderer. Each solve warm-starts the next.
        env.sim.forward()
        env.sim.forward()
        env._reset_internal()
        env.sim.forward()
        env.visualize(dict.fromkeys(env._visualizations, False))
        env._update_observables(force=True)


def _build(envs: Any, bddl: Path, assets: Path) -> Any:
    """What LIBERO's `ControlEnv` builds, without that wrapper, whose reset retries every error forever."""
    from robosuite import load_controller_config

    problem = envs.TASK_MAPPING[envs.bddl_utils.get_problem_info(str(bddl))["problem_name"]]
    try:
        env = _unplaced(problem)(
            str(bddl),
            robots=["Panda"],
            controller_configs=load_controller_config(default_controller="OSC_POSE"),
            initialization_noise=None,
            use_camera_obs=False,
            has_offscreen_renderer=False,
            ignore_done=True,
        )
    except (
        OSError,
        ValueError,
        SyntaxError,
    ) as error:  # a file is missing, or MuJoCo or the parser rejects it
        raise InputError(
            f"The LIBERO task {bddl.stem} could not be built from the assets in {assets}: {error}. "
            "Replace that folder with a complete copy, or name one with sim.assets=DIR."
        ) from error
    env.deterministic_reset = False
    return env


@functools.cache
def _unplaced(problem: Any) -> Any:
    """`problem` with a constructor that places nothing, so that the model stays as it was compiled."""

    def initialize_sim(env: Any) -> None:
        problem._initialize_sim(env)
        env.deterministic_reset = True

    return type(problem.__name__, (problem,), {"_initialize_sim": initialize_sim})  # LIBERO checks the name


@contextlib.contextmanager
def _global_seed(seed: tuple[int, int]) -> Iterator[None]:
    """LIBERO draws from NumPy's global generator, which the rest of the process may use too."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
