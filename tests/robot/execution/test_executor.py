"""How actions move the virtual Franka, under real controllers' laws and a real arm's limits."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import vla_rl
from tests.robot.episodes import CLOCK, UP, poses, started, step, watch

LAWS = "serl", "franka_ros", "crisp", "franky"
STILL = [0, 0, 0, 0, 0, 0, -1]
REHEARSAL_POLICY = Path(__file__).parents[3] / "benchmarks" / "rehearsal_policy"


def under(law, *arguments):
    return started(f"robot.scene.controller={law}", *arguments)


def settled(lab):
    """Where the tool ends, if nothing more is asked."""
    return step(lab, STILL, 8).observation.state


@pytest.mark.parametrize(("law", "delay"), [("serl", 0.2), ("franka_ros", 0.1), ("crisp", 0.0), ("franky", 0.2)])
def test_lag_costs_time_and_no_motion(law, delay):
    lab, first = under(law, f"robot.scene.delay_s={delay}", "robot.share=0.8")
    seen = step(lab, [0, 0.9, 0, 0, 0, 0, -1], 4).observation  # 0.36 m/s, for an arm that may go 0.1
    wanted = first.state["eef_pos"][0] + [0, 4 * 0.9 * 0.05 * 0.8, 0]
    assert np.linalg.norm(seen.state["eef_pos"][0] - wanted) <= 0.02
    assert lab.env.facts()["robot"]["stretch"] > 3
    assert settled(lab)["eef_pos"][0] == pytest.approx(wanted, abs=0.004)


def test_a_policy_that_is_too_fast_still_slows_down_where_it_would():
    lab, _ = under("franky")
    speeds = []
    for size in (1.0, 0.5):
        began = lab.time
        step(lab, [0, size, 0, 0, 0, 0, -1], 3)
        speeds.append(np.median(np.diff(poses(lab, began)[:, 1])) / 0.01)
    assert speeds == pytest.approx([0.1, 0.05], rel=0.1)


def test_the_fixed_clock_waits_for_nothing_and_says_how_little_was_covered():
    lab, _ = started(*CLOCK, "robot.max_steps=15")
    began = lab.time
    step(lab, [0, 0.8, 0, 0, 0, 0, -1], 15)  # four times the speed limit
    facts = lab.env.facts()
    assert lab.time - began == pytest.approx(1.5) and facts["robot"]["covered"] == pytest.approx(0.22, abs=0.04)
    assert any("of the motion that was asked for" in each for each in facts["caveats"])


@pytest.mark.parametrize("gain", [1, 1.5])
def test_with_the_step_as_anchor_a_late_delta_starts_from_its_own_observation(gain):
    lab, _ = started(*CLOCK, "robot.anchor=step", f"robot.gain={gain}", "robot.safety.policy_timeout=5")
    seen = step(lab, [0.2, 0.2, 0, 0, 0, 0, -1]).observation.state["eef_pos"][0]
    lab.sleep(1.0)
    assert lab.arm.tool()[0] > seen[0] + 0.005  # it has gone on meanwhile
    step(lab, [0.2, -0.4, 0, 0, 0, 0, -1])
    lab.sleep(1.0)
    assert lab.arm.tool() == pytest.approx(seen + gain * np.array([0.01, -0.02, 0]), abs=2e-3)
    assert lab.env.facts()["robot"]["pauses"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("law", LAWS)
def test_an_unknown_load_does_not_sink_under_actions_near_zero(law):
    lab, _ = under(law, "robot.scene.payload_kg=0.3", "robot.max_steps=400")
    heights, began, rng = watch(lab, lambda: lab.arm.tool()[2]), lab.time, np.random.default_rng(0)
    while lab.time < began + 30:
        assert not step(lab, [*rng.normal(0, 1e-3, 6), -1]).terminated[0]
    assert heights[0] - min(heights) < 0.002


@pytest.mark.parametrize("pace", ["progress", "clock"])
def test_the_tool_does_not_spring_back_when_the_actions_stop(pace):
    lab, _ = under("serl", f"robot.pace.mode={pace}")
    places = watch(lab, lambda: lab.arm.tool()[1])
    step(lab, [0, 1, 0, 0, 0, 0, -1], 4)
    step(lab, STILL, 15)
    assert max(places) - places[0] > 0.03 and max(places) - places[-1] < 0.001


@pytest.mark.parametrize("law", ["serl", "crisp", "franky"])
def test_a_policy_can_press_on_a_surface_without_a_hold_and_leaves_it_at_once(law):
    lab, _ = under(law, "robot.scene.delay_s=0.1")
    lab.arm.place_obstacle(0.01)
    forces = watch(lab, lambda: lab.arm.wrench()[2])
    assert not step(lab, [0, 0, -0.06, 0, 0, 0, -1], 25).terminated[0]
    assert 5 < np.mean(forces[-100:]) < 12 and max(forces) < 15
    surface = lab.arm.tool()[2]
    step(lab, UP, 2)
    assert settled(lab)["eef_pos"][0, 2] - surface > 0.005  # of the 10 mm that were asked for


def test_rotations_are_about_the_bases_axes_and_add_up():
    lab, first = under("franky")
    step(lab, [0, 0, 0, 0.1, -0.05, 0.2, -1], 2)
    wanted = Rotation.from_rotvec([0.1, -0.05, 0.2]) * Rotation.from_quat(first.state["eef_quat"][0])
    assert (Rotation.from_quat(settled(lab)["eef_quat"][0]) * wanted.inv()).magnitude() < 0.01


@pytest.mark.parametrize("angle", [np.pi - 0.2, np.pi + 0.2, -np.pi + 0.2])
def test_an_absolute_pose_is_reached_on_either_side_of_half_a_turn(angle):
    units = "robot.action.metres_per_unit=1", "robot.action.radians_per_unit=1"
    lab, _ = under("franky", "robot.action.mode=absolute", *units)
    last = step(lab, [0.5, 0.1, 0.3, angle, 0, 0, -1], 4).observation
    assert last.state["eef_pos"][0] == pytest.approx([0.5, 0.1, 0.3], abs=3e-3)
    assert (Rotation.from_quat(last.state["eef_quat"][0]) * Rotation.from_rotvec([-angle, 0, 0])).magnitude() < 0.015


@pytest.mark.parametrize("slowdown", [1, 2])
def test_joint_velocities_cover_the_same_angle_at_any_slowdown(slowdown):
    joints = "robot.action={space: joint, mode: velocity, rate_hz: 15, radians_per_unit: 1}"
    lab, first = started(joints, f"robot.slowdown={slowdown}")
    began = lab.time
    step(lab, [0.15, 0, 0, 0, 0, 0, -0.15, -1], 15)
    assert lab.time - began == pytest.approx(slowdown)
    moved = step(lab, [0] * 7 + [-1], 10).observation.state["joint_pos"] - first.state["joint_pos"]
    assert moved[0] == pytest.approx([0.15, 0, 0, 0, 0, 0, -0.15], abs=0.015)


@pytest.mark.parametrize("pace", ["progress", "clock"])
def test_no_actions_take_a_command_out_of_the_box_or_above_the_speed(pace):
    low, high = np.array([0.4, -0.1, 0.15]), np.array([0.55, 0.1, 0.25])
    box = f"robot.safety.box_low={low.tolist()}", f"robot.safety.box_high={high.tolist()}"
    lab, _ = started(*box, f"robot.pace.mode={pace}")
    began, rng = lab.time, np.random.default_rng(0)
    for _ in range(4):
        step(lab, rng.normal(size=7) * rng.choice([1, 1e30]) * [1, 1, 1, 0, 0, 0, 1], 9)
    sent = poses(lab, began)[:, :3]
    assert (sent >= low - 1e-9).all() and (sent <= high + 1e-9).all()
    assert 0.09 < np.linalg.norm(np.diff(sent, axis=0), axis=1).max() / 0.01 <= 0.1 + 1e-9


def test_an_action_that_moves_the_hand_lasts_until_the_fingers_are_through():
    lab, _ = started()
    assert step(lab, [0] * 6 + [1]).observation.state["gripper_pos"][0, 0] > 0.95


def test_one_step_that_is_only_just_open_drops_nothing():
    lab, _ = started()
    closedness = [
        step(lab, [0] * 6 + [each]).observation.state["gripper_pos"][0, 0] for each in (1, -0.01, 1, -0.01, -0.01)
    ]
    assert np.round(closedness).tolist() == [1, 1, 1, 1, 0]


def test_a_persons_grasp_stays_while_the_policy_goes_on_asking_for_open():
    lab, _ = started()
    lab.bridge.say("close")
    began = lab.time
    while lab.time < began + 3:
        last = step(lab, UP)
    assert last.observation.state["gripper_pos"][0, 0] > 0.95 and last.actions[0, 0, -1] == 1


def test_a_takeover_drops_the_motion_that_the_arm_still_owed():
    lab, _ = under("serl")
    began = lab.time
    lab.each_tick = lambda: lab.time > began + 0.1 and lab.bridge.say("takeover")
    start = lab.arm.tool()
    assert step(lab, [0, 1, 0, 0, 0, 0, -1], 15).intervened[0, 1:].all()
    assert lab.arm.tool()[1] - start[1] < 0.02  # of the 50 mm that the policy's one action asked for


@pytest.mark.slow
def test_a_policy_from_the_simulator_works_untuned_on_a_lagging_arm(tmp_path):
    arm = "robot=virtual", "robot.scene.clock=simulated", "robot.scene.controller=serl", "robot.scene.delay_s=0.1"
    episodes = "eval.split=val", "eval.episodes=1", "eval.videos=0"
    summary = vla_rl.deploy(*arm, *episodes, f"policy.path={REHEARSAL_POLICY}", f"run.dir={tmp_path}")
    assert summary.eval.success >= 5 / 6


@pytest.mark.parametrize(("law", "force"), [("crisp", (0, 10, 0)), ("serl", (0, 0, -10)), ("franky", (0, 0, -6))])
def test_the_arm_does_not_follow_a_steady_pull(law, force):
    lab, _ = under(law, "robot.safety.stall_timeout=60")
    lab.arm.push(force)
    start, rng = lab.arm.tool(), np.random.default_rng(0)
    for _ in range(12):
        assert not step(lab, [*rng.normal(0, 1e-3, 6), -1]).terminated[0]
    spring = np.linalg.norm(force) / {"crisp": 400, "serl": 2000, "franky": 1000}[law]
    assert np.linalg.norm(lab.arm.tool() - start) < spring + 0.005


@pytest.mark.parametrize("law", ["franka_ros", "crisp"])
def test_a_touch_too_light_to_feel_winds_nothing_up(law):
    lab, _ = under(law)
    lab.arm.place_obstacle()
    step(lab, [0, 0, -0.1, 0, 0, 0, -1])  # 5 mm into it
    step(lab, STILL, 10)
    surface = lab.arm.tool()[2]
    lab.arm.remove_obstacle()
    heights = watch(lab, lambda: lab.arm.tool()[2])
    step(lab, STILL, 6)
    assert surface - min(heights) < 0.007


def test_actions_beyond_the_box_are_reported():
    lab, _ = started("robot.safety.box_high=[0.72,0.35,0.21]")
    step(lab, [0, 0, 0.4, 0, 0, 0, -1], 5)
    assert any("4 of 5 actions were cut short" in each for each in lab.env.facts()["caveats"])


@pytest.mark.parametrize("mode", ["delta", "velocity"])
def test_a_takeover_keeps_an_arm_still_that_a_person_cannot_steer(mode):
    lab, _ = started("robot.action.space=joint", f"robot.action.mode={mode}")
    lab.bridge.say("takeover")
    step(lab, [0] * 7 + [-1])
    start = lab.arm.tool()
    last = step(lab, [0.2] * 7 + [1], 10)
    assert np.linalg.norm(lab.arm.tool() - start) < 0.001 and last.intervened.all()
    assert last.actions[0, -1].tolist() == [0] * 7 + [-1]
