"""Settings, and the conversions that need no running ROS."""

import io
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.conftest import ROOT
from tests.robot.lockstep import robot_config
from vla_rl.contracts import InputError
from vla_rl_robot.driver import Frame
from vla_rl_robot.libfranka import described_arm, pose_from_transform, transform_from_pose, wrench_on_tool
from vla_rl_robot.ros.messages import find_arm, frame_of, image_fields, joints_of, width_of

PUBLISHED = {  # in headers that were generated from franka_ros
    "franka_msgs/FrankaState": "431567d5df6caf4e4dd7385f25cb71ee",
    "franka_gripper/GraspActionGoal": "7bd1a6e7f94ef15bb6dd05cb170e7909",
    "franka_gripper/MoveActionGoal": "f8907a1e7bb902f2e4c7db8e1cf3d24f",
}
ARM = {f"fr3_joint{number}": number / 10 for number in range(1, 8)}


def joint_state(**positions):
    return SimpleNamespace(name=list(positions), position=list(positions.values()))


def under_ros1(script, *folders):
    path = ":".join(map(str, (*folders, ROOT, ROOT / "real_robot")))
    command = ["/usr/bin/python3", "-B", "-c", f"from vla_rl_robot.ros1.message_types import *\n{script}"]
    return subprocess.check_output(command, env={"PYTHONPATH": path}, text=True).split()


@pytest.mark.ros1
def test_built_messages_have_franka_ros_s_checksums():
    assert under_ros1(f"for kind in {[*PUBLISHED]}: print(message_class(kind)._md5sum)") == [*PUBLISHED.values()]


@pytest.mark.ros1
def test_built_services_have_the_checksums_that_ros_s_own_generator_gives():
    script = """
import dynamic_reconfigure.srv, genmsg, genmsg.msg_loader as loader
print(built_service("dynamic_reconfigure/Reconfigure")._md5sum, dynamic_reconfigure.srv.Reconfigure._md5sum)
context, package = genmsg.MsgContext.create_default(), "controller_manager_msgs/"
for name, text in {
    "HardwareInterfaceResources": "string hardware_interface|string[] resources",
    "ControllerState": "string name|string state|string type|HardwareInterfaceResources[] claimed_resources",
}.items():
    loader.load_msg_from_string(context, text.replace("|", chr(10)), package + name)
service = "---" + chr(10) + "ControllerState[] controller"
spec = loader.load_srv_from_string(context, service, package + "ListControllers")
print(built_service(package + "ListControllers")._md5sum, genmsg.compute_md5(context, spec))
"""
    checksums = under_ros1(script)
    assert len(checksums) == 4 and checksums[::2] == checksums[1::2]


@pytest.mark.ros1
def test_installed_messages_are_preferred(tmp_path):
    (tmp_path / "franka_msgs").mkdir()
    (tmp_path / "franka_msgs" / "msg.py").write_text("FrankaState = 'installed'")
    assert under_ros1("print(message_class('franka_msgs/FrankaState'))", tmp_path) == ["installed"]


def test_transforms_agree_with_scipy_also_at_half_turns():
    for turn in [*Rotation.random(50, 0), *Rotation.from_quat(np.eye(4)), Rotation.from_quat([1, -1, 0, 0])]:
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = turn.as_matrix(), (0.1, 0.2, 0.3)
        pose = pose_from_transform(matrix.ravel("F"))
        np.testing.assert_allclose(pose[:3], (0.1, 0.2, 0.3))
        assert abs(pose[3:] @ turn.as_quat()) == pytest.approx(1)
        np.testing.assert_allclose(transform_from_pose(pose), matrix.ravel("F"), atol=1e-12)


@pytest.mark.parametrize("matrix", [np.zeros(16), np.full(16, np.nan), np.diag([1, 1, -1, 1]).ravel()])
def test_what_is_no_rotation_gives_no_pose(matrix):
    assert np.isnan(pose_from_transform(matrix)).all()


def test_pillow_reads_the_node_s_png():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    data = image_fields("/a/compressed", Frame(0.0, pixels.tobytes(), "rgb8", 5, 7, 21))["data"]
    np.testing.assert_array_equal(Image.open(io.BytesIO(data)), pixels)


def test_a_compressed_frame_of_another_format_is_refused():
    with pytest.raises(ValueError, match="neither JPEG nor PNG"):
        frame_of(SimpleNamespace(format="h264", data=b"\0\0\0\1"), 0.0)


def test_the_width_is_read_from_any_of_its_forms():
    assert width_of(joint_state(**ARM, fr3_finger_joint1=0.01, fr3_finger_joint2=0.02)) == pytest.approx(0.03)
    assert width_of(joint_state(fr3_finger_joint1=0.01)) == 0.02
    assert width_of(joint_state(width=0.05)) == 0.05
    assert width_of(joint_state(gripper_joint=0.5)) == 0.04  # CRISP's share of the stroke
    assert width_of(joint_state(**ARM)) is None
    for malformed in (
        joint_state(),
        joint_state(finger=np.nan),
        joint_state(opening=1.0),
        SimpleNamespace(name=["finger"], position=[]),
    ):
        with pytest.raises(ValueError):
            width_of(malformed)


def test_fingers_alone_are_passed_over_and_another_arm_s_joints_are_named():
    names = [f"panda_joint{number}" for number in range(1, 8)]
    assert joints_of(joint_state(panda_finger_joint1=0.01), names) is None
    with pytest.raises(ValueError, match=r"fr3_joint1.*panda_joint1.*robot.joint_names"):
        joints_of(joint_state(**ARM), names)


@pytest.mark.parametrize(
    ("stem", "model"), [("fr3", "fr3"), ("left_fr3v2", "fr3"), ("fer", "panda"), ("panda", "panda")]
)
def test_the_joints_names_tell_the_model(stem, model):
    names = [f"{stem}_joint{number}" for number in range(1, 8)]
    assert find_arm([f"{stem}_finger_joint1", *names[::-1]]) == (model, names)
    assert find_arm([f"{stem}_finger_joint1"]) is None
    with pytest.raises(ValueError, match="not those of one Franka"):
        find_arm([*names, "right_fr3_joint1"])


@pytest.mark.parametrize(
    ("lower", "model"), [(-0.0175, "panda"), (0.5445, "fr3"), (0.4398, "fr3"), (-3, None), ("x", None)]
)
def test_a_description_tells_the_model_by_its_sixth_joint_whatever_its_name(lower, model):
    assert described_arm(f'<robot><joint name="panda_joint6"><limit lower="{lower}"/></joint></robot>') == model


def test_a_wrench_in_a_stiffness_frame_beside_the_tool_is_moved_to_the_tool():
    tool, frame = np.diag([1.0, -1, -1, 1]), np.eye(4)  # pointing down
    frame[:3, :3], frame[2, 3] = Rotation.from_euler("z", 90, degrees=True).as_matrix(), 0.1
    # The frame's x is the base's -y. The arm pushes that way, so the wall pushes along +y, 0.1 m below the tool.
    force, torque = wrench_on_tool(tool, frame, [10, 0, 0, 0, 0, 2])
    np.testing.assert_allclose([force, torque], [[0, 10, 0], [1, 0, 2]], atol=1e-12)


def test_a_namespace_goes_before_the_arm_s_names_alone():
    config = robot_config("robot=franka_ros2", "robot.namespace=NS_1", "robot.cameras.scene=/image").in_namespace()
    assert (config.target_topic, config.move_action) == ("/NS_1/target_pose", "/NS_1/franka_gripper/move")
    assert config.controller_path == "/NS_1/cartesian_impedance_controller"
    assert (config.stop_topic, config.sources()["scene"].source) == ("/vla_rl/stop", "/image")


@pytest.mark.parametrize("number", [1, 2])
def test_only_a_rehearsal_hears_an_operator_on_the_network_by_default(number):
    real, virtual = robot_config(f"robot=franka_ros{number}"), robot_config(f"robot=virtual_ros{number}")
    assert real.words_topic is real.steering_topic is real.joy_topic is None
    assert (virtual.words_topic, virtual.steering_topic) == ("/vla_rl/operator", "/vla_rl/twist")


@pytest.mark.parametrize(
    ("number", "setting", "message"),
    [
        (1, "action.space=joint", "takes no joint actions"),
        (1, "cameras.scene=0", "robot.cameras.scene is '0', but it must be a ROS name"),
        (1, "target_topic=/a-b", "robot.target_topic"),
        (1, "joy_axes=[0,1,2]", "six axes"),
        (1, "joy_axes=[0,1,2,3,4,-5]", "six axes"),
        (1, "joy_scales=[1,1,1,1,1,x]", "six numbers"),
        (1, "joy_buttons.stpo=1", "Did you mean 'stop'"),
        (1, "joy_buttons.stop=-1", "a button's number"),
        (1, "joy_buttons.stop=1", "Add robot.joy_topic"),
        (2, "joint_names=[a,b,c,d,e,f,f]", "seven different names"),
        (1, "compliance.task.translation=[500,500,100]", "one stiffness for all axes"),
        (2, "compliance.task.translation=[500,500]", "robot.compliance.task.translation has 2 entries"),
        (2, "compliance.reset.rotation=0", "robot.compliance.reset.rotation is 0.*from 1 to 300"),
        (2, "compliance.task.translation=[500,500,7000]", "from 10 to 6000"),
        (2, "namespace=a-b", "robot.namespace"),
        (2, "wrench_frame=world", "tool, base or null"),
        (2, "wrench_sign=0", "-1 or 1"),
        (2, "wrench_topic=null", "waive_force_limit"),
    ],
)
def test_bad_settings_are_refused(number, setting, message):
    with pytest.raises(InputError, match=message):
        robot_config(f"robot=franka_ros{number}", f"robot.{setting}")
