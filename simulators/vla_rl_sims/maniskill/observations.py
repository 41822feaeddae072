"""Camera roles and state fields of a ManiSkill task, as ManiSkill's demonstration files are read too."""

from __future__ import annotations

import numpy as np
import torch

from vla_rl_sims.maniskill.internals import Simulation
from vla_rl_sims.mapping import camera_roles as roles_by_name
from vla_rl_sims.mapping import leaves, to_xyzw

PANDAS = ("panda", "panda_wristcam")


def camera_roles(simulation: Simulation) -> dict[str, str]:
    """ManiSkill's camera for each role."""
    return roles_by_name(list(simulation.env.scene.sensors))


def read_state(simulation: Simulation) -> dict[str, np.ndarray]:
    """float32 `[size, n]` by field. The tool's pose is in the world's frame."""
    agent = simulation.env.agent
    state: dict[str, torch.Tensor] = {}
    tool = agent.tcp.pose if hasattr(agent, "tcp") else getattr(agent, "tcp_pose", None)
    if tool is not None:
        state |= {"eef_pos": tool.p, "eef_quat": to_xyzw(tool.q)}
    joints = agent.robot.get_qpos()
    if agent.uid in PANDAS:
        state |= {"finger_pos": torch.stack([joints[:, 7], -joints[:, 8]], dim=1), "joint_pos": joints[:, :7]}
    else:
        state["joint_pos"] = joints
    for name, values in leaves(simulation.extras()).items():
        # Not flags, such as a grasp: they rest on contacts, which outlive a reset.
        if name != "tcp_pose" and values.is_floating_point():
            state.setdefault(name, values)
    return {name: values.reshape(simulation.size, -1).float().cpu().numpy() for name, values in state.items()}
