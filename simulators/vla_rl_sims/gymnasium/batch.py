"""Gymnasium environments as a `WorldBatch`: their verdicts, rewards, observations and actions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import (
    ActionSpec,
    Array,
    EnvSpec,
    Episode,
    InputError,
    RunError,
    Verdict,
    WorldBatch,
    derive_seed,
    to_numpy,
)
from vla_rl_sims.gymnasium.envs import RENDER, BatchedEnv, StepResult
from vla_rl_sims.mapping import (
    ObservationMap,
    action_spec,
    camera_roles,
    looks_like_frames,
    may_be_stacked,
    unknown_action,
)

if TYPE_CHECKING:
    from vla_rl_sims.gymnasium.envs import BatchedEnv

TERMINATED = "terminated"
"""As `sim.success`: every termination is a success."""
NO_SUCCESS = "not reported"
"""In the protocol, in place of a path: the task has only a reward, and no episode succeeds."""

_SEEDS = 2**31  # many environments hand the seed on to generators that take 32 bits, signed or not
_MOST_DRAWS = 20_000

_LEAST_SIDE = 8  # of a grey picture; a smaller table of bytes is more often a stack of vectors

_SLACK = 1e-6  # a Box is float32


class GymnasiumBatch(WorldBatch):
    def __init__(
        self, envs: BatchedEnv, reader: ObservationReader, spec: EnvSpec, instruction_path: str | None
    ) -> None:
        """`instruction_path` is where the observation holds the instruction. None: the settings give it."""
        self._envs, self._reader, self._spec, self._instruction_path = envs, reader, spec, instruction_path
        self._success = spec.protocol["success"]
        self._instructions: dict[int, str] = {}  # by slot
        self._rewards: np.ndarray | None = None

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        """Start the episodes. If the environment draws its instruction, try seeds until it draws the episode's task."""
        starting = dict(zip(slots, episodes))
        self._envs.reset({slot: episode.start_seed % _SEEDS for slot, episode in starting.items()})
        if self._instruction_path is None:
            return
        self._instructions.update({slot: self._spec.task_of(episode).instruction for slot, episode in starting.items()})
        for draw in range(_MOST_DRAWS):
            current = texts(self._envs, self._instruction_path)
            if not (others := [slot for slot in slots if current[slot] != self._instructions[slot]]):
                return
            self._envs.reset({slot: derive_seed(starting[slot].start_seed, draw) % _SEEDS for slot in others})
        raise RunError(
            f"In {_MOST_DRAWS} resets, {self._spec.suite} did not give the instruction "
            f"'{self._instructions[others[0]]}' again. Draw instructions from np_random, or choose others "
            "with sim.tasks."
        )

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        outcome = self._envs.step(for_box(actions, self._spec.action, self._envs.action_space))
        self._rewards, success = outcome.rewards, self._succeeded(outcome)
        ended = success | outcome.terminated | outcome.truncated
        if self._instruction_path is not None:
            self._refuse_changed_instruction(self._instruction_path, running & ~ended)
        diverged = ended & self._reader.not_finite() if ended.any() else ended
        verdicts = [Verdict.DIVERGED, Verdict.SUCCESS, Verdict.FAILURE, Verdict.TIMEOUT]
        return np.select([diverged, success, outcome.terminated, outcome.truncated], verdicts, Verdict.GOING)

    def rewards(self) -> Array | None:
        return self._rewards

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        return self._reader.read(slots)

    def close(self) -> None:
        self._envs.close()

    def _succeeded(self, outcome: StepResult) -> np.ndarray:
        if self._success == NO_SUCCESS:
            return np.zeros_like(outcome.terminated)
        return outcome.terminated if self._success == TERMINATED else outcome.flags(self._success)

    def _refuse_changed_instruction(self, path: str, going: np.ndarray) -> None:
        current = texts(self._envs, path)
        for slot in np.flatnonzero(going).tolist():
            if current[slot] != self._instructions[slot]:
                raise RunError(
                    f"The instruction of {self._spec.suite} changed from '{self._instructions[slot]}' to "
                    f"'{current[slot]}' within an episode, and a policy is told only one. Set sim.instruction to "
                    "words for the whole episode."
                )


class ObservationReader:
    """Reads cameras and state from `envs`. Where `cameras` or `state` is None, it is inferred from a first reset."""

    def __init__(self, envs: BatchedEnv, cameras: Mapping[str, Any] | None, state: Mapping[str, Any] | None) -> None:
        envs.reset(dict.fromkeys(range(envs.size), 0))
        arrays = envs.observation
        if cameras is None:
            cameras = camera_roles([path for path, array in arrays.items() if _is_picture(array)])
        if state is None:
            state = {path.replace("/", "_"): path for path, array in arrays.items() if _is_vector(array)}
        self._envs, self._map = envs, ObservationMap(cameras, state)
        self._renders = RENDER in self._map.paths and RENDER not in arrays
        self._shapes = {path: tuple(arrays[path].shape[1:]) for path in self._map.paths if path in arrays}
        self.left_out = [path for path in arrays if path not in self._map.paths]
        if self._renders and not envs.renders_endings:
            raise InputError(
                "render() cannot show how an episode ended where the vector environment resets in the same step. "
                "Put the frames in the observation, or use another autoreset mode."
            )

    def sizes(self) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
        """Return `EnvSpec.cameras` and `EnvSpec.state`."""
        try:
            arrays = self._arrays()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"sim.cameras names render, but render() raised {error!r}. It must return an array with "
                "render_mode='rgb_array': install what it needs, write it, or name a picture in the observation."
            ) from error
        return self._map.sizes(arrays)

    def read(self, slots: Sequence[int]) -> tuple[dict[str, Array], dict[str, np.ndarray]]:
        for path, shape in self._shapes.items():
            array = self._envs.observation.get(path)
            if array is None or tuple(array.shape[1:]) != shape:
                now = "is missing" if array is None else f"has the shape {list(array.shape[1:])}"
                raise RunError(
                    f"'{path}' of the environment's observation {now}, and after a reset it had the shape "
                    f"{list(shape)}. Correct the environment: every observation must be laid out alike."
                )
        return self._map.read(self._arrays(), slots)

    def not_finite(self) -> np.ndarray:
        """Return bool `[N]`: where a vector that the policy reads holds NaN or an infinity."""
        found = np.zeros(self._envs.size, bool)
        for path, array in self._envs.observation.items():
            if path in self._shapes and _is_vector(array):
                found |= ~np.isfinite(to_numpy(array).reshape(len(found), -1)).all(axis=1)
        return found

    def _arrays(self) -> dict[str, Array]:
        if not self._renders:
            return self._envs.observation
        frames = self._envs.render()
        if len(frames) != self._envs.size or not all(isinstance(frame, np.ndarray) for frame in frames):
            raise InputError(
                "sim.cameras names render, but render() does not return an array for each environment. "
                "It must do so with render_mode='rgb_array'."
            )
        return {**self._envs.observation, RENDER: np.stack(frames)}


def text_paths(envs: BatchedEnv) -> list[str]:
    """Return the paths at which the observation holds text."""
    arrays = {path: array for path, array in envs.observation.items() if isinstance(array, np.ndarray)}
    return [path for path, array in arrays.items() if array.ndim == 1 and isinstance(array[0], str)]


def texts(envs: BatchedEnv, path: str) -> list[str]:
    """Return each environment's text at `path` of its observation."""
    if path not in (found := text_paths(envs)):
        raise InputError(
            f"sim.instruction names '{path}', but the observation's texts are: {', '.join(found) or 'none'}. "
            "Name one of them, or give the words themselves."
        )
    return [str(text) for text in envs.observation[path]]


def describe_action(settings: Mapping[str, Any], rescale: bool | None, box: Any, rate_hz: float) -> ActionSpec:
    """Return the action that `sim.action` and `sim.rescale` describe for an environment's `box`.

    If `rescale` is None, a bounded Box is rescaled, unless the actions are absolute or the settings give a range.
    """
    action = action_spec(settings, unknown_action(box.low.size, rate_hz))
    given = [action.low, action.high, *(end for part in action.parts for end in (part.low, part.high))]
    ranged = any(end is not None for end in given)
    low, high = (end.astype(np.float64).ravel() for end in (box.low, box.high))
    if rescale is None:
        rescale = box.is_bounded() and not ranged and not action.absolute
    if rescale and (ranged or not box.is_bounded()):
        cause = "sim.action gives `low` or `high`" if ranged else f"{box} is unbounded"
        raise InputError(f"sim.rescale=true takes actions from -1 to 1 for the Box's ends, but {cause}. Leave it out.")
    if rescale and (beyond := [end for ends in action.grippers.values() for end in ends if abs(end) > 1]):
        raise InputError(
            f"sim.action gives a gripper the value {beyond[0]:g}, but actions run from -1 to 1, which stand for the "
            "Box's ends. Set sim.rescale=false for actions in the Box's own units."
        )
    # A Box of -1 to 1 is often a placeholder: gym-aloha's takes joint targets beyond it.
    plain = (low == -1).all() and (high == 1).all()
    if rescale and (action.absolute or not plain):
        action = action.within(-np.ones_like(low), np.ones_like(high))
    elif not rescale and not plain:
        action = action.within(*action.limits_or(low, high))
    for index, ends in action.grippers.items():
        least, most = (limit[index] for limit in action.limits)
        if min(ends) < least - _SLACK or max(ends) > most + _SLACK:
            raise InputError(
                f"sim.action gives {action.names[index]} the ends {ends[0]:g} and {ends[1]:g}, but its range is "
                f"{least:g} to {most:g}. Correct them, or state a wider range as `low` and `high`."
            )
    return replace(action, rescaled=None if plain else bool(rescale))


def for_box(actions: np.ndarray, action: ActionSpec, box: Any) -> np.ndarray:
    """Convert a policy's `actions` `[N, D]` for the environment. They are clipped, since idle slots get zeros."""
    if action.rescaled:
        return rescaled(actions, box)
    return action.clip(actions.astype(np.float64)).reshape(-1, *box.shape).astype(box.dtype)


def rescaled(actions: np.ndarray, box: Any) -> np.ndarray:
    """Map `actions` `[N, D]` from [-1, 1] to the range of `box`, as `[N, *box.shape]`."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    scaled = (low + high) / 2 + actions.reshape(-1, *box.shape) * (high - low) / 2
    return np.clip(scaled, low, high).astype(box.dtype)


def _is_picture(array: Array) -> bool:
    """Return whether `array` is a camera by default. Floats in one channel are not, since they are usually depth."""
    in_bytes = "uint8" in str(array.dtype)
    if array.ndim == 3:
        return in_bytes and min(array.shape[1:]) >= _LEAST_SIDE
    single = looks_like_frames(array) and not may_be_stacked(array)
    return single and (in_bytes or 3 in (array.shape[1], array.shape[3]))


def _is_vector(array: Array) -> bool:
    return array.ndim <= 2 and any(kind in str(array.dtype) for kind in ("float", "int", "bool"))
