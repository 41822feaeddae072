"""Each driver against a peer that shares none of its logic."""

import subprocess

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.robot.ros.lab import COLOUR, FORCE, JOINTS, PICTURE, PYTHONS, RAW, TORQUE, TURN, XYZ, only, until, warned
from vla_rl.contracts import Episode, InputError
from vla_rl_robot.safety import Mode, Reason

pytestmark = pytest.mark.slow


def test_an_observation_is_what_the_arm_and_cameras_published(lab):
    env = lab.start().open()
    lab.arm()
    seen = env.reset([0], [Episode(env.spec.suite, 0, "train", 0)])
    np.testing.assert_allclose(seen.state["eef_pos"][0], XYZ)
    assert (Rotation.from_quat(seen.state["eef_quat"][0]) * TURN.inv()).magnitude() < 1e-6
    np.testing.assert_allclose(seen.state["joint_pos"][0], JOINTS)
    np.testing.assert_allclose(seen.state["finger_pos"][0], [0.0305, -0.0305])
    np.testing.assert_array_equal(seen.images["scene"][0], PICTURE)
    np.testing.assert_allclose(seen.images["wrist"][0], np.broadcast_to(COLOUR, (16, 16, 3)), atol=3)


def test_force_and_torque_are_the_surroundings_on_the_tool(lab):
    frames = ["stiffness", "base"] if lab.version == 2 else [None]
    lab.start()
    for frame in frames:
        topic = (
            [f"robot.wrench_topic=/franka_robot_state_broadcaster/external_wrench_in_{frame}_frame"] if frame else []
        )
        env, state = lab.open(*topic), lab.status().state  # there is no tare before arming
        np.testing.assert_allclose([state.force, state.torque], [FORCE, TORQUE], atol=1e-9)
        env.close()


def test_targets_flow_only_from_arming_and_end_in_a_hold(lab):
    lab.start().peer("word", text="arm")  # latched
    env = lab.open()
    assert lab.settle().mode is Mode.DISARMED
    assert not any(lab.peer().values())

    turned, moved = Rotation.from_rotvec([0.02, -0.05, 0.08]) * TURN, np.add(XYZ, [0.01, -0.005, -0.015])

    def last_is(xyz, turn=None):
        """The peer never follows, and a hold may take a turn that it has not made for the sag of a load."""
        last = (lab.peer()["target"] or [None])[-1]
        if last is None or not np.allclose(last["xyz"], xyz, atol=1e-5):
            return False
        assert last["frame"] == {1: "panda_link0", 2: "base"}[lab.version]
        return turn is None or (Rotation.from_quat(last["wxyz"], scalar_first=True) * turn.inv()).magnitude() < 1e-4

    def move():
        lab.arm()
        epoch = lab.settle().epoch
        until(lambda: last_is(moved, turned), lambda: lab.tell("act", epoch, np.r_[moved, turned.as_quat()]))

    move()
    lab.peer("stop")
    assert lab.wait(lambda report: report.mode is Mode.HOLDING).fault.reason is Reason.STOP
    until(lambda: last_is(XYZ))
    move()
    env.close()
    until(lambda: last_is(XYZ))


def test_the_gripper_gets_goals_and_a_failed_one_holds_the_arm_with_the_server_s_reason(lab):
    lab.start().peer(fingers=[0.04, 0.04], grasp_error="Nothing to grasp.")
    lab.open("robot.gripper.speed=0.05", "robot.gripper.force=33")
    lab.tell("grip", lab.arm(), True)
    assert "Nothing to grasp" in str(lab.wait(lambda report: report.mode is Mode.HOLDING).fault)
    assert lab.peer(grasp_error="")["grasp"] == [[0.0, 0.05, 33.0, 0.08, 0.08]] * 3
    epoch = lab.arm()
    lab.tell("grip", epoch, True)
    lab.wait(lambda report: report.holds_object)  # the fingers stand still, so only the result tells
    lab.tell("grip", epoch, False)
    assert until(lambda: lab.peer()["move"])[0] == [0.08, 0.05] and len(lab.peer()["grasp"]) == 4


def test_a_reflex_a_user_stop_and_guiding_each_need_recovery(lab):
    lab.start().open()
    for mode in (4, 5, 3):
        lab.arm()
        before = len(lab.peer(mode=mode)["recover"])
        lab.wait(lambda report: report.mode is Mode.REFLEX)
        lab.peer("word", text="arm")
        assert lab.settle().mode is Mode.REFLEX and len(lab.peer()["recover"]) == before
        lab.peer("word", text=" Recover\n")
        lab.wait(lambda report: report.mode is Mode.HOLDING)
        assert len(lab.peer()["recover"]) == before + 1


def test_a_twist_and_a_joystick_steer_and_buttons_speak_when_pressed(lab):
    buttons = "robot.joy_buttons.arm=0", "robot.joy_buttons.success=1", "robot.joy_buttons.stop=2"
    lab.start().open("robot.joy_axes=[1,0,2,null,null,3]", "robot.joy_scales=[1,-1,1,1,1,0.5]", *buttons)

    def steers(motion, order, **arguments):
        def arrived(report):
            return report.twist is not None and np.allclose(report.twist.motion, motion)

        return lab.wait(arrived, lambda: lab.peer(order, **arguments))

    def press(level, *down):
        return steers([0, 0, level, 0, 0, 0], "joy", axes=[0, 0, level, 0], buttons=down)

    steers([0.1, 0.2, 0.3, -0.4, 0.5, 0.6], "twist", values=[0.1, 0.2, 0.3, -0.4, 0.5, 0.6])
    steers([0] * 6, "joy", axes=[1, 1, 1, 1], buttons=[1, 1, 0])  # triggers at rest
    steers([0, 0, 0.05, 0, 0, 0], "joy", axes=[0, 0, 0.05, 0], buttons=[1, 1, 0])
    steers([0.5, -0.25, -1, 0, 0, 0.375], "joy", axes=[0.25, 0.5, -1, 0.75], buttons=[1, 1, 0])
    assert not lab.words and lab.settle().mode is Mode.DISARMED
    for level, down in enumerate([(0, 0, 0), (1, 1, 0), (1, 1, 0)]):
        press(level / 4, *down)
    lab.wait(lambda report: report.mode is Mode.RUNNING)
    assert lab.words.count("success") == 1
    press(1, 0, 0, 1)
    assert lab.wait(lambda report: report.mode is Mode.HOLDING).fault.reason is Reason.STOP


def test_old_and_malformed_messages_are_not_fresh(lab, capfd):
    lab.start().open()
    lab.peer(age={"wrist": 100, "scene": None, "pose" if lab.version == 1 else "joints": 200})
    report = lab.wait(lambda report: report.time - max(report.frames["wrist"].stamp, report.state.stamp) > 90)
    assert report.time - report.state.stamp > 190 and report.time - report.frames["scene"].stamp < 90

    lab.peer(age={}, raw={**RAW, "data": RAW["data"][:100]})
    warned(capfd, "/scene/image_raw: a message was dropped: 50 bytes")
    last = lab.status().frames["scene"].stamp
    assert lab.settle().frames["scene"].stamp == last
    lab.peer(raw=RAW)
    lab.wait(lambda report: report.frames["scene"].stamp > last)


def test_a_dry_run_advertises_nothing_and_untrusted_stamps_are_ignored(lab):
    lab.start(["controller"]).peer(age=dict.fromkeys(["pose", "fingers", "scene"], -1000))
    lab.open("robot.safety.dry_run=true", "robot.trust_stamps=false")
    epoch = lab.arm()
    lab.tell("act", epoch, np.r_[XYZ, TURN.as_quat()], True)
    assert lab.settle().mode is Mode.RUNNING
    assert not any(lab.peer("controllers").values())


def test_by_default_the_network_can_stop_the_arm_and_do_nothing_else(lab, capfd):
    lab.start().open("robot.operator_topic=null", "robot.twist_topic=null", topics=["stop", "word"])
    until(lambda: lab.peer("word", text="arm") and "only 'stop' is heard" in capfd.readouterr().err)
    for word in ("arm", "success", "up"):
        lab.peer("word", text=word)
    lab.peer("twist", values=[1.0] * 6)
    report = lab.a_moment_later()
    assert report.mode is Mode.DISARMED and report.twist is None and not lab.words
    for order, arguments in (("word", {"text": "stop"}), ("stop", {})):
        lab.wait(lambda report: report.mode is Mode.RUNNING, lambda: lab.tell("say", "arm"))
        lab.peer(order, **arguments)
        assert lab.wait(lambda report: report.mode is Mode.HOLDING).fault.reason is Reason.STOP


def test_what_is_missing_is_named_and_the_state_flows_meanwhile(lab):
    lab.start([]).open()
    lab.refusal("'cartesian_impedance_controller' is in")  # inactive, or initialized
    lab.peer("start", part="controller")
    lab.refusal("/franka_gripper/move (robot.move_action)")
    lab.peer("start", part="gripper")
    lab.arm()
    lab.peer(age={"fingers": 100})
    held = lab.wait(lambda report: report.mode is Mode.HOLDING)
    assert held.fault.reason is Reason.UNAVAILABLE and "gripper is silent" in str(held.fault)
    lab.wait(lambda report: report.state.stamp > held.time)


@only(1)
def test_a_word_that_is_latched_after_the_start_is_heard_as_from_rostopic(lab):
    lab.start().open()
    script = (
        "import rospy, std_msgs.msg; rospy.init_node('rostopic', anonymous=True)\n"
        "rospy.Publisher('/vla_rl/operator', std_msgs.msg.String, latch=True, queue_size=1).publish('arm'); input()"
    )
    with subprocess.Popen([PYTHONS[1], "-c", script], stdin=subprocess.PIPE) as rostopic:
        lab.wait(lambda report: report.mode is Mode.RUNNING)
        rostopic.communicate(b"\n")


@only(2)
def test_joint_velocities_and_crisp_s_gripper_need_no_franka_msgs(lab):
    joint = "robot.action.space=joint", "robot.action.mode=velocity"
    lab.start(controller="joint_impedance_controller").peer(fingers=[0.04, 0.04])
    with pytest.raises(InputError, match=r"need franka_msgs.*robot.gripper_topic"):
        lab.open(franka_msgs=False)
    with pytest.raises(InputError, match=r"controller_manager_msgs.*robot.controller_manager=null"):
        lab.open("robot.gripper_topic=/gripper", franka_msgs=False)
    lab.open(*joint, "robot.gripper_topic=/gripper", "robot.controller_manager=null", franka_msgs=False)
    epoch, velocity = lab.arm(), np.array([0.1, 0, -0.05, 0, 0, 0, 0.2])

    def moved():
        return next((each for each in lab.peer()["joint_target"] if each[1][6] > JOINTS[6] + 0.03), None)

    names, angles = until(moved, lambda: lab.tell("act", epoch, velocity))
    assert names == [f"fr3_joint{number}" for number in range(1, 8)]
    way = np.subtract(angles, JOINTS)
    np.testing.assert_allclose(way / way[6], velocity / velocity[6], atol=0.05)
    lab.tell("grip", epoch, True)
    assert until(lambda: lab.peer()["gripper"])[0] == [0.0]
    lab.peer(fingers=[0.0, 0.0])
    lab.wait(lambda report: report.width == 0 and not report.gripping)
    until(lambda: lab.peer()["gripper"][-1] == [1.0], lambda: lab.tell("grip", lab.arm(), False))
    assert not lab.peer()["target"]
