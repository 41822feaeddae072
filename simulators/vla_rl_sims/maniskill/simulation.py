"""A ManiSkill 3.0.1 task that draws only when asked and seeds each sub-scene by itself.

Only this module touches ManiSkill's private attributes. ManiSkill's own `reset` and `step` still run, but left alone
they would draw every camera, draw the starts of all sub-scenes in `env_idx` from one seed, and reset the controllers of
every sub-scene, whatever `env_idx` says.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch

from vla_rl.contracts import InputError, unknown
from vla_rl_sims.devices import without_tf32
from vla_rl_sims.imports import import_named
from vla_rl_sims.maniskill.instructions import INSTRUCTIONS
from vla_rl_sims.maniskill.isolation import IsolatedGenerators, changing_only

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Vulkan, which has been checked already
    from mani_skill import ASSET_DIR, logger
    from mani_skill.agents.registration import REGISTERED_AGENTS
    from mani_skill.utils import assets, download_asset
    from mani_skill.utils.registration import REGISTERED_ENVS


class ManiSkillSimulation:
    """`size` sub-scenes of one registered task, on `device` (cpu or cuda:N). `env` is ManiSkill's own object."""

    def __init__(self, entry: Any, size: int, device: str, arguments: dict[str, Any], reward_mode: str | None) -> None:
        self.entry, self.size = entry, size
        self.rewards: torch.Tensor | None = None  # [size] of the latest step, if `reward_mode` asks for them
        self._gives_rewards = reward_mode is not None
        modes = {"obs_mode": _observation_mode(entry), "reward_mode": _reward_mode(entry, reward_mode)}
        self.settles = False  # whether the task runs physics, and so moves every sub-scene, while it resets
        self._seeds: dict[int, int] = {}
        initialise = self._initialise

        class Task(entry.cls):
            def get_obs(self, info: Any = None, unflattened: bool = False) -> dict[str, Any]:
                return {}

            def _initialize_episode(self, env_idx: torch.Tensor, options: dict[str, Any]) -> None:
                initialise(self, lambda indices: super(Task, self)._initialize_episode(indices, options), env_idx)

        if device != "cpu":
            _enable_gpu_physics()
        fixed = {"num_envs": size, "sim_backend": f"physx_{device}", "render_backend": f"sapien_{device}"}
        self._generators = IsolatedGenerators(torch.device(device))
        with refusing_bad_settings(entry.uid, arguments), self._generators, without_tf32():
            self.env = Task(**copy.deepcopy(entry.default_kwargs | arguments), **fixed, **modes)
            self.info = self.env.get_info()
        # The default is for `size`, so only a single scene tells whether the task wants new objects in each episode.
        self.varies_objects = self.env.reconfiguration_freq != 0
        # Physics during a reset would otherwise follow the last episode's drive targets.
        self._rebuilds = (self.varies_objects or self.settles) and device == "cpu"
        self.env.reconfiguration_freq = 0

    def reset(self, seeds: Mapping[int, int]) -> None:
        """Start each sub-scene of `seeds` as a single scene would start from that seed. The others do not change."""
        env = self.env
        with self._generators, without_tf32():
            if self._rebuilds:
                self._generators.seed(seeds[0])
                self.info = env.reset(seed=seeds[0], options={"reconfigure": True})[1]
                return
            others = torch.tensor([slot for slot in range(self.size) if slot not in seeds], device=env.device).long()
            targets = _rows(env.agent.get_controller_state(), others)
            bodies = _rows(env.scene.get_sim_state(), others) if self.settles and len(others) else None
            self._seeds = dict(sorted(seeds.items()))
            self.info = env.reset(options={"env_idx": torch.tensor(list(self._seeds), device=env.device)})[1]
            if bodies is not None:
                env.set_state_dict(bodies, others)
            _put_rows(env.agent.get_controller_state(), others, targets)

    def step(self, actions: np.ndarray) -> None:
        with self._generators, without_tf32():
            _, rewards, _, _, self.info = self.env.step(torch.tensor(actions, device=self.env.device))
        if self._gives_rewards:
            self.rewards = torch.as_tensor(rewards).float().reshape(-1)

    def draw(self) -> dict[str, torch.Tensor]:
        """Return uint8 `[size, H, W, 3]` by camera name, in buffers that the next call overwrites."""
        with self._generators, without_tf32():
            return {name: textures["rgb"] for name, textures in self.env._get_obs_sensor_data().items()}

    def extras(self) -> dict[str, Any]:
        """Return what the task adds to its visual observations, such as a goal's position."""
        with self._generators, without_tf32():
            return self.env._get_obs_extra(self.info)

    def hidden(self) -> list[str]:
        """Return the names of the objects that the cameras do not show."""
        return [actor.name for actor in self.env._hidden_objects]

    def close(self) -> None:
        if hasattr(self, "env"):
            self.env.close()
            del self.env  # the task's own attributes still hold the scene, and so its memory on the GPU
            gc.collect()

    def _initialise(self, env: Any, initialise_task: Callable[[torch.Tensor], None], env_idx: torch.Tensor) -> None:
        if not self._seeds:  # ManiSkill has seeded this reset itself
            with mock.patch.object(env.scene, "step", wraps=env.scene.step) as step:
                initialise_task(env_idx)
            self.settles = step.called
            return
        # `env_idx` lists them in order, on the device, so no slot's turn needs a copy to it.
        slots = list(self._seeds)
        env._episode_seed[slots] = list(self._seeds.values())
        for slot, seed in self._seeds.items():
            env._batched_episode_rng.rngs[slot].seed(seed)  # far faster than making a new one
        # A task draws `(len(env_idx), ...)` from one stream, so among others a slot would get other numbers.
        count = len(slots) if self.settles else 1
        for first in range(0, len(slots), count):
            group, indices = slots[first : first + count], env_idx[first : first + count]
            env._episode_rng = env._batched_episode_rng.rngs[group[0]]
            self._generators.seed(self._seeds[group[0]])
            env.scene._reset_mask = torch.zeros_like(env.scene._reset_mask).index_fill_(0, indices, True)
            with changing_only(env, group, self.size):
                initialise_task(indices)


def find_task(suite: str) -> Any:
    """Return ManiSkill's registry entry for `ID` or `MODULE:ID`. Refuses a task whose assets are missing."""
    module, _, name = suite.rpartition(":")
    if module:
        import_named(module, suite)
    if name not in REGISTERED_ENVS:
        error = unknown("ManiSkill task", name, dict.fromkeys([*INSTRUCTIONS, *REGISTERED_ENVS]))
        raise InputError(f"{error} For a task of your own, write sim.suite=MODULE:ID.")
    needed = assets.expand_data_group_into_individual_data_source_ids(name)
    if not all(map(assets.is_data_source_downloaded, needed)):
        raise _not_downloaded(name)
    return REGISTERED_ENVS[name]


@contextlib.contextmanager
def refusing_bad_settings(task: str, arguments: dict[str, Any]) -> Iterator[None]:
    """While a task is built, turn download prompts and errors that the settings can cause into an `InputError`."""
    robot = arguments.get("robot_uids")
    if robot is not None and robot not in REGISTERED_AGENTS:
        raise unknown("sim.robot", robot, sorted(REGISTERED_AGENTS))

    def refuse(question: str) -> NoReturn:
        found = re.match(r"Robot (\S+)", question)
        raise _not_downloaded(found[1] if found else task)

    try:
        with (
            mock.patch.object(download_asset, "prompt_yes_no", refuse),
            mock.patch.object(
                logger, "disabled", True
            ),  # advice to the authors of ManiSkill's tasks, once for each slot
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield
    except FileNotFoundError as error:
        raise InputError(
            f"{task} lacks a file: {error}. `{_download_command()}` lists the assets that ManiSkill can download."
        ) from error
    except Exception as error:
        if modes := re.search(r"not in supported modes: (.*)", str(error)):
            raise unknown("sim.control_mode", arguments["control_mode"], re.findall(r"\w+", modes[1])) from error
        if "ErrorIncompatibleDriver" in str(error):  # though a trial has opened it in a new process
            raise InputError(
                "The Vulkan driver cannot load beside the graphics libraries that this process already uses, such as "
                "the OpenGL of LIBERO. Use sim=maniskill from another Python process."
            ) from error
        given = sorted(arguments.keys() - {"control_mode"})
        if isinstance(error, InputError) or not given:
            raise
        raise InputError(
            f"{task} could not be built with {', '.join(given)}: {type(error).__name__}: {error}. "
            "Check sim.kwargs and sim.robot."
        ) from error


def _observation_mode(entry: Any) -> str:
    """Return the cheapest `obs_mode` that gives RGB frames."""
    offered = ["rgb" if mode == "any_textures" else mode for mode in entry.cls.SUPPORTED_OBS_MODES]
    if not (visual := [mode for mode in offered if "rgb" in mode]):
        raise InputError(f"{entry.uid} cannot draw RGB frames. Add 'rgb' to its SUPPORTED_OBS_MODES.")
    return min(visual, key=len)


def _reward_mode(entry: Any, setting: str | None) -> str:
    """Return ManiSkill's `reward_mode` for `sim.reward_mode`. Refuses a reward that the task lacks."""
    from mani_skill.envs.sapien_env import BaseEnv

    listed = entry.cls.SUPPORTED_REWARD_MODES
    if setting is None:
        return "none" if "none" in listed else listed[0]
    # A task lists every mode unless it says otherwise, also the dense ones whose methods it has not written.
    methods = {mode: f"compute_{mode}_reward" for mode in ("normalized_dense", "dense") if mode in listed}
    offered = [mode for mode, name in methods.items() if getattr(entry.cls, name) is not getattr(BaseEnv, name)]
    if setting == "auto" and offered:
        return offered[0]
    if "sparse" in listed:
        offered.append("sparse")
    if setting not in offered:
        other = f", or set sim.reward_mode to one that it has: {', '.join(offered)}" if offered else ""
        raise InputError(
            f"{entry.uid} has no {'dense' if setting == 'auto' else setting} reward. Leave out reward=env and "
            f"sim.reward_mode to learn from success{other}."
        )
    return setting


def _enable_gpu_physics() -> None:
    import sapien

    try:
        sapien.physx.enable_gpu()
    except Exception as error:
        raise InputError(
            f"PhysX could not start on the GPU: {error}. SAPIEN downloads that library to ~/.sapien/physx: run "
            "`vla-rl setup sim=maniskill` with a network. It also needs libcuda.so, and a process in which no CPU "
            "scene came first. Or set sim.device=cpu."
        ) from error


def _rows(tree: Any, rows: torch.Tensor) -> Any:
    return {name: _rows(part, rows) for name, part in tree.items()} if isinstance(tree, dict) else tree[rows]


def _put_rows(tree: Any, rows: torch.Tensor, values: Any) -> None:
    """Write `values` into `rows` of `tree` in place, which works because a controller's state is not a copy."""
    if isinstance(tree, dict):
        for name, part in tree.items():
            _put_rows(part, rows, values[name])
    else:
        tree[rows] = values


def _not_downloaded(name: str) -> InputError:
    return InputError(f"The assets of {name} are not in {ASSET_DIR}. Run `{_download_command()} {name}`.")


def _download_command() -> str:
    return f"{sys.executable} -m mani_skill.utils.download_asset"
