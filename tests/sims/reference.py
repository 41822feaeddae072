"""Stock stepping, recorded: what tests and benchmarks compare the compiled loop with."""

import importlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import Verdict
from vla_rl_sims.osc.config import CAMERAS, STATE, OscConfig
from vla_rl_sims.osc.opengl import backend_variables, import_robosuite, quiet_import, working_opengl

if TYPE_CHECKING:
    from vla_rl_sims.osc.world import OscWorld

TOLERANCE = 1e-9
_CARRIED = ("qpos", "qvel", "qacc_warmstart", "ctrl")


@dataclass(frozen=True)
class Errors:
    """The largest difference from stock after any one action from stock's state."""

    qpos: float
    qvel: float
    observed: float  # over the state fields
    verdicts: int  # how many differ
    frames: int  # how many differ


@dataclass(frozen=True)
class StockEpisode:
    """Entry t of a list is from after t actions. `cpu_s` is what the actions took."""

    actions: np.ndarray
    observations: list[Mapping[str, Any]]  # robosuite's own dictionaries
    states: list[dict[str, np.ndarray]]  # all that carries over from one action to the next
    success: bool
    cpu_s: float

    def differences(self, steps: int, frames: Mapping[str, np.ndarray], state: Mapping[str, np.ndarray]) -> list[str]:
        """The cameras that are not exactly stock's after `steps` actions, and the fields beyond `TOLERANCE`."""
        fields = [field for field, error in self._state_errors(steps, state).items() if not error <= TOLERANCE]
        return [*self._other_frames(steps, frames), *fields]

    def errors(self, world: "OscWorld", frames_every: int | None = None) -> Errors:
        """Replay in a `world` that was just reset to the same episode, each action from stock's state."""
        worst, verdicts, frames = np.zeros(3), 0, 0
        for steps, action in enumerate(self.actions, start=1):
            before, after = self.states[steps - 1 : steps + 1]
            data, controller = world.simulation.data, world.running.controller
            for name in _CARRIED:
                getattr(data, name)[:] = before[name]
            controller.goal[:3], controller.fingers[:] = before["goal"], before["fingers"]
            verdicts += world.act(action) != Verdict(self.success and steps == len(self.actions))
            gaps = [np.abs(getattr(data, name) - after[name]).max() for name in ("qpos", "qvel")]
            worst = np.maximum(worst, [*gaps, max(self._state_errors(steps, world.robot_state()).values())])
            if frames_every and steps % frames_every == 0:
                frames += len(self._other_frames(steps, world.observe()[0]))
        return Errors(worst[0], worst[1], worst[2], verdicts, frames)

    def _state_errors(self, steps: int, state: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {
            field: np.abs(state[field] - self.observations[steps][name]).max() for field, (name, _) in STATE.items()
        }

    def _other_frames(self, steps: int, frames: Mapping[str, np.ndarray]) -> list[str]:
        stock = {role: self.observations[steps].get(f"{camera}_image") for role, camera in CAMERAS.items()}
        return [role for role, raw in stock.items() if raw is not None and not np.array_equal(frames[role], raw[::-1])]


def stock_cameras(config: OscConfig) -> dict[str, Any]:
    """Import robosuite, and return its arguments for the cameras of `config`. Stock draws with OpenGL or not at all."""
    drawn = config.renderer != "none"
    backend = working_opengl().backend if drawn else None
    import_robosuite(backend)
    if backend is not None:  # robosuite chooses on import, which may have been without OpenGL
        with quiet_import(backend_variables(backend)):
            contexts = importlib.import_module(f"robosuite.renderers.context.{backend}_context")
        context = contexts.EGLGLContext if backend == "egl" else contexts.OSMesaGLContext
        vars(importlib.import_module("robosuite.utils.binding_utils"))["GLContext"] = context
    return {
        "use_camera_obs": drawn,
        "has_offscreen_renderer": drawn,
        "camera_names": list(CAMERAS.values()),
        "camera_heights": config.image_size,
        "camera_widths": config.image_size,
    }


def record(env: Any, first: Mapping[str, Any], actions: np.ndarray, step: Callable[..., Any]) -> StockEpisode:
    """Run `actions` `[T, 7]` up to the first success. `step` returns an observation and whether it is one."""
    observations, states, success, cpu_s = [first], [_carried(env)], False, 0.0
    for action in actions:
        began = time.process_time()
        observation, success = step(action)
        cpu_s += time.process_time() - began
        observations.append(observation)
        states.append(_carried(env))
        if success:
            break
    return StockEpisode(actions[: len(states) - 1], observations, states, bool(success), cpu_s)


def _carried(env: Any) -> dict[str, np.ndarray]:
    robot = env.robots[0]
    values = {name: getattr(env.sim.data, name) for name in _CARRIED}
    values |= {"goal": robot.controller.goal_ori, "fingers": robot.gripper.current_action}
    return {name: np.array(each) for name, each in values.items()}
