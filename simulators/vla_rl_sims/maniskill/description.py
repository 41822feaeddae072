"""Works out the spec of a ManiSkill task from one scene. The action's meaning is read from the robot's controllers."""

from __future__ import annotations

import importlib.metadata
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from mani_skill.agents import controllers

from vla_rl.contracts import ActionSpec, EnvSpec, InputError, Task, to_numpy
from vla_rl_sims.maniskill.batch import PANDAS, cameras_by_role, read_state
from vla_rl_sims.maniskill.instructions import INSTRUCTIONS, require_instruction, task_instructions
from vla_rl_sims.maniskill.simulation import ManiSkillSimulation
from vla_rl_sims.maniskill.vulkan import Vulkan
from vla_rl_sims.mapping import leaves, unknown_action

if TYPE_CHECKING:
    from vla_rl_sims.maniskill.config import ManiSkillConfig

_BASE_FRAMES = ("root_translation", "root_translation:root_aligned_body_rotation")


def describe(config: ManiSkillConfig, simulation: ManiSkillSimulation, vulkan: Vulkan) -> EnvSpec:
    """Return the spec of the task in `simulation`, which has one scene. Refuses a task that cannot be used."""
    env, name = simulation.env, simulation.entry.uid
    if not hasattr(env.agent, "robot"):
        raise InputError(f"{name} has several robots or none. Choose a task with one.")
    if "success" not in simulation.info:
        raise InputError(f"{name} defines no success, which runs report. Return 'success' from its evaluate().")
    standard = simulation.entry.max_episode_steps
    if (limit := config.max_steps or standard) is None:
        raise InputError(f"{name} is registered without max_episode_steps. Set sim.max_steps.")
    sensors = {role: env.scene.sensors[camera].config for role, camera in cameras_by_role(simulation).items()}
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
        action=describe_action(env),
        protocol=protocol,
        caveats=tuple(caveats),
        state_frame="world",
    )


def _check_reward(simulation: ManiSkillSimulation) -> None:
    """Take one step, to refuse a reward that reads the observation, which is left empty so that no step draws."""
    try:
        simulation.step(np.zeros((1, *simulation.env.single_action_space.shape), np.float32))
    except KeyError as error:
        raise InputError(
            f"The reward of {simulation.entry.uid} looks for {error}, which is missing. Its `obs` is empty here, so "
            "compute it from the scene and from `info`."
        ) from error


def _follows_seeds(simulation: ManiSkillSimulation) -> bool:
    starts = []
    for _ in range(2):
        simulation.reset({0: 1})
        arrays = [*leaves(simulation.env.get_state_dict()).values(), *read_state(simulation).values()]
        starts.append([to_numpy(array).copy() for array in arrays])
    return all(np.allclose(one, other, atol=1e-4) for one, other in zip(*starts, strict=False))


def _instruction(simulation: ManiSkillSimulation) -> str:
    env, name = simulation.env, simulation.entry.uid
    if own := task_instructions(env, [0]):
        for seed in range(3):  # most changes then show before any weights load
            simulation.reset({0: seed})
            require_instruction(env, own[0], [0])
        return own[0]
    if name not in INSTRUCTIONS:
        raise InputError(f"{name} has no instruction. Set sim.instruction='...', or define get_language_instruction().")
    return INSTRUCTIONS[name]


def describe_action(env: Any) -> ActionSpec:
    """Return the action of ManiSkill's `env`, with as much of its meaning as the controllers state."""
    space, agent = env.single_action_space, env.agent
    spec = unknown_action(space.shape[0], env.control_freq).within(space.low, space.high)
    if agent.uid in PANDAS:
        spec = replace(spec, gripper_close=-1.0, gripper_open=1.0)
    parts = getattr(agent.controller, "controllers", {"arm": agent.controller})
    arm, *rest = parts.values()
    if sum(part.single_action_space.shape[0] for part in rest) > 1:  # more than an arm and a gripper
        return spec
    return replace(spec, **_arm_meaning(arm))


def _arm_meaning(arm: Any) -> dict[str, Any]:
    """Return the fields of `ActionSpec` that the controller `arm` determines."""
    config = arm.config
    if not getattr(config, "normalize_action", False):
        plain = type(arm) is controllers.PDJointPosController and not config.use_delta
        return {"space": "joint", "frame": "base", "mode": "absolute", "radians_per_unit": 1.0} if plain else {}
    if type(arm) is controllers.PDJointVelController:
        scale = _scale(config.lower, config.upper)
        return {"space": "joint", "frame": "base", "mode": "velocity", "radians_per_unit": scale}
    if not getattr(config, "use_delta", False):
        return {}
    mode = "target_delta" if config.use_target else "delta"  # from the last target, or from the present pose
    if type(arm) is controllers.PDJointPosController:
        return {"space": "joint", "frame": "base", "mode": mode, "radians_per_unit": _scale(config.lower, config.upper)}
    if not isinstance(arm, controllers.PDEEPosController):
        return {}
    meaning = {
        "space": "cartesian",
        "frame": "base" if config.frame in _BASE_FRAMES else "other",
        "mode": mode,
        "metres_per_unit": _scale(config.pos_lower, config.pos_upper),
    }
    if isinstance(arm, controllers.PDEEPoseController):
        # The controller multiplies a rotation by its lower bound, so a positive action turns the negative way.
        meaning |= {"rotation": "euler_xyz", "radians_per_unit": -_scale(config.rot_lower, -np.array(config.rot_lower))}
    return meaning


def _scale(lower: Any, upper: Any) -> float:
    """Return what an action of 1 stands for, or 0 if that differs among the coordinates or between the signs."""
    ends = np.concatenate([-np.ravel(lower), np.ravel(upper)])
    return float(ends[0]) if np.all(ends == ends[0]) else 0.0
