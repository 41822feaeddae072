import numpy as np
import pytest

from tests.robot.lockstep import Lockstep, robot_config
from tests.robot.virtual_franka.bench import Bench
from vla_rl.contracts import Episode
from vla_rl_robot.driver import GoalStatus


def holding_the_peg():
    bench = Bench("robot.suite=insert")
    bench.run(0.5)
    return bench


def grip_force(bench):
    return -bench.arm._world.data.actuator_force[7]


@pytest.mark.parametrize("speed", [0.1, 0.05])
def test_a_stroke_takes_the_width_over_the_speed_and_then_has_a_result(speed):
    bench = Bench()
    bench.do("goal", (1, True, speed, 30.0), 0.04 / speed)
    assert bench.width == pytest.approx(0.04, abs=0.008) and not bench.results
    bench.run(0.04 / speed + 0.2)
    assert bench.width < 0.001 and bench.results == {1: ""}


def test_a_goal_waits_for_the_one_before():
    bench = Bench()
    bench.do("goal", (1, True, 0.1, 30.0), 0.1)
    bench.do("goal", (2, False, 0.1, 30.0), 0.9)
    assert bench.width < 0.02 and bench.results == {1: ""}
    bench.run(1)
    assert bench.width > 0.079 and bench.results == {1: "", 2: ""}


def test_a_grasp_keeps_up_its_force_and_a_second_one_fails_and_lets_go():
    bench = holding_the_peg()
    assert grip_force(bench) == pytest.approx(30, abs=0.5) and bench.width == pytest.approx(0.024, abs=0.001)
    bench.do("goal", (1, True, 0.1, 30.0), 1)
    assert "already" in bench.results[1] and grip_force(bench) < 2


def test_a_grasp_ends_on_an_object_with_the_force_that_was_asked_for():
    bench = holding_the_peg()
    bench.arm._world.model.opt.gravity[:] = 0  # so that the peg waits between the fingers
    bench.arm.receive("goal", (1, False, 0.1, 0.0))
    bench.do("goal", (2, True, 0.1, 60.0), 2)
    assert bench.results == {1: "", 2: ""} and 0.02 < bench.width < 0.024  # MuJoCo's contacts yield
    assert grip_force(bench) == pytest.approx(60, abs=0.5)


def test_crisp_s_adapter_ignores_a_command_that_comes_before_the_fingers_have_moved_far():
    bench = Bench()
    bench.do("grip", True, 1)
    bench.do("grip", False, 0.5)
    bench.do("grip", True, 2)
    assert bench.width > 0.079 and not bench.results
    bench.do("grip", True, 1)
    assert bench.width < 0.001


def test_the_grasp_of_an_episode_that_starts_with_one_survives_the_lay_out():
    bench = holding_the_peg()
    bench.do("pose", bench.shifted(x=0.03), 2)
    bench.arm.lay_out(Episode("insert", 0, "train", 3))
    bench.run(1)
    assert np.linalg.norm(bench.arm._world.landmarks()[0, :3] - bench.arm.tool()) < 0.03


def test_the_driver_without_ros_tells_of_each_goal():
    lab = Lockstep(robot_config())
    lab.driver.grip(True)
    lab.sleep(0.5)
    assert lab.driver.goal is GoalStatus.ACTIVE
    lab.sleep(0.5)
    assert lab.driver.goal is GoalStatus.SUCCEEDED
    lab.arm.fail("hand")
    lab.driver.grip(False)
    lab.sleep(0.1)
    assert lab.driver.goal is GoalStatus.FAILED and "refused" in lab.driver.goal_error


def test_through_the_adapter_there_are_no_results():
    lab = Lockstep(robot_config("robot.scene.hand=crisp_adapter"))
    lab.driver.grip(True)
    lab.sleep(1)
    assert lab.driver.goal is GoalStatus.UNKNOWN and lab.driver.width < 0.001
