"""The `sim=maniskill` settings."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from vla_rl.contracts import MAX_PIXELS, EnvSpec, Footprint, InputError, WorldBatch, WorldBatchConfig, bounded
from vla_rl.envs import SideEnvironment
from vla_rl_sims.devices import GIB, MIB, BatchMemory, check_device, torch_device
from vla_rl_sims.maniskill.vulkan import Vulkan, install_lavapipe, requested_drivers, working_vulkan

if TYPE_CHECKING:
    from vla_rl_sims.maniskill.simulation import ManiSkillSimulation

_OWN_ARGUMENTS = {
    "num_envs": "Set sim.slots.",
    "sim_backend": "Set sim.device.",
    "render_backend": "Set sim.device.",
    "control_mode": "Set sim.control_mode.",
    "robot_uids": "Set sim.robot.",
    "max_episode_steps": "Set sim.max_steps.",
    "obs_mode": "Leave it out: a policy sees RGB frames and the robot's state.",
    "reward_mode": "Set reward=env, and sim.reward_mode to choose the mode.",
    "render_mode": "Leave it out: videos show the policy's cameras.",
}
# An estimate: PhysX's heaps and Vulkan, and for each pixel the render targets and CUDA's copies of them.
_MEMORY = BatchMemory(process=GIB, fixed=2 * GIB, per_slot=4 * MIB, per_pixel=48)


@dataclass
class ManiSkillConfig(WorldBatchConfig):
    suite: str = "PushCube-v1"  # one task: its id, or module:id if that module registers it
    slots: int = 64  # on a CPU, a further scene of one of ManiSkill's tasks takes a few MiB
    device: str = "auto"  # cpu, cuda or cuda:N; auto: cuda if there is any
    control_mode: str | None = "pd_ee_delta_pose"  # null: the robot's first
    robot: str | None = None  # null: the task's own
    image_size: int | None = bounded(None, ge=8, le=MAX_PIXELS)  # a side of every camera; null: the task's own
    instruction: str | None = None  # null: the task's own, else that of `INSTRUCTIONS`
    # null: compute no reward; auto, which reward=env chooses: the task's normalised dense reward, else its dense one
    reward_mode: Literal["auto", "normalized_dense", "dense", "sparse"] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)  # further arguments of gym.make

    side_environment: ClassVar[SideEnvironment] = SideEnvironment(
        "maniskill", {"mani-skill": "3.0.1"}, extra="maniskill"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_device(self.device)
        for name in sorted(self.kwargs.keys() & _OWN_ARGUMENTS.keys()):
            raise InputError(f"sim.kwargs.{name} cannot be given. {_OWN_ARGUMENTS[name]}")

    def describe(self) -> EnvSpec:
        self.side_environment.require()
        vulkan = self._vulkan()
        with closing(self._simulation(1)) as simulation:
            from vla_rl_sims.maniskill.description import describe

            return describe(self, simulation, vulkan)

    def with_rewards(self) -> ManiSkillConfig:
        return replace(self, reward_mode=self.reward_mode or "auto")

    def prepare(self) -> dict[str, str]:
        return self._vulkan().variables

    def batched(self) -> bool:
        return torch_device(self.device) != "cpu"

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        return _MEMORY.footprint(self.device, self.runs_on_gpu(spec), spec, slots, workers)

    def make_batch(self, size: int) -> WorldBatch:
        instruction = None if self.instruction else self.spec().tasks[0].instruction
        simulation = self._simulation(size)
        from vla_rl_sims.maniskill.batch import ManiSkillBatch

        return ManiSkillBatch(simulation, instruction)

    def exemptions(self) -> dict[str, str]:
        protocol, exemptions = self.spec().protocol, super().exemptions()
        if protocol.get("start_states", "not seeded") != "not seeded":  # that is the task's fault, and can be mended
            exemptions["seeding"] = f"start states are {protocol['start_states']}"
        if "robot_base" in protocol:
            exemptions |= dict.fromkeys(("translation", "rotation"), f"the robot's base is {protocol['robot_base']}")
        return exemptions

    def runs_on_gpu(self, spec: EnvSpec) -> bool:
        return "cuda" in spec.protocol["physics"]

    def finish_setup(self, say: Callable[[str], None]) -> None:
        try:
            vulkan = self._vulkan(self.find_interpreter())
        except InputError:
            if self.batched() or requested_drivers():
                raise
            install_lavapipe(say)
            vulkan = self._vulkan(self.find_interpreter())
        say(f"Vulkan draws with {vulkan.name}")
        if self.batched():
            self.spec()  # SAPIEN downloads PhysX's GPU library for its first scene

    def _vulkan(self, python: str | None = None) -> Vulkan:
        return working_vulkan(python or sys.executable, torch_device(self.device))

    def _simulation(self, size: int) -> ManiSkillSimulation:
        if not requested_drivers():  # SAPIEN reads the variable when it first needs Vulkan
            os.environ.update(self._vulkan().variables)
        from vla_rl_sims.maniskill.simulation import ManiSkillSimulation, find_task

        arguments = {**self.kwargs, "control_mode": self.control_mode}
        if self.robot is not None:
            arguments["robot_uids"] = self.robot
        if self.image_size is not None:
            sizes = {"width": self.image_size, "height": self.image_size}
            arguments["sensor_configs"] = sizes | arguments.get("sensor_configs", {})
        return ManiSkillSimulation(find_task(self.suite), size, torch_device(self.device), arguments, self.reward_mode)


def unavailable() -> str | None:
    """Return why `sim=maniskill` cannot run in this process, with the command that fixes it, or None if it can."""
    try:
        ManiSkillConfig.side_environment.require()
        ManiSkillConfig()._vulkan()
    except InputError as error:
        return str(error)
    return None
