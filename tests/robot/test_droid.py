"""`recipe=droid`. The numbers are those of DROID's `robot_env.py`, `robot_ik_solver.py` and `franka_hardware.yaml`."""

import copy

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.robot.lockstep import Lockstep, robot_config
from tests.serving.test_remote import plain_server
from vla_rl.policy import Memory
from vla_rl.policy.conventions import DROID
from vla_rl.policy.shares import total_response
from vla_rl_policies.remote import RemoteConfig
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.scene import plain_model

RESET = np.pi * np.array([0, -1 / 5, 0, -4 / 5, 0, 3 / 5, 0])
REAL = (
    "robot.instruction=pick up the cup",
    "robot.cameras={scene: /left, wrist: /wrist}",
    "robot.safety.box_low=[0.2,-0.4,0.05]",
    "robot.safety.box_high=[0.7,0.4,0.6]",
)


@pytest.mark.parametrize(
    "robot", [("robot=franka_ros2", *REAL), ("robot=franka_direct", "robot.host=127.0.0.1", *REAL), ("robot=virtual",)]
)
def test_the_recipe_gives_each_robot_droids_set_up_and_fits_the_preset(robot):
    config = robot_config("recipe=droid", *robot)
    spec = config.spec()
    assert spec.simulator == robot[0].removeprefix("robot=") and spec.tasks[0].max_steps == 600
    assert DROID.conversion(spec)(np.ones(8)).tolist() == [1] * 8
    assert [camera.fit for camera in config.sources().values()] == ["pad", "pad"]
    np.testing.assert_allclose(config.waypoints(), [RESET], atol=1e-6)
    turn = Rotation.from_matrix(panda.tool_pose(RESET)[1]) * Rotation.from_quat(config.safety.reference).inv()
    assert turn.magnitude() < 1e-5


def executed_shares(*arguments, commands=40):
    """Of random commands from DROID's reset pose, which a server of openpi's kind gives for four actions each."""
    rng, asked, messages = np.random.default_rng(0), [], []

    def answer(message):
        messages.append(message)
        return {"actions": np.tile(np.append(asked[-1] if asked else np.zeros(7), 0), (10, 1))}

    lockstep = Lockstep(config := robot_config("recipe=droid", "robot.image_size=[18,32]", *arguments))
    lockstep.arm.start_of = lambda episode: (RESET, False)
    env, shares = lockstep.env, []
    with plain_server(answer) as url:
        remote = RemoteConfig(url=url, conventions="droid").load(config.spec(), torch.device("cpu"))
        env.pace(remote)
        seen, memory = env.reset([0], [env.spec.episode(0, "val", 0)]), Memory(np.random.default_rng(0))
        for index in range(commands):
            asked.append(-asked[-1] if index % 2 else rng.uniform(-0.4, 0.4, 7))  # there, and back again
            actions = remote.act(seen, [memory])
            actions[:, 4:] = 0  # time to settle
            step = env.step([0], actions)
            assert not step.terminated[0]
            seen, moved = step.observation, (step.observation.state["joint_pos"] - seen.state["joint_pos"])[0]
            shares.append(moved @ asked[-1] / (4 * 0.2 * asked[-1] @ asked[-1]))
    return np.array(shares), messages[-1]


@pytest.mark.slow
def test_random_commands_move_the_virtual_arm_by_droids_share_where_the_usual_bound_froze_it():
    shares, message = executed_shares(commands=12)
    assert shares.min() > 0.5 * DROID.share and shares.mean() == pytest.approx(DROID.share, rel=0.1)
    assert {key.removeprefix("observation/"): np.shape(value) for key, value in message.items()} == {
        "exterior_image_1_left": (224, 224, 3),
        "wrist_image_left": (224, 224, 3),
        "joint_position": (7,),
        "gripper_position": (1,),
        "prompt": (),
    }
    usual = "robot.safety.reference=[1,0,0,0]", "robot.safety.max_rotation=0.8"
    assert executed_shares(*usual, commands=12)[0].min() < 0.25 * DROID.share


def test_the_presets_share_is_what_droids_controller_gives_a_simulated_panda():
    """Polymetis's hybrid joint impedance, with each target 0.2 rad a unit from the measured joints."""
    stiffness, damping = np.diag([40, 30, 50, 25, 35, 25, 10]), np.diag([4, 6, 5, 5, 3, 2, 1])
    tool_stiffness, tool_damping = np.diag([400] * 3 + [15] * 3), np.diag([37] * 3 + [2] * 3)
    model = copy.copy(plain_model("reach"))
    model.opt.timestep, model.dof_damping[:7], model.opt.gravity = 1 / 1005, 0.1, 0
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION | mujoco.mjtDisableBit.mjDSBL_CONTACT
    data, rng, jacobian = mujoco.MjData(model), np.random.default_rng(0), np.zeros((6, model.nv))
    data.qpos[:7] = RESET
    joints, deltas, action = [RESET], [], np.zeros(7)
    for _ in range(120):
        action = 0.8 * action + 0.2 * rng.normal(size=7) - 0.15 * (joints[-1] - RESET)
        deltas.append(0.2 * action.clip(-1, 1))
        for _ in range(67):
            mujoco.mj_step1(model, data)
            mujoco.mj_jacBody(model, data, jacobian[:3], jacobian[3:], model.body("hand").id)
            arm, error = jacobian[:, :7], joints[-1] + deltas[-1] - data.qpos[:7]
            spring = (stiffness + arm.T @ tool_stiffness @ arm) @ error
            data.qfrc_applied[:7] = spring - (damping + arm.T @ tool_damping @ arm) @ data.qvel[:7] + data.qfrc_bias[:7]
            mujoco.mj_step2(model, data)
        joints.append(data.qpos[:7].copy())
    assert total_response([np.array(deltas)], [np.diff(joints, axis=0)], 15) == pytest.approx(DROID.share, rel=0.15)
