"""The spec of an environment, found by trying it."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from vla_rl.contracts import EnvSpec, InputError, Task, to_numpy
from vla_rl_sims.gymnasium.actions import describe_action, rescaled
from vla_rl_sims.gymnasium.batch import NO_SUCCESS, TERMINATED
from vla_rl_sims.gymnasium.copies import Copies, Outcome, Vector, forgets_resets
from vla_rl_sims.gymnasium.observations import Observer, text_paths, texts

if TYPE_CHECKING:
    from vla_rl_sims.gymnasium.config import GymnasiumConfig

_SUCCESS_KEYS = ("success", "is_success")
_USUAL_RATE_HZ = 20
_MOST_INSTRUCTIONS = 100
_DRAWS_EACH = 20  # for each instruction found: so many resets in a row must bring no new one


def describe(config: GymnasiumConfig, copies: Copies) -> EnvSpec:
    env, box, name = copies.env, copies.action_space, config.suite
    if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f"):
        raise InputError(f"The actions of {name} are {box}. Wrap it so that they are a Box of floats.")
    action = describe_action(config.action, config.rescale, box, env.metadata.get("render_fps") or _USUAL_RATE_HZ)
    if (limit := config.max_steps or _stated_limit(copies)) is None:
        raise InputError(f"{name} is not registered with max_episode_steps. Set sim.max_steps.")
    if isinstance(copies, Vector):
        _check_partial_resets(copies, name)
    observer = Observer(copies, config.cameras, config.state)
    cameras, state = observer.sizes()
    if not cameras and not state:
        raise InputError(
            f"A policy would see nothing of {name}, whose observation holds: {', '.join(copies.observation)}. "
            "Name its parts as sim.cameras.scene=PATH or sim.state.NAME=PATH."
        )
    tasks, caveats = _tasks(config, copies, limit), []
    if left_out := [path for path in observer.left_out if path != config.instruction_path]:
        caveats.append(_unseen(name, left_out, text_paths(copies)))
    if not (seeded := _follows_seeds(copies)):
        caveats.append(
            f"{name} starts otherwise when it is given the same seed again, so splits are not held out, GRPO's "
            "groups do not share a start, and runs do not repeat. Draw its starts from np_random."
        )
    episode = _play(copies, 0, limit)
    _check_limit(copies, episode, limit, name)
    protocol = {"step_limit": str(limit), "success": _success(config, episode), "gymnasium": gym.__version__}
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


def _tasks(config: GymnasiumConfig, copies: Copies, limit: int) -> list[Task]:
    """One, or one for each instruction that the environment draws: a policy must know them all when it is loaded."""
    name, path = config.suite, config.instruction_path
    if not config.instruction:
        own = "".join(f", or sim.instruction=observation:{each} for its own" for each in text_paths(copies))
        raise InputError(f"sim=gymnasium needs words for {name}. Set sim.instruction='what to do'{own}.")
    if path is None:
        return [Task(0, name.rpartition(":")[2], config.instruction, limit)]
    found: set[str] = set()
    seed = latest = 0
    while seed - latest < _DRAWS_EACH * (len(found) + 1):
        copies.reset({0: seed})
        if (text := texts(copies, path)[0]) not in found:
            found.add(text)
            latest = seed
        seed += 1
        if len(found) > _MOST_INSTRUCTIONS:
            raise InputError(
                f"{name} gives more than {_MOST_INSTRUCTIONS} instructions at '{path}', such as '{text}', and each "
                "would be a task. Make it draw from fewer, and put what varies freely into the state."
            )
    return [Task(index, text, text, limit) for index, text in enumerate(sorted(found))]


def _unseen(name: str, paths: list[str], text: list[str]) -> str:
    ways = [f"sim.instruction=observation:{path}" for path in paths if path in text]
    if len(ways) < len(paths):
        ways += ["sim.state.NAME=PATH", "sim.cameras.ROLE=PATH"]
    listed = ", ".join(paths)
    return f"The policy is not shown {listed} of {name}'s observation. To show it, set {' or '.join(ways)}."


def _play(copies: Copies, seed: int, limit: int) -> list[Outcome]:
    """An episode of still actions, up to the first ending."""
    copies.reset(dict.fromkeys(range(copies.size), seed))
    episode = [copies.step(_actions(copies, 0.0))]
    while len(episode) < limit and not (episode[-1].terminated | episode[-1].truncated).any():
        episode.append(copies.step(_actions(copies, 0.0)))
    return episode


def _stated_limit(copies: Copies) -> int | None:
    """The one that `gym.make` or `gym.make_vec` applied, here or in a factory."""
    spec = (
        getattr(copies.env.unwrapped, "envs", [copies.env])[0].spec if isinstance(copies, Vector) else copies.env.spec
    )
    limit = spec and spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return limit if limit and limit > 0 else None


def _check_limit(copies: Copies, episode: list[Outcome], limit: int, name: str) -> None:
    """A limit that is not stated shows as a truncation at the same step from two starts."""
    own = _stated_limit(copies) or limit
    if len(episode) < own and episode[-1].truncated.all():
        other = _play(copies, 1, len(episode))
        if len(other) == len(episode) and other[-1].truncated.all():
            own = len(episode)
    if own < limit:
        raise InputError(
            f"{name} truncates its episodes after {own} actions, so the limit cannot be {limit}. Set "
            f"sim.max_steps={own} or less, or raise its own limit, as with gym.make(..., max_episode_steps={limit})."
        )


def _success(config: GymnasiumConfig, episode: list[Outcome]) -> str:
    """From a whole episode: some environments say nothing of success before its end, and a count starts at 1."""
    if config.success == TERMINATED:
        return TERMINATED
    wanted = _SUCCESS_KEYS if config.success is None else (config.success,)
    seen = dict.fromkeys(key for outcome in episode for key in outcome.info)
    for key in wanted:
        if key in seen or any(key in outcome.others for outcome in episode):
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


def _check_partial_resets(copies: Vector, name: str) -> None:
    advice = "Set sim.vector=false to run single environments in workers, or sim.kwargs.vectorization_mode=sync."
    if forgets_resets(copies.env):
        raise InputError(
            "Gymnasium's AsyncVectorEnv with shared_memory=False and next-step resets drops the seed of an "
            "episode that follows another. Use shared_memory=True or another autoreset_mode."
        )
    try:
        copies.reset({0: 1, 1: 2})
        outcome = copies.step(_actions(copies, 0.5))
        before = _seen(copies, 1)
        copies.reset({0: 3})
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot reset one of its environments: reset(seed=[...], options={{'reset_mask': ...}}) and a "
            f"step raised {type(error).__name__}: {error}. {advice}"
        ) from error
    if not (outcome.terminated[1] or outcome.truncated[1] or _equal(before, _seen(copies, 1))):
        raise InputError(f"{name} ignores options['reset_mask']: resetting one environment changed another. {advice}")


def _follows_seeds(copies: Copies) -> bool:
    """In the first copy and then in the last."""
    copies.reset(dict.fromkeys(range(copies.size), 1))
    first = _seen(copies, 0)
    copies.step(_actions(copies, 0.5))
    copies.reset({copies.size - 1: 1})
    return _equal(first, _seen(copies, copies.size - 1))


def _actions(copies: Copies, value: float) -> np.ndarray:
    """So far from the middle of the Box to its upper end. An end that it lacks is taken to be 2 from the other."""
    box = copies.action_space
    low = np.where(box.bounded_below, box.low, np.where(box.bounded_above, box.high - 2, -1)).astype(box.dtype)
    high = np.where(box.bounded_above, box.high, low + 2).astype(box.dtype)
    return rescaled(np.full((copies.size, low.size), value), gym.spaces.Box(low, high, dtype=box.dtype))


def _seen(copies: Copies, copy: int) -> list[np.ndarray]:
    """The vectors of one copy, or its pictures if it has nothing else: renderers need not repeat themselves."""
    arrays = [to_numpy(array[[copy]]) for array in copies.observation.values()]
    numbers = [array.astype(np.float64) for array in arrays if array.dtype.kind in "biuf"]
    return [array for array in numbers if array.ndim <= 2] or numbers


def _equal(these: list[np.ndarray], those: list[np.ndarray]) -> bool:
    return all(np.allclose(one, other, atol=1e-5, equal_nan=True) for one, other in zip(these, those))
