"""`load_policy` and `make_env`: playing one episode at a time from Python.

An observation is the dict that `vla-rl serve` takes, so openpi's websocket client can stand in for the policy.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vla_rl.commands.eval import refuse_sampler_keys
from vla_rl.commands.keywords import to_arguments
from vla_rl.config.arguments import as_argument, by_key
from vla_rl.config.settings import load_settings
from vla_rl.contracts import SPLITS, Env, EnvSpec, InputError, Observation, SimConfig, require, unknown
from vla_rl.distributed.device import choose_device
from vla_rl.envs.config import HostedConfig
from vla_rl.policy import TRAINED_IN, Agent, Memory, Model, PolicyConfig, find_folder
from vla_rl.policy.trained_in import default_sim, read_trained_in
from vla_rl.rewards.config import RewardConfig
from vla_rl.rollout.play import begin_history, extend_history
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.serving.messages import Inputs, resized


@dataclass(kw_only=True)
class _EnvSettings:
    joins_suites = True  # sim.suite may be a list

    sim: SimConfig
    reward: RewardConfig
    seed: int = 0
    device: str = "auto"


@dataclass(kw_only=True)
class _PolicySettings(_EnvSettings):
    policy: PolicyConfig
    sampler: SamplerConfig


@dataclass(kw_only=True)
class _PolicyInSimSettings(_PolicySettings):
    """As in `eval`, the simulator defaults to the one that the policy was trained in."""

    @classmethod
    def default_sim(cls, policy_path: str) -> dict[str, Any] | None:
        return default_sim(policy_path)


class LoadedPolicy:
    """A policy that answers one observation at a time, and keeps its episode's noise and memory between calls.

    Attributes:
        model: the torch module that `policy.path` holds.
        agent: `model` with its sampler, which acts on batches.
        spec: the environment that it was loaded for.
        arguments: the `key=value` arguments that it was loaded with.
    """

    def __init__(self, model: Model, agent: Agent, spec: EnvSpec, arguments: Sequence[str]) -> None:
        self.model, self.agent, self.spec, self.arguments = model, agent, spec, tuple(arguments)
        self._needed = Inputs.of(agent, spec)
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Begin an episode, whose noise follows from `seed`. An observation from `env.reset` does this by itself."""
        self._memory = Memory(np.random.default_rng(seed))

    def infer(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return `{"actions": [chunk, D]}`, in the environment's units. `SingleEnv` describes `observation`."""
        # An agent may read more than its conventions declare, so it gets all that the observation has, as in `eval`.
        cameras = {role: size for role, size in self.spec.cameras.items() if f"images/{role}" in observation}
        state = {name: size for name, size in self.spec.state.items() if f"state/{name}" in observation}
        inputs = Inputs({**cameras, **self._needed.cameras}, {**state, **self._needed.state}, self.agent.history)
        batch = inputs.read(observation, self._fit, state_as_sent=True)
        if observation.get("reset"):
            self.reset(observation.get("seed"))
        return {"actions": self.agent.act(batch, [self._memory])[0]}

    def _fit(self, role: str, frames: np.ndarray) -> np.ndarray:
        return frames if self.model.resizes_frames else resized(frames, self.spec.cameras[role])


class SingleEnv:
    """One episode at a time, with Gymnasium's `reset` and `step`. `step` takes a whole chunk of actions.

    An observation holds uint8 `[H, W, 3]` under `images/ROLE`, vectors under `state/FIELD`, and the `prompt`. With a
    `history` above 1, each array has time as a further first axis. `reset` is true in an episode's first observation,
    whose `seed` gives the policy the noise that it has in `eval`.

    Attributes:
        spec: the tasks, cameras, state fields and actions.
        batched: the `Env` beneath, of which this uses slot 0.
    """

    def __init__(self, batched: Env, history: int, seed: int, resources: ExitStack) -> None:
        self.batched, self.spec = batched, batched.spec
        self._inputs = Inputs(self.spec.cameras, self.spec.state, history)
        self._seed, self._resources = seed, resources
        self._next_index: Counter[tuple[int, str]] = Counter()
        self._observation: Observation | None = None  # None between episodes

    def reset(
        self, *, task: int | None = None, index: int | None = None, split: str = "test"
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Start an episode, and return its first observation and `info`.

        Args:
            task: the `index` of one of `spec.tasks`. None: the first.
            index: which start state. None: the one after the last that was played in this task and split.
            split: "train", "val" or "test".
        """
        tasks = {each.index: each for each in self.spec.tasks}
        task = self.spec.tasks[0].index if task is None else task
        if task not in tasks:
            raise unknown("task", task, map(str, tasks))
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        index = self._next_index[task, split] if index is None else index
        require(isinstance(index, int | np.integer) and index >= 0, "index", index, "a whole number, 0 or more")
        if split == "test" and (states := tasks[task].test_states) is not None:
            require(index < states, "index", index, f"below {states}, the number of this task's test start states")

        self._episode, self._steps = self.spec.episode(int(task), split, int(index)), 0
        self._next_index[task, split] = index + 1
        self._observation = begin_history(self.batched.reset([0], [self._episode]), self._inputs.history)
        start = {"reset": True, "seed": self._episode.noise_seed(self._seed)}
        return self._inputs.write(self._observation.on_host(), 0) | start, self._info(success=False)

    def step(self, actions: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Execute a chunk `[C, D]` or one action `[D]`, stopping where the episode ends.

        Returns:
            The observation after the last executed action, the sum of the rewards, `terminated`, `truncated`, and
            `info`, which holds `success`, the `episode`, and its `steps` so far.
        """
        if self._observation is None:
            raise InputError("No episode is running. Call `reset` first.")
        size = self.spec.action.size
        chunk = np.atleast_2d(actions)
        if chunk.dtype.kind not in "iuf" or chunk.shape[1:] != (size,) or not len(chunk):
            raise InputError(
                f"The actions are {chunk.dtype} {list(np.shape(actions))}, but they must be numbers, [C, {size}] or "
                f'[{size}]. A policy\'s are policy.infer(observation)["actions"].'
            )
        step = self.batched.step([0], chunk[None], self._inputs.history)
        observation = extend_history(self._observation, step)
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        self._observation = None if terminated or truncated else observation
        self._steps += int(step.steps[0])
        diverged = step.diverged is not None and bool(step.diverged[0])
        info = self._info(success=bool(step.success[0]) and not diverged)
        reward = float(step.rewards[0].sum())
        return self._inputs.write(observation.on_host(), 0), reward, terminated, truncated, info

    def close(self) -> None:
        """Stop the simulator and its worker processes."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _info(self, success: bool) -> dict[str, Any]:
        return {"episode": self._episode, "steps": self._steps, "success": success}


def load_policy(path: str | os.PathLike[str] | None = None, *arguments: str, **settings: Any) -> LoadedPolicy:
    """Load a policy as `eval` would. No environment is opened.

    Args:
        path: a `policy.path`. None: the default checkpoint of the `policy` that `settings` choose.
        arguments, settings: `policy`, `sampler`, `sim`, `device` and `recipe`, as a command takes them. Without `sim`
            or `recipe`, it is loaded for the environment that it was trained in. `reward` and `seed` are kept for
            `make_env`.
    """
    given = to_arguments(arguments, settings)
    if path is not None:
        given.append(as_argument("policy.path", os.fspath(path)))
    names_sim = any(key.partition(".")[0] in ("sim", "recipe") for key in by_key(given))
    config = load_settings(_PolicyInSimSettings if names_sim else _PolicySettings, given)
    device = choose_device(config.device)
    trained_in = None
    if config.policy.path is not None and not names_sim:  # it then loads without its simulator or robot
        trained_in = read_trained_in(find_folder(config.policy.path, files=[TRAINED_IN]))
    spec = trained_in or config.sim.spec()
    model = config.policy.load(spec, device)
    refuse_sampler_keys(given, model)
    Display().note(*model.caveats)
    return LoadedPolicy(model, deploy(model, config.sampler), spec, given)


def make_env(*arguments: LoadedPolicy | str, history: int | None = None, **settings: Any) -> SingleEnv:
    """Open a simulator, with one slot unless `sim.slots` is given. The caller closes it.

    Args:
        arguments, settings: `sim`, `reward`, `seed`, `device` and `recipe`, as a command takes them. If the first
            argument is a result of `load_policy`, they default to that policy's.
        history: how many moments an observation holds. None: as many as the policy sees, or else 1.
    """
    policy = arguments[0] if arguments and isinstance(arguments[0], LoadedPolicy) else None
    strings: Sequence[Any] = arguments if policy is None else (*policy.arguments, *arguments[1:])
    given = to_arguments(strings, settings)
    if policy is not None and (late := _model_arguments(given) - _model_arguments(policy.arguments)):
        raise InputError(f"{min(late)} would have no effect, since the policy is loaded. Give it to `load_policy`.")
    config = load_settings(_EnvSettings if policy is None else _PolicyInSimSettings, given)
    if history is None:
        history = 1 if policy is None else policy.agent.history
    require(isinstance(history, int) and history >= 1, "history", history, "a whole number, 1 or more")

    device = choose_device(config.device)  # first, so that the simulator takes the same GPU
    sim = config.sim.with_rewards() if config.reward.uses_env_rewards else config.sim
    if isinstance(sim, HostedConfig) and "sim.slots" not in by_key(given):
        sim = sim.with_sizes(slots=1)
    if policy is not None:
        _require_loaded_for(policy.spec, sim.spec())
    with ExitStack() as resources:
        env = resources.enter_context(sim.open())
        env = config.reward.with_rewards(config.reward.with_detector(env, device), device, lambda: None)
        Display().note(*env.spec.caveats)
        return SingleEnv(env, history, config.seed, resources.pop_all())


def _model_arguments(arguments: Sequence[str]) -> set[str]:
    return {each for each in arguments if each.startswith(("policy", "sampler"))}


def _require_loaded_for(loaded: EnvSpec, spec: EnvSpec) -> None:
    """Loading fits a policy's conversions, statistics and text length to an environment, so another may not do."""
    instructions = {task.instruction for task in loaded.tasks}
    differs = {
        "another suite": spec.suite != loaded.suite,
        "other instructions": any(task.instruction not in instructions for task in spec.tasks),
        "other cameras or state": (spec.cameras, spec.state) != (loaded.cameras, loaded.state),
        "other actions": bool(spec.action.differences(loaded.action)),
    }
    for difference, found in differs.items():
        if found:
            raise InputError(
                f"The policy was loaded for {loaded.simulator}/{loaded.suite}, and {spec.simulator}/{spec.suite} has "
                f"{difference}. Give these `sim` settings to `load_policy`, and then call `make_env(policy)`."
            )
