"""The robot as an environment, through the real bridge and safety layer, on a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.lockstep import Lockstep, robot_config
from vla_rl.contracts import Episode, InputError, RunError
from vla_rl.contracts.errors import EpisodeLost
from vla_rl.data.recording import Expert
from vla_rl.rollout.play import Actor, play
from vla_rl.success.reward import ClassifiedEnv
from vla_rl_robot.driver import Twist

EPISODE = Episode("pick_place", 0, "val", 0)
UP = np.array([0, 0, 0.4, 0, 0, 0, -1], np.float32)
ATTENDED = "robot.unattended=false", "robot.reset.wait=false"


def started(*arguments):
    lab = Lockstep(robot_config(*arguments))
    return lab, lab.env.reset([0], [EPISODE])


def step(lab, action, times=1):
    return lab.env.step([0], np.tile(np.float32(action), (1, times, 1)))


def at(lab, **moments):
    """The operator says each word at its time."""
    waiting = dict(moments)

    def operate():
        for word in [word for word, time in waiting.items() if lab.time >= time]:
            lab.bridge.say(word)
            del waiting[word]

    lab.each_tick = operate


def poses(lab, since=0.0):
    return np.array([value for time, kind, value in lab.sent if kind == "pose" and time > since])


class Rising(Actor):
    def __init__(self, before_each=lambda playing: None):
        self._before_each = before_each

    def act(self, observation, playing):
        self._before_each(playing[0])
        return UP[None, None]


def test_nothing_is_sent_until_the_operator_arms_and_no_episode_begins_before_go():
    lab = Lockstep(robot_config("robot.unattended=false"))
    at(lab, arm=3.0, go=9.0)
    lab.env.reset([0], [EPISODE])
    assert 3.0 <= lab.sent[0][0] < 3.05 and lab.time > 9.0


def test_a_dry_run_sends_nothing_and_shows_what_it_would(capsys):
    lab, first = started("robot.safety.dry_run=true")
    last = step(lab, UP, 3).observation
    assert lab.sent == [] and np.allclose(last.state["eef_pos"], first.state["eef_pos"], atol=1e-3)
    shown = capsys.readouterr().out.splitlines()[-1].partition("would send [")[2].split()
    assert float(shown[2]) == pytest.approx(first.state["eef_pos"][0, 2] + 0.02, abs=2e-3)


@pytest.mark.parametrize("gain", [1, 1.5])
def test_a_late_delta_starts_from_its_own_observation(gain):
    lab, _ = started(f"robot.gain={gain}", "robot.safety.policy_timeout=5")
    seen = step(lab, UP).observation.state["eef_pos"][0]
    lab.sleep(1.0)
    assert lab.arm.tool()[2] > seen[2] + 0.005  # it has gone on meanwhile
    step(lab, [0.2, -0.4, 0, 0, 0, 0, -1])
    lab.sleep(1.0)
    assert poses(lab)[-1, :3] == pytest.approx(seen + gain * np.array([0.01, -0.02, 0]), abs=1e-6)
    assert lab.env.facts()["robot"]["pauses"] == 1


@pytest.mark.parametrize("speed, share", [(0.6, None), (0.05, 0.25)])
def test_an_arm_that_covers_little_of_what_is_asked_is_reported(speed, share):
    lab, _ = started("robot.max_steps=15", "robot.gain=1.5", f"robot.safety.translation_speed={speed}")
    step(lab, [0, 0.4, 0, 0, 0, 0, -1], 15)  # 0.2 m/s
    facts = lab.env.facts()
    assert any("raise robot.gain" in each for each in facts["caveats"]) == (share is not None)
    assert share is None or facts["robot"]["covered"] == pytest.approx(share, abs=0.03)


def test_rotations_are_about_the_bases_axes_and_add_up():
    lab, first = started()
    step(lab, [0, 0, 0, 0.1, -0.05, 0.2, -1], 2)
    last = step(lab, [0, 0, 0, 0, 0, 0, -1], 8).observation
    wanted = Rotation.from_rotvec([0.1, -0.05, 0.2]) * Rotation.from_quat(first.state["eef_quat"][0])
    assert (Rotation.from_quat(last.state["eef_quat"][0]) * wanted.inv()).magnitude() < 0.01


@pytest.mark.parametrize("angle", [np.pi - 0.2, np.pi + 0.2, -np.pi + 0.2])
def test_an_absolute_pose_is_reached_on_either_side_of_half_a_turn(angle):
    units = "robot.action.metres_per_unit=1", "robot.action.radians_per_unit=1"
    lab, _ = started("robot.action.mode=absolute", *units)
    last = step(lab, [0.5, 0.1, 0.3, angle, 0, 0, -1], 12).observation
    assert last.state["eef_pos"][0] == pytest.approx([0.5, 0.1, 0.3], abs=2e-3)
    assert (Rotation.from_quat(last.state["eef_quat"][0]) * Rotation.from_rotvec([-angle, 0, 0])).magnitude() < 0.01


@pytest.mark.parametrize("slowdown", [1, 2])
def test_joint_velocities_cover_the_same_angle_at_any_slowdown(slowdown):
    joints = "robot.action={space: joint, mode: velocity, rate_hz: 15, radians_per_unit: 1}"
    lab, first = started(joints, f"robot.slowdown={slowdown}")
    began = lab.time
    step(lab, [0.3, 0, 0, 0, 0, 0, -0.15, -1], 15)
    assert lab.time - began == pytest.approx(slowdown)
    moved = step(lab, [0] * 7 + [-1], 10).observation.state["joint_pos"] - first.state["joint_pos"]
    assert moved[0] == pytest.approx([0.3, 0, 0, 0, 0, 0, -0.15], abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_no_actions_take_a_command_out_of_the_box_or_above_the_speed(seed):
    box = "robot.safety.box_low=[0.4,-0.1,0.15]", "robot.safety.box_high=[0.55,0.1,0.25]"
    lab, _ = started(*box, "robot.safety.translation_speed=0.1", "robot.gain=5", "robot.max_steps=60")
    began, rng = lab.time, np.random.default_rng(seed)
    for _ in range(6):
        step(lab, rng.normal(size=7) * rng.choice([1, 1e30]) * [1, 1, 1, 0, 0, 0, 1], 9)
    sent = poses(lab, began)[:, :3]
    assert (sent >= np.array([0.4, -0.1, 0.15]) - 1e-9).all() and (sent <= np.array([0.55, 0.1, 0.25]) + 1e-9).all()
    assert 0.09 < np.linalg.norm(np.diff(sent, axis=0), axis=1).max() / 0.01 <= 0.1 + 1e-9


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_action_that_is_not_finite_holds_the_arm_and_ends_the_run(value):
    lab, _ = started()
    with pytest.raises(RunError, match="non-finite"):
        step(lab, UP + value)
    lab.sleep(0.02)
    assert "not finite" in str(lab.env.client.status().fault)


def test_a_stop_holds_the_measured_pose_and_fails_the_episode():
    lab, _ = started("robot.safety.translation_speed=0.1")
    at(lab, stop=(stopped := lab.time + 0.45))
    last = step(lab, UP, 10)
    assert (last.steps[0], last.terminated[0], last.success[0]) == (5, True, False)
    lab.sleep(1.0)
    held = poses(lab, stopped + 0.01)
    assert np.ptp(held, axis=0).max() < 0.006  # the servos' lag at that speed
    assert np.ptp(held[15:], axis=0).max() == 0 and np.linalg.norm(lab.arm.tool() - held[-1, :3]) < 1e-3


def test_a_silent_policy_is_held_and_its_late_action_is_not_obeyed_even_after_arming():
    lab, _ = started()
    step(lab, UP)
    lab.sleep(0.45)  # 0.55 s since the action
    at(lab, arm=lab.time)
    lab.sleep(0.2)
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
            lab.each_tick = lambda: lab.time > mended and lab.arm._failed.clear()

    (outcome,) = play(lab.env, [EPISODE], Rising(flicker), seed=0)
    assert outcome.steps == 12 and steps.count(0) == 2
    facts = lab.env.facts()["robot"]
    assert (facts["restarts"], facts["holds"]) == (1, {"stale_frame": 1})


@pytest.mark.parametrize(("part", "cause"), [("state", "state is"), ("scene", "camera 'scene'")])
def test_with_nobody_there_a_lasting_fault_ends_the_run_with_its_cause(part, cause):
    lab = Lockstep(robot_config("robot.connect_s=1"))
    with pytest.raises(RunError, match=f"cannot be armed.*{cause}"):
        play(lab.env, [EPISODE], Rising(lambda playing: lab.arm.fail(part)), seed=0)


def test_after_a_reflex_arming_alone_does_nothing():
    lab = Lockstep(robot_config(*ATTENDED))
    at(lab, arm=0.0)
    lab.env.reset([0], [EPISODE])
    lab.arm.fail("reflex")
    assert step(lab, UP, 5).terminated[0]
    began = lab.time
    lab.each_tick = lambda: lab.bridge.say("recover" if 3.0 <= lab.time - began < 3.015 else "arm")
    lab.env.reset([0], [EPISODE])
    recoveries = [time - began for time, kind, _ in lab.sent if kind == "recover"]
    assert recoveries and 3.0 <= min(recoveries) < lab.time - began
    assert np.ptp(poses(lab, began)[:290], axis=0).max() < 2e-3


def test_pressing_on_the_table_trips_the_force_limit():
    lab, _ = started("robot.safety.max_force=25", "robot.safety.box_low=[0.25,-0.35,-0.1]")
    last = step(lab, [0, 0, -0.5, 0, 0, 0, -1], 40)
    assert last.terminated[0] and lab.env.facts()["robot"]["holds"] == {"force": 1}
    assert last.observation.state["eef_pos"][0, 2] < 0.06


def test_the_gripper_is_told_only_changes_and_no_faster_than_it_may_be():
    lab, _ = started("robot.gripper.interval_s=0.5")
    began = lab.time
    for close in [1, -1] * 10:
        step(lab, [0] * 6 + [close])
    times, values = zip(
        *((time, value) for time, kind, value in lab.sent if kind == "grip" and time > began), strict=True
    )
    assert len(times) >= 3 and np.diff(times).min() >= 0.5 - 1e-9 and np.diff(values).all()


def test_a_person_takes_over_and_what_they_did_is_reported_and_recorded():
    lab, kept = Lockstep(robot_config()), []
    lab.env.record(lambda *episode: kept.append(episode))
    lab.env.reset([0], [EPISODE])
    began = lab.time

    def operate():
        if 0.15 < lab.time - began < 0.35:
            lab.bridge.driver.twist = Twist(lab.time, np.array([0, 2.0, 0, 0, 0, 0]))
        elif lab.time - began > 0.35:
            lab.bridge.driver.twist = Twist(lab.time, np.full(6, 0.01))  # a joystick at rest
        if lab.time - began > 0.55:
            lab.bridge.say("success")

    lab.each_tick = operate
    last = step(lab, UP, 8)
    by_person = [False, False, True, True, False, False]
    assert last.intervened[0].tolist() == [*by_person, False, False] and last.rewards[0].tolist().index(1) == 5
    assert last.actions[0, 2].tolist() == [0, 1, 0, 0, 0, 0, -1] and (last.actions[0, 4] == UP).all()
    assert -1e-9 < last.ages["scene"] <= 0.03
    ((episode, seen, actions, success, intervened),) = kept
    assert (episode, success, len(seen), intervened.tolist()) == (EPISODE, True, 7, [*by_person, False])
    assert (actions[:6] == last.actions[0, :6]).all() and (
        seen.images["wrist"][-1] == last.observation.images["wrist"]
    ).all()


def test_a_success_with_a_persons_help_is_not_the_policys():
    lab = Lockstep(robot_config())
    (outcome,) = play(lab.env, [EPISODE], Rising(lambda p: lab.bridge.say("success" if p.steps == 2 else "left")), 0)
    assert (outcome.success, outcome.steps) == (False, 3) and "a person helped: 1" in lab.env.facts()["caveats"][0]


def test_keep_records_a_failure_and_discard_records_nothing():
    lab, kept, words = Lockstep(robot_config()), [], iter(["", "discard", "", "", "keep"])
    lab.env.record(lambda episode, seen, actions, success, _: kept.append((len(seen), success)))
    play(lab.env, [EPISODE], Rising(lambda _: lab.bridge.say(next(words))), 0)
    assert kept == [(4, False)]


def test_another_judges_success_is_recorded_and_rests_the_arm():
    lab, kept = Lockstep(robot_config()), []
    lab.env.record(lambda episode, seen, actions, success, _: kept.append(success))
    lab.env.reset([0], [EPISODE])
    step(lab, UP)
    lab.env.accept(0)
    lab.sleep(2.0)
    assert kept == [True] and lab.env.client.status().fault is None


def test_a_scripted_reset_passes_its_waypoints_and_ends_at_the_simulators_start():
    lab, first = started("robot.reset.path=[[0.6,0.2,0.35],[0.35,-0.2,0.3]]")
    nearest = [np.linalg.norm(poses(lab)[:, :3] - point, axis=1) for point in ([0.6, 0.2, 0.35], [0.35, -0.2, 0.3])]
    assert max(each.min() for each in nearest) < 2e-3 and nearest[0].argmin() < nearest[1].argmin()
    assert first.state["eef_pos"][0] == pytest.approx(lab.arm.start_of(EPISODE)[0][:3], abs=2e-3)


def test_a_blocked_reset_gives_up_and_says_so():
    lab = Lockstep(robot_config("robot.safety.translation_lead=0.04", "robot.reset.path=[0.6,0.2,0.35]"))
    lab.arm.receive = lambda kind, value: None
    with pytest.raises(RunError, match="a reset that is blocked"):
        lab.env.reset([0], [EPISODE])


def test_the_virtual_operator_solves_the_task_by_joystick():
    lab = Lockstep(robot_config("robot.max_steps=120"))
    lab.env.teleoperate()
    kept = []
    lab.env.record(lambda episode, seen, actions, success, intervened: kept.append((success, intervened[:-1].all())))
    play(lab.env, [EPISODE], Expert(lab.env, 0.0), 0)
    assert kept == [(True, True)]


def test_a_halt_from_another_thread_holds_the_arm_and_ends_the_run():
    lab, _ = started()
    lab.each_tick = lambda: lab.env.halt("The learner died.")
    with pytest.raises(RunError, match="The learner died"):
        step(lab, UP)
    assert lab.bridge.report(lab.time, False).mode.value == "holding"


def test_an_armed_arm_drives_to_its_start_only_once_the_operator_has_been_told_and_says_go(capsys):
    lab = Lockstep(robot_config("robot.unattended=false"))
    lab.bridge.say("arm")  # early, while the policy loads
    lab.sleep(0.1)
    lab.each_tick = lambda: lab.time > 4.0 and lab.bridge.say("go")
    lab.env.reset([0], [EPISODE])
    assert "the arm drives to its start. Stand clear." in capsys.readouterr().out
    assert np.ptp(poses(lab)[:390], axis=0).max() < 1e-9 < np.ptp(poses(lab), axis=0).max()


def test_an_arm_that_hangs_below_its_target_does_not_sink_while_it_is_moved_sideways():
    lab, first = started()
    receive = lab.arm.receive
    lab.arm.receive = lambda kind, value: receive(kind, value - 0.003 * np.eye(7)[2] if kind == "pose" else value)
    last = step(lab, [0, 0.1, 0, 0, 0, 0, -1], 20).observation
    assert (last.state["eef_pos"] - first.state["eef_pos"])[0, 2] == pytest.approx(-0.003, abs=1.5e-3)


def test_a_gripper_command_that_was_put_off_is_dropped_when_the_episode_ends():
    lab, _ = started("robot.gripper.interval_s=2")
    lab.sleep(2.0)
    step(lab, [0] * 6 + [1])
    at(lab, keep=lab.time)
    step(lab, [0] * 6 + [-1])
    lab.sleep(3.0)
    assert [value for _, kind, value in lab.sent if kind == "grip"][-1]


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
    at(lab, arm=0.0, success=5.0, up=6.0)
    lab.env.reset([0], [EPISODE])
    assert lab.time >= 6.0 and not step(lab, UP).terminated[0]


def test_a_rehearsal_whose_box_leaves_out_the_start_says_so():
    with pytest.raises(InputError, match="outside the box"):
        started("robot.safety.box_high=[0.72,0.35,0.06]")


def test_an_observation_has_the_newest_frames_though_they_are_resized_early():
    lab, _ = started()
    for _ in range(6):  # steps meet the cameras in every phase
        seen = step(lab, UP).observation
        for role, frame in lab.bridge.driver.frames.items():
            assert seen.images[role].tobytes() == frame.data
    assert lab.bridge.report(lab.time, True).frames == {}  # none is sent twice
