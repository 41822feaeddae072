"""franka_ros, SERL's controller, two cameras and an operator, in plain rospy and actionlib.

Of the code under test it takes only the classes of the Franka's and ros_control's types, whose checksums another test
compares.
"""

import os

import actionlib
import rospy
from dynamic_reconfigure.msg import Config, DoubleParameter
from dynamic_reconfigure.srv import Reconfigure
from geometry_msgs.msg import PoseStamped, Twist, Vector3
from scripted import HEARD, WORLD, run
from sensor_msgs.msg import CompressedImage, Image, JointState, Joy
from std_msgs.msg import Empty, Header, String

from vla_rl_robot.ros1.message_types import message_class, service_class

rospy.init_node("peer", disable_rosout=True)
FrankaState = message_class("franka_msgs/FrankaState")
state = rospy.Publisher("/franka_state_controller/franka_states", FrankaState, queue_size=1)
fingers = rospy.Publisher("/franka_gripper/joint_states", JointState, queue_size=1)
raw = rospy.Publisher("/scene/image_raw", Image, queue_size=1)
jpeg = rospy.Publisher("/wrist/image_raw/compressed", CompressedImage, queue_size=1)
operator = {
    "stop": rospy.Publisher("/vla_rl/stop", Empty, queue_size=10),
    "word": rospy.Publisher("/vla_rl/operator", String, queue_size=10, latch=True),
    "twist": rospy.Publisher("/vla_rl/twist", Twist, queue_size=10),
    "joy": rospy.Publisher("/joy", Joy, queue_size=10),
}
kept = {}
# SERL's defaults and upper limits.
GAINS = {"translational_stiffness": 2000, "translational_damping": 89, "rotational_stiffness": 150}
GAINS["rotational_damping"] = 7
WORLD["most"] = dict(zip(GAINS, (6000, 400, 300, 30), strict=True))
WORLD["controller"] = "initialized"


def header(topic):
    age = WORLD["age"].get(topic, 0)
    return Header(stamp=rospy.Time() if age is None else rospy.Time.now() - rospy.Duration(age))


def publish():
    columns = [WORLD["matrix"][row][column] for column in range(4) for row in range(4)]
    measured = {"O_T_EE": columns, "EE_T_K": [1.0 * (index % 5 == 0) for index in range(16)], "q": WORLD["joints"]}
    wrenches = {"K_F_ext_hat_K": WORLD["tool_wrench"], "O_F_ext_hat_K": WORLD["base_wrench"]}
    state.publish(header=header("pose"), robot_mode=WORLD["mode"], **measured, **wrenches)
    names = ["panda_finger_joint1", "panda_finger_joint2"]
    fingers.publish(header=header("fingers"), name=names, position=WORLD["fingers"])
    raw.publish(header=header("scene"), **{**WORLD["raw"], "data": bytes.fromhex(WORLD["raw"]["data"])})
    jpeg.publish(header=header("wrist"), format="jpeg", data=bytes.fromhex(WORLD["jpeg"]))


def take_target(message):
    p, q = message.pose.position, message.pose.orientation
    HEARD["target"].append({"xyz": [p.x, p.y, p.z], "wxyz": [q.w, q.x, q.y, q.z], "frame": message.header.frame_id})


def serve(name, kind, take):
    def execute(goal):
        if error := take(goal):
            kept[name].set_aborted(message_class(f"{kind}Result")(False, error))
        else:
            kept[name].set_succeeded(message_class(f"{kind}Result")(*[] if "Error" in kind else [True, ""]))

    kept[name] = actionlib.SimpleActionServer(name, message_class(f"{kind}Action"), execute, auto_start=False)
    kept[name].start()


def grasp(goal):
    HEARD["grasp"].append([goal.width, goal.speed, goal.force, goal.epsilon.inner, goal.epsilon.outer])
    return WORLD["grasp_error"]


def recover(goal):
    HEARD["recover"].append(True)
    WORLD["mode"] = 2


def list_controllers(request):
    state = message_class("controller_manager_msgs/ControllerState")
    return [[state(name="cartesian_impedance_controller", state=WORLD["controller"])]]


def reconfigure(request):
    GAINS.update({each.name: min(each.value, WORLD["most"][each.name]) for each in request.config.doubles})
    return Config(doubles=[DoubleParameter(*each) for each in GAINS.items()])


rospy.Service(
    "/controller_manager/list_controllers", service_class("controller_manager_msgs/ListControllers"), list_controllers
)


def start(part):
    if part == "controller":
        WORLD["controller"] = "running"
        server = "/cartesian_impedance_controllerdynamic_reconfigure_compliance_param_node"
        rospy.Service(f"{server}/set_parameters", Reconfigure, reconfigure)
        kept[part] = rospy.Subscriber("/cartesian_impedance_controller/equilibrium_pose", PoseStamped, take_target)
    elif part == "gripper":
        serve(
            "/franka_gripper/move", "franka_gripper/Move", lambda goal: HEARD["move"].append([goal.width, goal.speed])
        )
        serve("/franka_gripper/grasp", "franka_gripper/Grasp", grasp)
    else:
        serve("/franka_control/error_recovery", "franka_msgs/ErrorRecovery", recover)


orders = {
    "start": start,
    "unsubscribe": lambda: kept["controller"].unregister(),
    "activate": lambda: WORLD.update(controller="running"),
    "deactivate": lambda: WORLD.update(controller="stopped"),
    "gains": lambda: GAINS,
    "describe": lambda urdf: rospy.set_param("/robot_description", urdf),
    "connected": lambda topics: all(each.get_num_connections() for each in map(operator.get, topics)),
    "stop": lambda: operator["stop"].publish(),
    "word": lambda text: operator["word"].publish(text),
    "twist": lambda values: operator["twist"].publish(Vector3(*values[:3]), Vector3(*values[3:])),
    "joy": lambda axes, buttons: operator["joy"].publish(axes=axes, buttons=buttons),
    "controllers": lambda: kept["controller"].get_num_connections(),
}
run(publish, orders)
rospy.signal_shutdown("done")
os._exit(0)  # actionlib's threads outlast the node
