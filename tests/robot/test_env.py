"""The robot as an environment, through the real bridge and safety layer, on a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.robot.episodes import ATTENDED, CLOCK, EPISODE, UP, Rising, at, poses, started, step
from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import RunError
from vla_rl.contracts.errors import EpisodeLost
from vla_rl.rewards.base import ClassifiedEnv
from vla_rl.rollout.play import play
from vla_rl.rollout.recording import Expert, Recorder
from vla_rl_robot.driver import Twist


def test_a_dry_run_sends_nothing_and_shows_what_it_would(capsys):
    lab, first = started("robot.safety.dry_run=true")
    last = step(lab, UP, 3).observation
    assert lab.sent == [] and np.allclose(last.state["eef_pos"], first.state["eef_pos"], atol=1e-3)
    shown = capsys.readouterr().out.splitlines()[-1].partition("would send [")[2].split()
    assert float(shown[2]) == pytest.approx(first.state["eef_pos"][0, 2] + 0.005, abs=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_action_that_is_not_finite_holds_the_arm_and_ends_the_run(value):
    lab, _ = started()
    with pytest.raises(RunError, match="non-finite"):
        step(lab, UP + value)
    lab.sleep(0.02)
    assert "not finite" in str(lab.env.client.status().fault)


def test_a_stop_fails_the_episode_within_the_action():
    lab, _ = started(*CLOCK)
    at(lab, stop=lab.time + 0.45)
    last = step(lab, UP, 10)
    assert (last.steps[0], last.terminated[0], last.success[0]) == (5, True, False)


def test_a_silent_policy_is_held_and_its_late_action_is_not_obeyed_even_after_arming():
    lab, _ = started(*CLOCK)
    step(lab, UP)
    lab.sleep(0.45)  # 0.55 s since the action
    at(lab, arm=lab.time)
    lab.sleep(0.4)
    since = lab.time
    with pytest.raises(EpisodeLost):
        step(lab, UP)
    assert np.ptp(poses(lab, since), axis=0).max() < 1e-9


def test_an_episode_that_a_stale_camera_cuts_short_is_played_again_and_not_scored():
    lab, steps = Lockstep(robot_config("robot.max_steps=12")), []

    def flicker(playing):
        steps.append(playing.steps)
        if len(steps) == 2:
            lab.arm.fail("wrist")
            mended = lab.time + 1.0
            lab.each_tick = lambda: lab.time > mended and lab.arm.mend()

    (outcome,) = play(lab.env, [EPISODE], Rising(flicker), seed=0)
    assert outcome.steps == 12 and steps.count(0) == 2
    facts = lab.env.facts()["robot"]
    assert (facts["restarts"], facts["holds"]) == (1, {"stale_frame": 1})


@pytest.mark.parametrize(("part", "cause"), [("state", "state is"), ("scene", "camera 'scene'")])
def test_with_nobody_there_a_lasting_fault_ends_the_run_with_its_cause(part, cause):
    lab = Lockstep(robot_config("robot.connect_s=1"))
    with pytest.raises(RunError, match=f"cannot be armed.*{cause}"):
        play(lab.env, [EPISODE], Rising(lambda playing: lab.arm.fail(part)), seed=0)


def test_a_person_takes_over_and_what_they_did_is_reported_and_recorded():
    lab, kept = Lockstep(robot_config(*CLOCK)), []
    lab.env = Recorder(lab.env, kept.append, "policy")
    lab.env.reset([0], [EPISODE])
    began = lab.time

    def operate():
        if 0.15 < lab.time - began < 0.35:
            lab.bridge.driver.twist = Twist(lab.time, np.array([0, 2.0, 0, 0, 0, 0]))
        elif lab.time - began > 0.35:
            lab.bridge.driver.twist = Twist(lab.time, np.full(6, 0.01))  # a joystick at rest
        if lab.time - began > 0.75:
            lab.bridge.say("success")

    lab.each_tick = operate
    first, last = step(lab, UP, 10), step(lab, UP, 10)
    by_person = [False, False, True, True, True, True]  # a stick at its centre keeps control for 0.25 s
    assert first.steps[0] == 6 and first.intervened[0, :6].tolist() == by_person  # the rest of the chunk is dropped
    assert last.rewards[0].tolist().index(1) == 1 and not last.intervened.any()
    # 0.1 m/s for 0.1 s is a fifth of a unit: what is recorded is what the speed limit executes.
    np.testing.assert_allclose(first.actions[0, 2], [0, 0.2, 0, 0, 0, 0, -1], atol=1e-6)
    assert -1e-9 < last.ages["scene"] <= 0.03
    (found,) = kept
    seen, actions = found.observations(include_final=True), found.actions
    assert (found.episode, found.success, len(seen)) == (EPISODE, True, 9)
    assert found.intervened.tolist() == [*by_person, False, False] and (found.proposed == np.float32(UP)).all()
    assert np.flatnonzero(found.chunk_starts).tolist() == [0, 6]
    assert (actions[:6] == first.actions[0, :6]).all() and (actions[6] == UP).all()
    assert (seen.images["wrist"][-1] == last.observation.images["wrist"]).all()


def test_force_torque_and_velocity_are_observed():
    lab, _ = started(*CLOCK)
    lab.arm.push((0.0, 3.0, 0.0))
    state = step(lab, [0.1, 0, 0, 0, 0, 0, -1], 15).observation.state  # 5 mm in each 0.1 s
    assert state["eef_force"][0] == pytest.approx([0, 3, 0], abs=0.3)
    assert state["eef_vel"][0, :3] == pytest.approx([0.05, 0, 0], abs=0.005)
    assert np.abs(state["eef_torque"]).max() < 0.1


def test_a_success_with_a_persons_help_is_not_the_policys():
    lab = Lockstep(robot_config(*CLOCK))
    (outcome,) = play(lab.env, [EPISODE], Rising(lambda p: lab.bridge.say("success" if p.steps == 2 else "left")), 0)
    assert (outcome.success, outcome.steps) == (False, 3) and "a person helped: 1" in lab.env.facts()["caveats"][0]


def test_keep_records_a_failure_and_discard_records_nothing():
    lab, kept, words = Lockstep(robot_config()), [], iter(["", "discard", "", "", "keep"])
    play(Recorder(lab.env, kept.append, "policy"), [EPISODE], Rising(lambda _: lab.bridge.say(next(words))), 0)
    assert [(len(each), each.success, each.terminated) for each in kept] == [(3, False, True)]


def test_another_judges_success_is_recorded_and_rests_the_arm():
    lab, kept = Lockstep(robot_config()), []
    judged = ClassifiedEnv(lab.env, SimpleNamespace(verdicts=lambda seen: np.ones(1, bool)))
    play(Recorder(judged, kept.append, "policy", trusts_detector=True), [EPISODE], Rising(), 0)
    lab.sleep(2.0)
    assert [each.success for each in kept] == [True] and lab.env.client.status().fault is None


def test_the_virtual_operator_solves_the_task_by_joystick():
    lab = Lockstep(robot_config())
    lab.env.teleoperate()
    kept = []
    play(Recorder(lab.env, kept.append, "person"), [EPISODE], Expert(lab.env, 0.0), 0)
    assert [(each.success, each.intervened.all()) for each in kept] == [(True, True)]


def test_a_halt_from_another_thread_holds_the_arm_and_ends_the_run():
    lab, _ = started()
    lab.each_tick = lambda: lab.env.halt("The learner died.")
    with pytest.raises(RunError, match="The learner died"):
        step(lab, UP)
    assert lab.bridge.report(lab.time, False).mode.value == "holding"


def test_a_gripper_command_that_was_put_off_is_dropped_when_the_episode_ends():
    lab, _ = started("robot.gripper.interval_s=2", *CLOCK)
    lab.sleep(2.0)
    step(lab, [0] * 6 + [1])
    at(lab, keep=lab.time)
    step(lab, [0] * 6 + [-1])
    lab.sleep(3.0)
    assert lab.env.client.status().width < 0.01


@pytest.mark.parametrize("judge", ["operator", "classifier"])
def test_an_episode_that_ends_in_a_reflex_is_a_failure_whoever_sees_a_success(judge):
    lab = Lockstep(robot_config())
    agreeable = SimpleNamespace(inputs=SimpleNamespace(check=bool), verdicts=lambda _: np.array([True]))
    env = ClassifiedEnv(lab.env, agreeable) if judge == "classifier" else lab.env
    env.reset([0], [EPISODE])
    lab.arm.fail("reflex")
    lab.bridge.say("success" if judge == "operator" else "")
    last = env.step([0], UP[None, None])
    assert last.terminated[0] and not last.success[0] and not last.rewards.any()


def test_a_verdict_before_a_demonstration_has_begun_is_forgotten():
    lab = Lockstep(robot_config(*ATTENDED))
    lab.env.teleoperate()
    at(lab, arm=0.0, go=0.5, success=7.0, up=8.0)
    lab.env.reset([0], [EPISODE])
    assert lab.time >= 8.0 and not step(lab, UP).terminated[0]


def test_an_observation_has_the_newest_frames_though_they_are_resized_early():
    lab, _ = started(*CLOCK)
    for _ in range(6):  # steps meet the cameras in every phase
        seen = step(lab, UP).observation
        for role, frame in lab.bridge.driver.frames.items():
            assert seen.images[role].tobytes() == frame.data
    assert lab.bridge.report(lab.time, True).frames == {}  # none is sent twice


def test_a_dry_run_needs_no_box():
    lab, _ = started("robot.safety.dry_run=true", "robot.safety.box_low=null", "robot.safety.box_high=null")
    assert step(lab, UP, 2).steps[0] == 2
