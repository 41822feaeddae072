"""A policy is given the tool's position in the frame that it learnt, or is refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import Conventions, InputError
from vla_rl.policy.checks import state_caveats
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.trained_in import TRAINED_IN
from vla_rl_policies.mini import MiniConfig
from vla_rl_policies.mini.config import BASE
from vla_rl_robot.state_frame import StateFrame

CPU = torch.device("cpu")


def test_the_libero_preset_is_refused_until_the_robot_says_where_its_base_stands():
    with pytest.raises(InputError, match=r"world frame.*base frame.*robot.state_frame=libero_table"):
        LIBERO.conversion(robot_config("robot.action.rate_hz=20").spec())
    in_world = robot_config("robot.action.rate_hz=20", "robot.state_frame=libero_table").spec()
    LIBERO.check(in_world)
    replace(LIBERO, state=("joint_pos",)).check(replace(in_world, state_frame="base"))


def test_a_policy_of_the_base_frame_is_refused_in_a_world():
    with pytest.raises(InputError, match=r"Leave out robot\.state_frame"):
        MiniConfig().load(robot_config("robot.state_frame=libero_floor").spec(), CPU)


def test_a_libero_checkpoint_that_stores_no_frame_is_refused_by_where_it_was_trained(tmp_path):
    shutil.copytree(BASE / "libero_mini", tmp_path, dirs_exist_ok=True)
    stored = json.loads((BASE.parents[3] / "benchmarks" / "rehearsal_policy" / TRAINED_IN).read_text())
    (tmp_path / TRAINED_IN).write_text(json.dumps(stored | {"simulator": "libero"}))
    with pytest.raises(InputError, match="world frame"):
        MiniConfig(path=str(tmp_path)).load(robot_config("robot.action.rate_hz=20").spec(), CPU)


def test_the_position_and_its_velocity_are_those_of_the_other_tool_point():
    frame = StateFrame.of({"base_position": [-0.5, 0.1, 0.9], "tool_offset": [0.01, 0.02, -0.03]})
    velocity, facing, dt = np.array([0.1, 0.2, -0.3, 1.0, -2.0, 0.5]), Rotation.from_rotvec([2.5, 0.4, -0.3]), 1e-7

    def at(time):
        turned = Rotation.from_rotvec(time * velocity[3:]) * facing
        return frame.convert({"eef_pos": time * velocity[:3], "eef_quat": turned.as_quat(), "eef_vel": velocity})

    np.testing.assert_allclose(at(0)["eef_pos"], facing.apply(frame.tool_offset) + frame.base_position)
    np.testing.assert_allclose(at(0)["eef_vel"][:3], (at(dt)["eef_pos"] - at(0)["eef_pos"]) / dt, atol=1e-6)


@pytest.mark.parametrize("value", ["libero", "{tool_offset: [0,0,1]}", "{base_position: [0,0]}", "{origin: [0,0,0]}"])
def test_a_frame_that_is_not_stated_in_full_is_refused(value):
    with pytest.raises(InputError, match=r"robot\.state_frame"):
        robot_config(f"robot.state_frame={value}")


@pytest.mark.slow
def test_a_state_unlike_the_policys_statistics_and_an_unknown_frame_are_told():
    policy = MiniConfig().load(robot_config().spec(), CPU)
    seen = {}
    for frame in ("base", "libero_table"):
        env = Lockstep(robot_config(f"robot.state_frame={frame}")).env
        seen[frame] = env.reset([0], [env.spec.episode(0, "val", 0)])
    shift = seen["libero_table"].state["eef_pos"] - seen["base"].state["eef_pos"]
    np.testing.assert_allclose(shift, [[-0.66, 0, 0.912 + 0.0069]], atol=3e-4)
    assert not state_caveats(policy, seen["base"])
    assert [text.split()[2] for text in state_caveats(policy, seen["libero_table"])] == ["eef_pos[0]", "eef_pos[2]"]
    policy.conventions = policy.conventions.trained_in(Conventions(policy.conventions.action))
    (told,) = state_caveats(policy, seen["base"])
    assert "does not say in which frame" in told
