"""ManiSkill's sub-scenes as slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from vla_rl.contracts import Array, Episode, Verdict, WorldBatch
from vla_rl_sims.maniskill.instructions import require_instruction
from vla_rl_sims.maniskill.simulation import ManiSkillSimulation
from vla_rl_sims.mapping import camera_roles, leaves, to_xyzw

PANDAS = ("panda", "panda_wristcam")


class ManiSkillBatch(WorldBatch):
    film_every = 2  # drawing one slot draws them all

    def __init__(self, simulation: ManiSkillSimulation, instruction: str | None) -> None:
        """`instruction` is the one that the task must give in every episode. None: `sim.instruction` replaces it."""
        self.simulation, self._cameras, self._instruction = simulation, cameras_by_role(simulation), instruction
        self._observed: tuple[dict[str, torch.Tensor], dict[str, np.ndarray]] | None = None
        if simulation.size > 1:
            simulation.draw()  # allocates the cameras' buffers, which may not fit, before any weights load

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        self._observed = None
        self.simulation.reset({slot: episodes[row].start_seed % 2**32 for row, slot in enumerate(slots)})
        if self._instruction is not None:
            require_instruction(self.simulation.env, self._instruction, slots)

    def act(self, actions: np.ndarray, running: np.ndarray) -> Array:
        self._observed = None
        self.simulation.step(actions)
        info = self.simulation.info
        verdicts = torch.as_tensor(info["success"]).bool().reshape(-1) * int(Verdict.SUCCESS)
        if "fail" in info:  # a step with both is a failure, since ManiSkill's sparse reward is then 0
            verdicts[torch.as_tensor(info["fail"]).bool().reshape(-1)] = int(Verdict.FAILURE)
        return verdicts

    def rewards(self) -> Array | None:
        return self.simulation.rewards

    def observe(self, slots: Sequence[int]) -> tuple[Mapping[str, Array], Mapping[str, Array]]:
        if self._observed is None:
            self._observed = self.simulation.draw() if self._cameras else {}, read_state(self.simulation)
        (frames, state), rows = self._observed, list(slots)  # indexing by a list copies
        images = {role: frames[name][rows] for role, name in self._cameras.items()}
        return images, {name: values[rows] for name, values in state.items()}

    def close(self) -> None:
        self._observed = None
        self.simulation.close()


def cameras_by_role(simulation: ManiSkillSimulation) -> dict[str, str]:
    """Return the name of ManiSkill's camera for each role."""
    return camera_roles(list(simulation.env.scene.sensors))


def read_state(simulation: ManiSkillSimulation) -> dict[str, np.ndarray]:
    """Return float32 `[size, n]` by field, named as in imported demonstrations. Poses are in the world's frame."""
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
