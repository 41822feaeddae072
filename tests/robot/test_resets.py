"""Between episodes: arming, the way to the start, and what the fingers hold."""

import numpy as np
import pytest

from tests.robot.episodes import ATTENDED, EPISODE, UP, at, poses, started, step, watch
from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import Episode, InputError, RunError


def test_nothing_is_sent_until_the_operator_arms_and_nothing_moves_until_go(capsys):
    lab = Lockstep(robot_config("robot.unattended=false"))
    lab.each_tick = lambda: lab.bridge.say("go" if lab.time > 6.0 else "arm" if lab.time >= 3.0 else "")
    lab.env.reset([0], [EPISODE])
    assert 3.0 <= lab.sent[0][0] < 3.05
    assert "the arm drives to its start. Stand clear." in capsys.readouterr().out
    assert np.ptp(poses(lab)[:290], axis=0).max() < 1e-9 < np.ptp(poses(lab), axis=0).max()


def test_after_a_reflex_arming_alone_does_nothing():
    lab = Lockstep(robot_config(*ATTENDED))
    at(lab, arm=0.0, go=0.5)
    lab.env.reset([0], [EPISODE])
    lab.arm.fail("reflex")
    assert step(lab, UP, 5).terminated[0]
    began = lab.time
    lab.each_tick = lambda: [
        lab.bridge.say(word) for word in ("recover" if 3 <= lab.time - began < 3.015 else "arm", "go")
    ]
    lab.env.reset([0], [EPISODE])
    recoveries = [time - began for time, kind, _ in lab.sent if kind == "recover"]
    assert recoveries and 3.0 <= min(recoveries) < lab.time - began
    assert np.ptp(poses(lab, began)[:290], axis=0).max() < 2e-3


def test_a_scripted_reset_passes_its_waypoints_and_ends_at_the_simulators_start():
    waypoints = [[0.55, 0.1, 0.3], [0.4, -0.1, 0.3]]
    lab, first = started(f"robot.reset.path={waypoints}")
    nearest = [np.linalg.norm(poses(lab)[:, :3] - point, axis=1) for point in waypoints]
    assert max(each.min() for each in nearest) < 2e-3 and nearest[0].argmin() < nearest[1].argmin()
    assert first.state["eef_pos"][0] == pytest.approx(lab.arm.start_of(EPISODE)[0][:3], abs=3e-3)


def test_a_reset_lifts_the_tool_before_it_moves_sideways():
    lab, _ = started("robot.max_steps=3")
    step(lab, [0, 0.8, -0.8, 0, 0, 0, -1], 3)
    lab.sleep(1.0)
    places = watch(lab, lab.arm.tool)
    lab.env.reset([0], [EPISODE])
    moved = np.array(places) - places[0]
    assert moved[np.argmax(np.abs(moved[:, 1]) > 0.005), 2] > 0.035


def test_an_arm_that_is_slow_to_start_is_not_taken_for_a_blocked_one(capsys):
    lab, first = started("robot.scene.controller=franka_ros", "robot.scene.delay_s=0.4")
    assert first.state["eef_pos"][0] == pytest.approx(lab.arm.start_of(EPISODE)[0][:3], abs=5e-3)
    assert "Holding" not in capsys.readouterr().out


def test_a_reset_that_is_blocked_a_little_short_has_not_arrived():
    lab, _ = started("robot.max_steps=2")
    step(lab, [0, 0, 1, 0, 0, 0, -1], 2)
    lab.sleep(1.0)
    lab.arm.place_obstacle(lab.arm.tool()[2] - lab.arm.start_of(EPISODE)[0][2] - 0.015)
    with pytest.raises(RunError, match="The reset was held 5 times"):
        lab.env.reset([0], [EPISODE])


def test_a_held_object_is_let_go_only_after_the_operator_has_been_asked(capsys):
    lab, asked = Lockstep(robot_config(*ATTENDED, "robot.max_steps=200")), []
    at(lab, arm=0.0, go=0.5)
    lab.env.reset([0], [EPISODE])
    lab.env.teleoperate()
    lab.arm.teleoperate()
    while not (lab.env.client.status().holds_object and lab.arm.tool()[2] > 0.05):
        step(lab, UP)
    lab.arm.teleoperate(False)
    lab.bridge.say("stop")
    assert step(lab, UP).terminated[0]

    def operate():
        if not asked and "Take hold of it" in capsys.readouterr().out:
            asked.append(lab.time)
        if not asked or lab.time > asked[0] + 3:
            for word in ("arm", "go", "takeover"):
                lab.bridge.say(word)

    lab.each_tick = operate
    widths = watch(lab, lambda: (lab.time, lab.driver.width))
    lab.env.reset([0], [Episode("pick_place", 0, "val", 1)])
    assert min(time for time, width in widths if width > 0.06) > asked[0] + 3


def test_the_operator_can_move_the_arm_and_the_gripper_between_episodes():
    lab = Lockstep(robot_config("robot.unattended=false"))
    start, seen = lab.arm.tool(), []

    def operate():
        seen.append((lab.arm.tool() - start, lab.driver.width)) if lab.time < 4 else lab.bridge.say("go")
        lab.bridge.say("arm" if lab.time < 0.5 else "left" if lab.time < 1.5 else "close" if lab.time < 1.6 else "")

    lab.each_tick = operate
    lab.env.reset([0], [EPISODE])
    moved, width = seen[-1]
    assert moved == pytest.approx([0, 0.11, 0], abs=0.02) and width < 0.01


def test_a_rehearsal_whose_box_leaves_out_the_start_says_so():
    with pytest.raises(InputError, match="outside the box"):
        started("robot.safety.box_high=[0.72,0.35,0.06]")


def test_a_takeover_before_go_lasts_into_the_episode_and_no_further():
    lab = Lockstep(robot_config("robot.unattended=false", "robot.max_steps=2"))
    at(lab, arm=0.0, go=0.5)
    asked = lab.each_tick
    lab.each_tick = lambda: (asked(), [lab.bridge.say(word) for word in ("takeover", "go") if lab.time > 8])
    lab.env.reset([0], [EPISODE])
    lab.each_tick = lambda: lab.bridge.say("go") if lab.time > 12 else None
    assert step(lab, UP, 2).intervened.all()
    lab.env.reset([0], [EPISODE])
    assert not step(lab, UP, 2).intervened.any()
