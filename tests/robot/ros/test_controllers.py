"""The controller behind each driver: its lifecycle, its stiffness, and who else is on its topic."""

import subprocess

import numpy as np
import pytest

from tests.robot.ros.lab import PYTHONS, TURN, XYZ, only, until, warned
from vla_rl.contracts import InputError
from vla_rl_robot.safety import Mode, Reason

pytestmark = pytest.mark.slow
OURS = "cartesian_impedance_controller"
GUIDED = [0.45, -0.05, 0.38]
RECORDER = (
    "import rospy, geometry_msgs.msg; rospy.init_node('recorder')\n"
    f"rospy.Subscriber('/{OURS}/equilibrium_pose', geometry_msgs.msg.PoseStamped, lambda _: print(flush=True)); input()"
)


def sees(lab, mode):
    return lab.wait(lambda report: report.mode is mode)


def count_stands(lab):
    """Whether no more targets come."""
    lab.a_moment_later()
    before = len(lab.peer()["target"])
    lab.a_moment_later()
    return len(lab.peer()["target"]) == before


def test_an_inactive_controller_holds_the_arm_and_gets_no_targets(lab):
    lab.start().open()
    lab.arm()
    until(lambda: lab.peer()["target"])
    lab.peer("deactivate")
    assert sees(lab, Mode.HOLDING).fault.reason is Reason.UNAVAILABLE
    assert count_stands(lab)


def test_an_arm_that_was_moved_while_its_controller_was_inactive_is_armed_where_it_is(lab):
    lab.start().open()
    lab.arm()
    lab.peer("deactivate")
    sees(lab, Mode.HOLDING)
    moved, matrix = np.add(XYZ, [0, 0.02, 0]), np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = TURN.as_matrix(), moved
    lab.peer(xyz=moved.tolist(), matrix=matrix.tolist())
    lab.wait(lambda report: np.allclose(report.state.pose[:3], moved))
    sent = len(lab.peer("activate")["target"])
    lab.arm()
    np.testing.assert_allclose(until(lambda: lab.peer()["target"][sent:])[0]["xyz"], moved)


def test_a_recorder_does_not_count_as_the_controller(lab):
    lab.start().open()
    lab.arm()
    if lab.version == 2:
        lab.peer("start", part="recorder")
    else:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        recorder = lab.enter_context(subprocess.Popen([PYTHONS[1], "-c", RECORDER], **pipes))
        lab.callback(recorder.kill)
        lab.peer("stop")
        recorder.stdout.readline()
        lab.arm()
    lab.peer("unsubscribe")
    sees(lab, Mode.HOLDING)
    lab.refusal({1: "is not connected to", 2: "does not subscribe to"}[lab.version])


@only(2)
@pytest.mark.parametrize("distribution", ["jazzy", "humble"])
def test_a_reflex_is_seen_without_a_mode_and_recovery_starts_where_the_arm_was_guided(lab, distribution):
    lab.start().open()
    lab.arm()
    lab.peer("reflex", distribution=distribution)
    sees(lab, Mode.REFLEX)
    assert count_stands(lab)
    sent = len(lab.peer(xyz=GUIDED)["target"])
    lab.tell("say", "recover")
    sees(lab, Mode.HOLDING)
    lab.arm()
    heard = lab.peer("pending")
    broadcasters = ["activate pose_broadcaster", "activate franka_robot_state_broadcaster"]
    first, last = ([], broadcasters) if distribution == "jazzy" else ([f"deactivate {OURS}"], [])
    assert heard["steps"] == [*first, "recover", "activate hardware", *last, f"activate {OURS}"]
    assert heard["result"] == GUIDED
    np.testing.assert_allclose([each["xyz"] for each in heard["target"][sent:]] - np.array(GUIDED), 0, atol=1e-9)


@only(2)
def test_a_clock_that_stands_still_is_a_reflex_even_without_a_controller_manager(lab):
    lab.start().open("robot.controller_manager=null")
    lab.arm()
    lab.peer("reflex", distribution="humble")
    reflex = sees(lab, Mode.REFLEX)
    assert lab.a_moment_later().state.stamp < reflex.time


@only(2)
def test_a_recovery_that_fails_says_why_and_can_be_repeated(lab, capfd):
    lab.start().open()
    lab.arm()
    lab.peer("reflex", distribution="jazzy")
    lab.peer(recovers=False)
    sees(lab, Mode.REFLEX)
    lab.tell("say", "recover")
    warned(capfd, "error_recovery did not succeed")
    assert lab.a_moment_later().state.reflex and lab.peer(recovers=True)["steps"] == ["recover"]
    lab.tell("say", "recover")
    sees(lab, Mode.HOLDING)


@only(2)
def test_a_second_publisher_holds_the_arm_and_keeps_recovery_from_activating_the_controller(lab, capfd):
    lab.start().open()
    lab.arm()
    lab.peer("start", part="rival")
    assert "Another node publishes" in str(sees(lab, Mode.HOLDING).fault)
    lab.peer("reflex", distribution="jazzy")
    sees(lab, Mode.REFLEX)
    lab.tell("say", "recover")
    warned(capfd, "Another node publishes")
    assert f"activate {OURS}" not in lab.peer()["steps"]


@only(2)
def test_crisp_s_own_launch_gets_the_broadcaster_at_once_and_the_controller_only_on_recover(lab):
    lab.start(["crisp_s_launch", "gripper", "recovery"]).open()
    lab.refusal("is inactive. Recover")
    assert lab.peer()["steps"] == ["activate franka_robot_state_broadcaster"] and not lab.peer()["target"]
    lab.tell("say", "recover")
    until(lambda: f"activate {OURS}" in lab.peer()["steps"])
    lab.arm()
    heard = lab.peer("pending")
    assert heard["steps"][1:] == ["deactivate joint_trajectory_controller", f"activate {OURS}"]
    assert heard["result"] == XYZ


@only(2)
def test_joint_names_of_another_model_keep_the_arm_from_being_armed(lab):
    lab.start().peer(arm="fer")
    lab.open()
    lab.refusal("Set robot.safety.arm=panda")


@only(1)
def test_a_description_of_an_fr3_is_refused_under_a_panda_s_limits(lab):
    lab.start().peer("describe", urdf='<robot><joint name="panda_joint6"><limit lower="0.5445"/></joint></robot>')
    with pytest.raises(InputError, match=r"Set robot\.safety\.arm=fr3"):
        lab.open()
    lab.open("robot.safety.arm=fr3")


@only(1)
def test_a_target_that_stands_is_not_repeated_so_serl_s_integrator_can_work(lab):
    lab.start().open()
    epoch, goal = lab.arm(), np.r_[np.add(XYZ, [0.002, 0, 0]), TURN.as_quat()]

    def arrived():
        return np.allclose((lab.peer()["target"] or [{"xyz": XYZ}])[-1]["xyz"], goal[:3], atol=2e-6, rtol=0)

    until(arrived, lambda: lab.tell("act", epoch, goal))
    assert count_stands(lab) and lab.status().mode is Mode.RUNNING
    lab.peer("stop")
    sees(lab, Mode.HOLDING)
    assert not count_stands(lab)


def test_each_phase_gets_its_stiffness_and_the_controller_gets_its_own_back(lab):
    translation = {1: "500", 2: "[500,600,100]"}[lab.version]
    env = lab.start().open(f"robot.compliance.task.translation={translation}", "robot.compliance.reset.rotation=37.5")
    original = lab.peer("gains")["result"]
    if lab.version == 1:  # a quarter of the stiffness needs half the damping
        task = {"translational_stiffness": 500, "translational_damping": 44.5}
        reset = {"rotational_stiffness": 37.5, "rotational_damping": 3.5}
    else:
        task = {"task.k_pos_x": 500, "task.k_pos_y": 600, "task.k_pos_z": 100}
        reset = {f"task.k_rot_{axis}": 37.5 for axis in "xyz"}
    lab.arm()
    for phase, changed in (("task", task), ("reset", reset)):
        lab.tell("set_phase", phase)
        until(lambda: lab.peer("gains")["result"] == original | changed)  # noqa: B023 - called at once
    env.close()
    assert lab.peer("gains")["result"] == original


def test_a_stiffness_that_the_controller_does_not_take_holds_the_arm(lab):
    lab.start().open("robot.compliance.task.translation=3000")
    lab.peer(most={1: dict.fromkeys(lab.peer("gains")["result"], 2500), 2: 2500}[lab.version])
    lab.arm()
    lab.tell("set_phase", "task")
    fault = sees(lab, Mode.HOLDING).fault
    assert fault.reason is Reason.UNAVAILABLE
    assert {1: "limits translational_stiffness to 2500", 2: "refused it: Too high."}[lab.version] in str(fault)
