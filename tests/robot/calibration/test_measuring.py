"""On the virtual Franka and a simulated clock, against the delays, offsets and payloads that it is given."""

import numpy as np
import pytest

from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import InputError, RunError
from vla_rl_robot.calibration import for_calibration, measure

BLIND = "robot.cameras.scene=null", "robot.cameras.wrist=null"


def bench(*arguments):
    config = robot_config(*arguments)
    lab = Lockstep(for_calibration(config))
    return lab, lambda step_m=0.02: measure(config, lab.env.client, step_m)


@pytest.mark.slow
@pytest.mark.parametrize("controller", ["serl", "franka_ros", "crisp", "franky"])
def test_the_delays_the_tool_and_the_payload_are_found_under_each_law(controller):
    law = f"robot.scene.controller={controller}"
    plain = bench(law, "robot.scene.delay_s=0", *BLIND)[1]()
    faults = "delay_s=0.15", "camera_delay_s=0.12", "payload_kg=0.6", "tool_offset=[0,0,0.03]"
    earlier = "robot.safety.tare=[0,0,12]", "robot.cameras.scene={source: scene, delay_s: 0.3}"
    found = bench(law, *(f"robot.scene.{each}" for each in faults), *earlier)[1]()
    assert found.response.dead_time_s - plain.response.dead_time_s == pytest.approx(0.15, abs=0.025)
    assert found.response.time_constant_s == pytest.approx(plain.response.time_constant_s, rel=0.15)
    assert [each.delay_s for each in found.cameras.values()] == pytest.approx([0.12, 0.12], abs=0.025)
    assert plain.tool_offset == pytest.approx([0, 0, 0.1034], abs=5e-4)
    assert found.tool_offset == pytest.approx([0, 0, 0.1334], abs=5e-4)
    assert plain.force == pytest.approx([0, 0, 0], abs=0.1)
    assert found.force == pytest.approx([0, 0, -0.6 * 9.81], abs=0.1)


def test_serl_s_lag_is_that_of_its_filter_and_its_damping():
    """The mean delay of a low-pass filter before a spring and a damper is its time constant plus D / K."""
    found = bench("robot.scene.controller=serl", "robot.scene.delay_s=0", *BLIND)[1]()
    assert found.response.dead_time_s + found.response.time_constant_s == pytest.approx(0.2 + 89 / 2000, abs=0.02)
    assert found.steady_error_m < 0.001


def test_an_arm_that_takes_joint_velocities_is_measured_by_its_joints():
    lab, run = bench("robot.action={space: joint, mode: velocity}", "robot.scene.delay_s=0.2", *BLIND)
    assert run().response.dead_time_s == pytest.approx(0.2, abs=0.025)
    commands = np.array([value for _, kind, value in lab.sent if kind == "joints"])
    assert np.ptp(commands, axis=0) == pytest.approx([0.04, 0.04, 0, 0.04, 0, 0, 0], abs=0.002)


def test_nothing_moves_until_the_operator_has_armed_and_said_go_and_then_only_as_announced(capsys):
    lab, run = bench("robot.unattended=false", "robot.scene.tool_offset=[0,0,-0.1034]", *BLIND)
    start, path = lab.arm.tool()[:3].copy(), []

    def operator():
        path.append((lab.time, *(lab.arm.tool()[:3] - start)))
        if word := {100: "go", 200: "arm", 400: "go"}.get(round(100 * lab.time)):
            lab.bridge.say(word)

    lab.each_tick = operator
    run()
    times, moved = np.array(path)[:, 0], np.array(path)[:, 1:]
    assert np.abs(moved[times < 4]).max() < 0.001
    furthest = moved[np.abs(moved).argmax(axis=0), range(3)]
    said = capsys.readouterr().out
    announced = [float(said.split(f" mm along {axis}")[0].split()[-1]) / 1000 for axis in "xyz"]
    assert furthest == pytest.approx(announced, abs=0.003)
    assert np.abs(moved[-1]).max() < 0.002
    assert "NOT robot.safety.tool_offset" in said
    assert not {"goal", "grip"} & {kind for _, kind, _ in lab.sent}


def test_a_stop_ends_it_without_a_result():
    lab, run = bench(*BLIND)
    lab.each_tick = lambda: lab.time > 2 and lab.bridge.say("stop")
    with pytest.raises(RunError, match=r"nothing was measured\. Stopped by the operator"):
        run()


def test_a_contact_is_not_taken_for_a_tare_or_a_lag():
    lab, run = bench("robot.scene.controller=franky", *BLIND)
    lab.arm.place_obstacle(gap=0.012, direction=(0, 0, 1))
    with pytest.raises(RunError, match="touches something"):
        run()


def test_an_arm_that_ignores_its_commands_is_reported():
    lab, run = bench(*BLIND)
    lab.send = lambda message: None
    with pytest.raises(RunError, match=r"covered 0\.0 mm of a step of 20 mm"):
        run()


def test_what_cannot_be_measured_is_refused_before_arming():
    x, y, z = bench(*BLIND)[0].arm.tool()[:3]
    for low, high, message in [(0.05, 0.1, "outside the box"), (-0.01, 0.01, r"Lower it")]:
        box = f"box_low=[{x + low},{y - 0.1},{z - 0.1}]", f"box_high=[{x + high},{y + 0.1},{z + 0.1}]"
        lab, run = bench(*BLIND, *(f"robot.safety.{each}" for each in box))
        with pytest.raises(InputError, match=message):
            run()
        assert not lab.sent
    with pytest.raises(InputError, match="dry_run"):
        bench("robot.safety.dry_run=true")
