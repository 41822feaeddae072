"""A small manager-based task: a gantry with a wrist and two fingers must reach a red block. It runs on a CPU."""

import math

import gymnasium
import isaaclab.sim as sim
import torch
from isaaclab.actuators import ImplicitActuatorCfg
from isaaclab.assets import ArticulationCfg, AssetBaseCfg, RigidObjectCfg
from isaaclab.controllers import DifferentialIKControllerCfg
from isaaclab.envs import ManagerBasedRLEnvCfg, mdp
from isaaclab.managers import (
    EventTermCfg,
    ObservationGroupCfg,
    ObservationTermCfg,
    RewardTermCfg,
    SceneEntityCfg,
    TerminationTermCfg,
)
from isaaclab.scene import InteractiveSceneCfg
from isaaclab.sensors import CameraCfg, FrameTransformerCfg
from isaaclab.utils import configclass
from isaaclab.utils.assets import ISAAC_NUCLEUS_DIR
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg
from isaaclab_newton.renderers import NewtonWarpRendererCfg

from tests.sims.isaac.inside import compile_quickly

compile_quickly()


def hand(env):
    robot = env.scene["robot"]
    return robot.data.body_pos_w.torch[:, robot.body_names.index("hand")]


def reached(env):
    return (hand(env) - env.scene["block"].data.root_pos_w.torch).norm(dim=1) < 0.04


def crashed(env):
    return hand(env)[:, 2] < 0.02


def fingers(env):
    return env.scene["robot"].data.joint_pos.torch[:, -2:] * torch.tensor([1.0, -1.0], device=env.device)


def box(size, colour, **physics):
    return sim.CuboidCfg(size=size, visual_material=sim.PreviewSurfaceCfg(diffuse_color=colour), **physics)


def camera(path, position, pitch):
    """It looks along +x, tilted down by `pitch` radians."""
    rotation = (0.0, math.sin(pitch / 2), 0.0, math.cos(pitch / 2))
    return CameraCfg(
        prim_path=path,
        offset=CameraCfg.OffsetCfg(pos=position, rot=rotation, convention="world"),
        spawn=sim.PinholeCameraCfg(focal_length=18.0),
        height=24,
        width=24,
        renderer_cfg=NewtonWarpRendererCfg(),
    )


@configclass
class Scene(InteractiveSceneCfg):
    robot = ArticulationCfg(
        prim_path="{ENV_REGEX_NS}/Robot",
        spawn=sim.UsdFileCfg(usd_path=f"{ISAAC_NUCLEUS_DIR}/gantry.usda"),
        init_state=ArticulationCfg.InitialStateCfg(joint_pos={"arm_z": 0.2, "arm_yaw": 0.3, "finger_.*": 0.04}),
        actuators={"all": ImplicitActuatorCfg(joint_names_expr=[".*"], stiffness=2000.0, damping=100.0)},
    )
    block = RigidObjectCfg(
        prim_path="{ENV_REGEX_NS}/Block",
        spawn=box(
            (0.05,) * 3,
            (0.9, 0.1, 0.1),
            rigid_props=sim.UsdPhysicsRigidBodyCfg(),
            collision_props=sim.UsdPhysicsCollisionCfg(),
        ),
        init_state=RigidObjectCfg.InitialStateCfg(pos=(0.15, 0.0, 0.06)),
    )
    table = AssetBaseCfg(prim_path="{ENV_REGEX_NS}/Table", spawn=box((0.8, 0.8, 0.01), (0.7, 0.6, 0.4)))
    tool = FrameTransformerCfg(
        prim_path="{ENV_REGEX_NS}/Robot/base",
        target_frames=[FrameTransformerCfg.FrameCfg(prim_path="{ENV_REGEX_NS}/Robot/hand")],
    )
    front = camera("{ENV_REGEX_NS}/Front", (-0.6, 0.0, 0.35), 0.25)
    wrist = camera("{ENV_REGEX_NS}/Robot/hand/Wrist", (0.05, 0.0, 0.03), 1.2)


@configclass
class Actions:
    arm = mdp.DifferentialInverseKinematicsActionCfg(
        asset_name="robot",
        joint_names=["arm_.*"],
        body_name="hand",
        controller=DifferentialIKControllerCfg(command_type="pose", use_relative_mode=True, ik_method="dls"),
        scale=(0.05, 0.05, 0.05, 0.5, 0.5, 0.5),
    )
    gripper = mdp.BinaryJointPositionActionCfg(
        asset_name="robot", joint_names=["finger_.*"], open_command_expr={".*": 0.04}, close_command_expr={".*": 0.0}
    )


@configclass
class Policy(ObservationGroupCfg):
    concatenate_terms = False
    pose = ObservationTermCfg(func=mdp.body_pose_w, params={"asset_cfg": SceneEntityCfg("robot", body_names="hand")})
    world_position = ObservationTermCfg(func=hand)
    fingers = ObservationTermCfg(func=fingers)
    front = ObservationTermCfg(func=mdp.image_rgb, params={"sensor_cfg": SceneEntityCfg("front"), "normalize": False})


@configclass
class Observations:
    policy = Policy()


@configclass
class Events:
    arm = EventTermCfg(
        func=mdp.reset_joints_by_offset,
        mode="reset",
        params={"position_range": (-0.03, 0.03), "velocity_range": (0, 0)},
    )
    block = EventTermCfg(
        func=mdp.reset_root_state_uniform,
        mode="reset",
        params={"pose_range": {"y": (-0.15, 0.15)}, "velocity_range": {}, "asset_cfg": SceneEntityCfg("block")},
    )


@configclass
class Terminations:
    time_out = TerminationTermCfg(func=mdp.time_out, time_out=True)
    crashed = TerminationTermCfg(func=crashed)
    reached = TerminationTermCfg(func=reached)


@configclass
class Rewards:
    effort = RewardTermCfg(func=mdp.action_l2, weight=-1.0)
    ended = RewardTermCfg(func=mdp.is_terminated, weight=-20.0)


@configclass
class GantryCfg(ManagerBasedRLEnvCfg):
    scene = Scene(num_envs=1, env_spacing=3.0)
    actions = Actions()
    observations = Observations()
    events = Events()
    terminations = Terminations()
    rewards = Rewards()
    decimation = 2
    episode_length_s = 1.0

    def __post_init__(self):
        self.sim.dt, self.sim.render_interval, self.sim.gravity = 0.025, self.decimation, (0.0, 0.0, 0.0)
        self.sim.physics = NewtonCfg(
            solver_cfg=MJWarpSolverCfg(integrator="implicitfast", disable_contacts=True, njmax=16)
        )


gymnasium.register("Gantry", "isaaclab.envs:ManagerBasedRLEnv", kwargs={"env_cfg_entry_point": f"{__name__}:GantryCfg"})
