"""The meaning of an action, read from the robot's controllers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from mani_skill.agents import controllers

from vla_rl.contracts import ActionSpec
from vla_rl_sims.maniskill.observations import PANDAS
from vla_rl_sims.mapping import unknown_action

_BASE_FRAMES = ("root_translation", "root_translation:root_aligned_body_rotation")


def action_spec(env: Any) -> ActionSpec:
    space, agent = env.single_action_space, env.agent
    spec = unknown_action(space.shape[0], env.control_freq).within(space.low, space.high)
    if agent.uid in PANDAS:
        spec = replace(spec, gripper_close=-1.0, gripper_open=1.0)
    parts = getattr(agent.controller, "controllers", {"arm": agent.controller})
    arm, *rest = parts.values()
    if sum(part.single_action_space.shape[0] for part in rest) > 1:  # more than an arm and a gripper
        return spec
    return replace(spec, **_meaning(arm))


def _meaning(arm: Any) -> dict[str, Any]:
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
    """What an action of 1 means, or 0 where no one number says it for every coordinate and both signs."""
    ends = np.concatenate([-np.ravel(lower), np.ravel(upper)])
    return float(ends[0]) if np.all(ends == ends[0]) else 0.0
