"""Works out the spec of a Gymnasium environment by trying it, and refuses one that cannot be used."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from vla_rl.contracts import EnvSpec, InputError, Task, to_numpy
from vla_rl_sims.gymnasium.batch import (
    NO_SUCCESS,
    TERMINATED,
    ObservationReader,
    describe_action,
    rescaled,
    text_paths,
    texts,
)
from vla_rl_sims.gymnasium.envs import BatchedEnv, StepResult, VectorAdapter, resets_twice

if TYPE_CHECKING:
    from vla_rl_sims.gymnasium.config import GymnasiumConfig

_SUCCESS_KEYS = ("success", "is_success")
_USUAL_RATE_HZ = 20
_MOST_INSTRUCTIONS = 100
_DRAWS_EACH = 20  # for each instruction found: so many resets in a row must bring no new one


def describe(config: GymnasiumConfig, envs: BatchedEnv) -> EnvSpec:
    """Return the spec of `envs`, which are reset and stepped to find it."""
    env, box, name = envs.env, envs.action_space, config.suite
    if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f"):
        raise InputError(f"The actions of {name} are {box}. Wrap it so that they are a Box of floats.")
    action = describe_action(config.action, config.rescale, box, env.metadata.get("render_fps") or _USUAL_RATE_HZ)
    if (limit := config.max_steps or _stated_limit(envs)) is None:
        raise InputError(f"{name} is not registered with max_episode_steps. Set sim.max_steps.")
    if isinstance(envs, VectorAdapter):
        _check_partial_resets(envs, name)
    reader = ObservationReader(envs, config.cameras, config.state)
    cameras, state = reader.sizes()
    if not cameras and not state:
        raise InputError(
            f"A policy would see nothing of {name}, whose observation holds: {', '.join(envs.observation)}. "
            "Name its parts as sim.cameras.scene=PATH or sim.state.NAME=PATH."
        )
    tasks, caveats = _tasks(config, envs, limit), []
    if left_out := [path for path in reader.left_out if path != config.instruction_path]:
        caveats.append(_unobserved_caveat(name, left_out, text_paths(envs)))
    if not (seeded := _follows_seeds(envs)):
        caveats.append(
            f"{name} starts otherwise when it is given the same seed again, so splits are not held out, GRPO's "
            "groups do not share a start, and runs do not repeat. Draw its starts from np_random."
        )
    episode = _play_trial(envs, 0, limit)
    _check_limit(envs, episode, limit, name)
    protocol = {"step_limit": str(limit), "success": _success_path(config, episode), "gymnasium": gym.__version__}
    if protocol["success"] == NO_SUCCESS:
        caveats.append(
            f"{name} reports no success, so every episode counts as unsuccessful and only its reward shows progress. "
            "If it does report success, name the key with sim.success=KEY."
        )
    if not seeded:
        protocol["start_states"] = "not seeded"
    if config.kwargs:
        protocol["kwargs"] = json.dumps(config.kwargs, sort_keys=True, default=str)
    if left_out:
        protocol["unobserved"] = ", ".join(left_out)
    if config.rescale is not None:
        protocol["rescale"] = str(config.rescale).lower()
    return EnvSpec(
        simulator="gymnasium",
        suite=name.rpartition(":")[2],
        tasks=config.choose_tasks(tasks),
        cameras=cameras,
        state=state,
        action=action,
        protocol=protocol,
        caveats=tuple(caveats),
    )


def _tasks(config: GymnasiumConfig, envs: BatchedEnv, limit: int) -> list[Task]:
    """Return one task, or one for each instruction that the environment draws. A policy needs them all at loading."""
    name, path = config.suite, config.instruction_path
    if not config.instruction:
        own = "".join(f", or sim.instruction=observation:{each} for its own" for each in text_paths(envs))
        raise InputError(f"sim=gymnasium needs words for {name}. Set sim.instruction='what to do'{own}.")
    if path is None:
        return [Task(0, name.rpartition(":")[2], config.instruction, limit)]
    found: set[str] = set()
    seed = latest = 0
    while seed - latest < _DRAWS_EACH * (len(found) + 1):
        envs.reset({0: seed})
        if (text := texts(envs, path)[0]) not in found:
            found.add(text)
            latest = seed
        seed += 1
        if len(found) > _MOST_INSTRUCTIONS:
            raise InputError(
                f"{name} gives more than {_MOST_INSTRUCTIONS} instructions at '{path}', such as '{text}', and each "
                "would be a task. Make it draw from fewer, and put what varies freely into the state."
            )
    return [Task(index, text, text, limit) for index, text in enumerate(sorted(found))]


def _unobserved_caveat(name: str, paths: list[str], text: list[str]) -> str:
    ways = [f"sim.instruction=observation:{path}" for path in paths if path in text]
    if len(ways) < len(paths):
        ways += ["sim.state.NAME=PATH", "sim.cameras.ROLE=PATH"]
    listed = ", ".join(paths)
    return f"The policy is not shown {listed} of {name}'s observation. To show it, set {' or '.join(ways)}."


def _play_trial(envs: BatchedEnv, seed: int, limit: int) -> list[StepResult]:
    """Play the action at the middle of the Box until any environment's episode ends. Returns each step's result."""
    envs.reset(dict.fromkeys(range(envs.size), seed))
    episode = [envs.step(_actions(envs, 0.0))]
    while len(episode) < limit and not (episode[-1].terminated | episode[-1].truncated).any():
        episode.append(envs.step(_actions(envs, 0.0)))
    return episode


def _stated_limit(envs: BatchedEnv) -> int | None:
    """Return the step limit that `gym.make` or `gym.make_vec` applied, also within a factory, or None."""
    spec = getattr(envs.env.unwrapped, "envs", [envs.env])[0].spec if isinstance(envs, VectorAdapter) else envs.env.spec
    limit = spec and spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return limit if limit and limit > 0 else None


def _check_limit(envs: BatchedEnv, episode: list[StepResult], limit: int, name: str) -> None:
    """Refuse a `limit` above the environment's own. An unstated one shows as two truncations at the same step."""
    own = _stated_limit(envs) or limit
    if len(episode) < own and episode[-1].truncated.all():
        other = _play_trial(envs, 1, len(episode))
        if len(other) == len(episode) and other[-1].truncated.all():
            own = len(episode)
    if own < limit:
        raise InputError(
            f"{name} truncates its episodes after {own} actions, so the limit cannot be {limit}. Set "
            f"sim.max_steps={own} or less, or raise its own limit, as with gym.make(..., max_episode_steps={limit})."
        )


def _success_path(config: GymnasiumConfig, episode: list[StepResult]) -> str:
    """Return where `info` reports success. It takes a whole episode: some environments report it only at the end."""
    if config.success == TERMINATED:
        return TERMINATED
    wanted = _SUCCESS_KEYS if config.success is None else (config.success,)
    seen = dict.fromkeys(key for outcome in episode for key in outcome.info)
    for key in wanted:
        if key in seen or any(key in outcome.non_numeric for outcome in episode):
            for outcome in episode:
                outcome.flags(key)
            return key
    if config.success is None and not config.needs_success:
        return NO_SUCCESS
    raise InputError(
        f"In a whole episode {config.suite} gave no {' or '.join(wanted)} in its info, "
        f"which holds: {', '.join(seen) or 'no truth value'}. Report it there, false too, name it with "
        f"sim.success=KEY, or set sim.success={TERMINATED} if only success ends an episode early. "
        "For a task that has only a reward, leave sim.success out and set reward=env, or sim.needs_success=false "
        "with `conform`."
    )


def _check_partial_resets(envs: VectorAdapter, name: str) -> None:
    advice = "Set sim.vector=false to run single environments in workers, or sim.kwargs.vectorization_mode=sync."
    if resets_twice(envs.env):
        raise InputError(
            "Gymnasium's AsyncVectorEnv with shared_memory=False and next-step resets drops the seed of an "
            "episode that follows another. Use shared_memory=True or another autoreset_mode."
        )
    try:
        envs.reset({0: 1, 1: 2})
        outcome = envs.step(_actions(envs, 0.5))
        before = _comparable_observation(envs, 1)
        envs.reset({0: 3})
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot reset one of its environments: reset(seed=[...], options={{'reset_mask': ...}}) and a "
            f"step raised {type(error).__name__}: {error}. {advice}"
        ) from error
    if not (outcome.terminated[1] or outcome.truncated[1] or _equal(before, _comparable_observation(envs, 1))):
        raise InputError(f"{name} ignores options['reset_mask']: resetting one environment changed another. {advice}")


def _follows_seeds(envs: BatchedEnv) -> bool:
    """Return whether one seed gives the same start in the first environment and then in the last."""
    envs.reset(dict.fromkeys(range(envs.size), 1))
    first = _comparable_observation(envs, 0)
    envs.step(_actions(envs, 0.5))
    envs.reset({envs.size - 1: 1})
    return _equal(first, _comparable_observation(envs, envs.size - 1))


def _actions(envs: BatchedEnv, value: float) -> np.ndarray:
    """Return actions at `value`, from -1 to 1 across the Box. A missing end is taken to be 2 from the other."""
    box = envs.action_space
    low = np.where(box.bounded_below, box.low, np.where(box.bounded_above, box.high - 2, -1)).astype(box.dtype)
    high = np.where(box.bounded_above, box.high, low + 2).astype(box.dtype)
    return rescaled(np.full((envs.size, low.size), value), gym.spaces.Box(low, high, dtype=box.dtype))


def _comparable_observation(envs: BatchedEnv, copy: int) -> list[np.ndarray]:
    """Return one environment's vectors, or its pictures if it has no vector: rendering need not be deterministic."""
    arrays = [to_numpy(array[[copy]]) for array in envs.observation.values()]
    numbers = [array.astype(np.float64) for array in arrays if array.dtype.kind in "biuf"]
    return [array for array in numbers if array.ndim <= 2] or numbers


def _equal(these: list[np.ndarray], those: list[np.ndarray]) -> bool:
    return all(np.allclose(one, other, atol=1e-5, equal_nan=True) for one, other in zip(these, those))
