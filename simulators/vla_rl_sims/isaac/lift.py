"""Isaac Lab's Franka lifting task, with the cameras and the success test that it lacks. Importing registers it."""

from __future__ import annotations

from typing import Any

import gymnasium
from isaaclab.managers import ObservationGroupCfg, ObservationTermCfg, TerminationTermCfg
from isaaclab_tasks.contrib.lift.config.franka.ik_rel_env_cfg import FrankaCubeLiftEnvCfg
from isaaclab_tasks.contrib.stack import mdp as stacking
from isaaclab_tasks.contrib.stack.config.franka.stack_ik_rel_visuomotor_env_cfg import FrankaCubeStackVisuomotorEnvCfg
from isaaclab_tasks.utils import preset


def lifted(env: Any, height: float) -> Any:
    """Return bool `[N]`: whether the cube is more than `height` metres above its slot's origin."""
    return env.scene["object"].data.root_pos_w.torch[:, 2] - env.scene.env_origins[:, 2] > height


def lift_cfg() -> Any:
    cfg, stack = FrankaCubeLiftEnvCfg(), FrankaCubeStackVisuomotorEnvCfg()  # the same robot at the same table
    cfg.scene.table_cam, cfg.scene.wrist_cam = stack.scene.table_cam, stack.scene.wrist_cam
    cfg.scene.table_cam.offset.pos = (1.4, 0.0, 0.7)  # further off, since this task's hand starts higher
    cfg.num_rerenders_on_reset, cfg.gripper_joint_names = stack.num_rerenders_on_reset, stack.gripper_joint_names
    cfg.sim.physics = preset(default=cfg.sim.physics, newton_mjwarp=stack.sim.physics.newton_mjwarp)
    cfg.scene.robot.spawn.variants["Physics"] = stack.scene.robot.spawn.variants["Physics"]
    cfg.observations.gripper_pos = ObservationGroupCfg()
    cfg.observations.gripper_pos.fingers = ObservationTermCfg(func=stacking.gripper_pos)
    # The original goal is a random point that no camera shows. What is left of it is its least height.
    goal = cfg.commands.object_pose
    goal.debug_vis = False
    cfg.terminations.success = TerminationTermCfg(func=lifted, params={"height": goal.ranges.pos_z[0]})
    return cfg


gymnasium.register(
    "VlaRl-Lift-Cube-Franka", "isaaclab.envs:ManagerBasedRLEnv", kwargs={"env_cfg_entry_point": f"{__name__}:lift_cfg"}
)
