"""The arm's own stop, and the three ways in which it is reported."""

import numpy as np
import pytest

from tests.robot.lockstep import Lockstep, robot_config
from tests.robot.virtual_franka.bench import Bench, under
from vla_rl_robot.safety import Mode


@pytest.mark.parametrize(("law", "threshold"), [("serl", 20), ("franka_ros", 20), ("crisp", 40), ("franky", 30)])
def test_the_arm_stops_itself_at_its_stock_threshold(law, threshold):
    bench = under(law)
    for force in np.linspace(0, threshold - 1, 60):
        bench.arm.push((0, 0, force))
        bench.run(0.03)
    bench.run(0.3)
    assert not bench.state.reflex
    bench.arm.push((0, 0, threshold + 1))
    bench.run(0.3)
    assert bench.state.reflex


def test_after_a_collision_the_arm_ignores_targets_and_recovery_starts_where_it_is():
    bench = under("franky")
    bench.arm.place_obstacle(0.01)
    bench.do("pose", bench.shifted(z=-0.1), 1)
    stopped = bench.state
    bench.do("pose", bench.shifted(x=0.05), 1)
    assert stopped.reflex
    bench.do("recover", None, 2)
    assert not bench.state.reflex and bench.arm.reflexes == 1
    assert np.abs(bench.state.pose[:3] - stopped.pose[:3]).max() < 0.004


def test_under_jazzy_the_state_falls_silent_and_each_step_of_recovery_needs_the_one_before():
    bench = Bench("robot.scene.reflex_report=silent")
    bench.arm.fail("reflex")
    for kind in ("controller", "hardware"):
        bench.do(kind, True)
    assert (bench.state, bench.hardware, bench.controller) == (None, False, False)
    bench.do("recover", None)
    bench.do("controller", True)
    assert (bench.state, bench.hardware, bench.controller) == (None, False, False)
    bench.do("hardware", True)
    assert not bench.state.reflex and not bench.controller
    bench.do("controller", True)
    assert bench.controller


def test_under_humble_a_frozen_state_gets_fresh_stamps_and_the_old_target_stays():
    bench = Bench("robot.scene.reflex_report=frozen")
    before, clock = bench.state, bench.clock
    bench.arm.fail("reflex")
    bench.arm.guide((0, 0, 0.05))
    bench.run(0.3)
    assert bench.state.stamp == pytest.approx(bench.time) and not bench.state.reflex
    assert (bench.state.pose == before.pose).all() and bench.arm.tool()[2] == pytest.approx(
        before.pose[2] + 0.05, abs=1e-3
    )
    assert (bench.hardware, bench.controller, bench.clock) == (False, True, clock)
    bench.do("recover", None)
    bench.do("hardware", True, 3)
    assert bench.state.pose[2] == pytest.approx(before.pose[2], abs=1e-3)


@pytest.mark.parametrize(("law", "returns"), [("crisp", True), ("franky", False)])
def test_only_crisp_applies_on_activation_a_target_that_came_while_it_was_inactive(law, returns):
    bench = under(law, "robot.scene.reflex_report=silent")
    old = bench.state.pose
    bench.arm.fail("reflex")
    bench.do("pose", old)
    bench.arm.guide((0, 0, 0.05))
    for kind in ("recover", "hardware", "controller"):
        bench.do(kind, True)
    bench.run(3)
    assert bench.state.pose[2] == pytest.approx(old[2] if returns else old[2] + 0.05, abs=1e-3)


@pytest.mark.parametrize("delay", [0, 0.2])
@pytest.mark.parametrize("report", ["mode", "silent", "frozen"])
def test_without_ros_a_reflex_is_seen_and_a_guided_arm_stays_after_recovery(report, delay):
    lab = Lockstep(robot_config(f"robot.scene.reflex_report={report}", f"robot.scene.delay_s={delay}"))
    client = lab.env.client
    client.arm()
    lab.sleep(0.5)
    lab.arm.fail("reflex")
    lab.sleep(0.5)
    assert client.status().mode is Mode.REFLEX
    lab.arm.guide((0, 0, 0.05))
    guided = lab.arm.tool()
    lab.sleep(0.5)
    client.arm()
    lab.sleep(2)
    assert client.status().mode is Mode.RUNNING
    np.testing.assert_allclose(lab.arm.tool(), guided, atol=1e-3)
