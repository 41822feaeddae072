"""The spec of a task, from a single scene of it."""

from __future__ import annotations

import importlib.metadata
import json
from typing import TYPE_CHECKING

import numpy as np

from vla_rl.contracts import EnvSpec, InputError, Task, to_numpy
from vla_rl_sims.maniskill.actions import action_spec
from vla_rl_sims.maniskill.instructions import INSTRUCTIONS, own_words, refuse_other_words
from vla_rl_sims.maniskill.internals import Simulation
from vla_rl_sims.maniskill.observations import camera_roles, read_state
from vla_rl_sims.maniskill.vulkan import Vulkan
from vla_rl_sims.mapping import leaves

if TYPE_CHECKING:
    from vla_rl_sims.maniskill.config import ManiSkillConfig


def describe(config: ManiSkillConfig, simulation: Simulation, vulkan: Vulkan) -> EnvSpec:
    env, name = simulation.env, simulation.entry.uid
    if not hasattr(env.agent, "robot"):
        raise InputError(f"{name} has several robots or none. Choose a task with one.")
    if "success" not in simulation.info:
        raise InputError(f"{name} defines no success, which runs report. Return 'success' from its evaluate().")
    standard = simulation.entry.max_episode_steps
    if (limit := config.max_steps or standard) is None:
        raise InputError(f"{name} is registered without max_episode_steps. Set sim.max_steps.")
    sensors = {role: env.scene.sensors[camera].config for role, camera in camera_roles(simulation).items()}
    state = {field: values.shape[1] for field, values in read_state(simulation).items()}
    protocol = {
        "name": "ManiSkill, first success",
        "step_limit": str(limit),
        "mani_skill": importlib.metadata.version("mani-skill"),
        "physics": env.backend.sim_backend,
        "renderer": vulkan.name,
        "robot": env.agent.uid,
        "control_mode": env.control_mode,
        "image_size": ", ".join(f"{sensor.height}x{sensor.width}" for sensor in sensors.values()),
    }
    if config.kwargs:
        protocol["kwargs"] = json.dumps(config.kwargs, sort_keys=True, default=str)
    if abs(float(env.agent.robot.pose.q[0, 0])) < 0.999:
        protocol["robot_base"] = "turned against the world, in whose frame the state is"

    caveats = []
    if env.gpu_sim_enabled and (simulation.varies_objects or simulation.settles):
        protocol["start_states"] = "tied to the slot" if simulation.varies_objects else "drawn for several at once"
        caveats.append(
            f"On a GPU, the start states of {name} are {protocol['start_states']}, so an episode's start does not "
            "follow from its identity alone: splits are not held out, and GRPO's groups do not share a start."
        )
    elif not _follows_seeds(simulation):
        protocol["start_states"] = "not seeded"
        caveats.append(
            f"{name} starts otherwise when it is given the same seed again, so splits are not held out, GRPO's groups "
            "do not share a start, and runs do not repeat. Draw its starts with torch or its _batched_episode_rng."
        )
    if config.robot is not None and env.SUPPORTED_ROBOTS and config.robot not in env.SUPPORTED_ROBOTS:
        caveats.append(f"{name} was not written for the robot {config.robot}. Check its pose in a video.")
    if standard not in (None, limit):
        caveats.append(f"Episodes stop after {limit} actions, not ManiSkill's {standard}.")
    if hidden := simulation.hidden():
        caveats.append(
            f"{name} hides {', '.join(hidden)} from the cameras. A policy must read it from the state "
            f"({', '.join(state)}), or guess."
        )
    if vulkan.software:
        caveats.append("ManiSkill's frames are drawn in software, which is slow.")
    if config.reward_mode is not None:
        _check_reward(simulation)
    return EnvSpec(
        simulator="maniskill",
        suite=name,
        tasks=config.choose_tasks([Task(0, name, config.instruction or _instruction(simulation), limit)]),
        cameras={role: (sensor.height, sensor.width) for role, sensor in sensors.items()},
        state=state,
        action=action_spec(env),
        protocol=protocol,
        caveats=tuple(caveats),
        state_frame="world",
    )


def _check_reward(simulation: Simulation) -> None:
    """Take one step, to refuse a reward that reads the observation, which is left empty so that no step draws."""
    try:
        simulation.step(np.zeros((1, *simulation.env.single_action_space.shape), np.float32))
    except KeyError as error:
        raise InputError(
            f"The reward of {simulation.entry.uid} looks for {error}, which is missing. Its `obs` is empty here, so "
            "compute it from the scene and from `info`."
        ) from error


def _follows_seeds(simulation: Simulation) -> bool:
    starts = []
    for _ in range(2):
        simulation.reset({0: 1})
        arrays = [*leaves(simulation.env.get_state_dict()).values(), *read_state(simulation).values()]
        starts.append([to_numpy(array).copy() for array in arrays])
    return all(np.allclose(one, other, atol=1e-4) for one, other in zip(*starts, strict=False))


def _instruction(simulation: Simulation) -> str:
    env, name = simulation.env, simulation.entry.uid
    if own := own_words(env, [0]):
        for seed in range(3):  # most changes then show before any weights load
            simulation.reset({0: seed})
            refuse_other_words(env, own[0], [0])
        return own[0]
    if name not in INSTRUCTIONS:
        raise InputError(f"{name} has no instruction. Set sim.instruction='...', or define get_language_instruction().")
    return INSTRUCTIONS[name]
