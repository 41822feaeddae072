"""franka_ros2, CRISP's controllers, two cameras and an operator, in plain rclpy. Some publishers are best-effort.

The lifecycle follows franka_hardware's manual, and the pending target CRISP's cartesian_controller.cpp.
"""

import os
import threading
import time
from array import array

import rclpy
from controller_manager_msgs import srv
from controller_manager_msgs.msg import ControllerState, HardwareComponentState, HardwareInterface
from franka_msgs.action import ErrorRecovery, Grasp, Move
from franka_msgs.msg import FrankaRobotState
from geometry_msgs.msg import PoseStamped, Twist, Vector3, WrenchStamped
from lifecycle_msgs.msg import State
from rcl_interfaces.msg import SetParametersResult
from rclpy.action import ActionServer
from rclpy.duration import Duration
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from scripted import HEARD, WORLD, run
from sensor_msgs.msg import CompressedImage, Image, JointState, Joy
from std_msgs.msg import Empty, Float64MultiArray, Header, String

rclpy.init(args=["--ros-args", "--disable-external-lib-logs"])
node = rclpy.create_node("peer", namespace=WORLD["prefix"])
manager = rclpy.create_node("controller_manager", namespace=WORLD["prefix"], allow_undeclared_parameters=True)
OURS = WORLD["controller_name"]
crisp = rclpy.create_node(OURS, namespace=WORLD["prefix"])
executor = rclpy.get_global_executor()
pose = node.create_publisher(PoseStamped, "current_pose", qos_profile_sensor_data)
joints = node.create_publisher(JointState, "joint_states", 10)
BROADCASTER = "franka_robot_state_broadcaster"
wrenches = {
    key: node.create_publisher(
        WrenchStamped, f"{BROADCASTER}/external_wrench_in_{frame}_frame", qos_profile_sensor_data
    )
    for key, frame in (("base_wrench", "base"), ("tool_wrench", "stiffness"))
}
state = node.create_publisher(FrankaRobotState, f"{BROADCASTER}/robot_state", 1)
fingers = node.create_publisher(JointState, "franka_gripper/joint_states", 1)
raw = node.create_publisher(Image, "scene/image_raw", qos_profile_sensor_data)
jpeg = node.create_publisher(CompressedImage, "wrist/image_raw/compressed", 1)
latched = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
operator = {
    "stop": node.create_publisher(Empty, "vla_rl/stop", 10),
    "word": node.create_publisher(String, "vla_rl/operator", latched),
    "twist": node.create_publisher(Twist, "vla_rl/twist", 10),
    "joy": node.create_publisher(Joy, "joy", qos_profile_sensor_data),
}
FINGERS = ["fr3_finger_joint1", "fr3_finger_joint2"]
EFFORTS = [f"fr3_joint{number}/effort" for number in range(1, 8)]
CONTROLLERS = {OURS: "inactive", "pose_broadcaster": "active", BROADCASTER: "active"}
WORLD.update(hardware=True, error=False, arm="fr3", clock=0.0, pending=None, most=5000, recovers=True)
GAINS = {f"task.k_{part}_{axis}": value for part, value in (("pos", 400.0), ("rot", 30.0)) for axis in "xyz"}
for name, value in GAINS.items():
    crisp.declare_parameter(name, value)
crisp.add_on_set_parameters_callback(
    lambda asked: SetParametersResult(successful=all(each.value <= WORLD["most"] for each in asked), reason="Too high.")
)
kept = {}


def header(topic):
    age = WORLD["age"].get(topic, 0)
    return Header() if age is None else Header(stamp=(node.get_clock().now() - Duration(seconds=age)).to_msg())


def vector(values):
    return Vector3(**{axis: float(values[index]) for index, axis in enumerate("xyz")})


def publish():
    if WORLD["hardware"]:
        WORLD.update(clock=time.monotonic(), measured=WORLD["xyz"])
    if CONTROLLERS["pose_broadcaster"] == "active":
        message = PoseStamped(header=header("pose"))
        p, q = message.pose.position, message.pose.orientation
        (p.x, p.y, p.z), (q.w, q.x, q.y, q.z) = WORLD["measured"], WORLD["wxyz"]
        pose.publish(message)
    order = [4, 0, 6, 2, 1, 5, 3]  # joint_state_publisher goes on, whatever becomes of its sources
    names, angles = [f"{WORLD['arm']}_joint{index + 1}" for index in order], [WORLD["joints"][index] for index in order]
    joints.publish(JointState(header=header("joints"), name=[FINGERS[0], *names], position=[0.03, *angles]))
    if CONTROLLERS.get(BROADCASTER) == "active":
        for key, publisher in wrenches.items():
            message = WrenchStamped(header=header("force"))
            message.wrench.force, message.wrench.torque = vector(WORLD[key]), vector(WORLD[key][3:])
            publisher.publish(message)
        state.publish(FrankaRobotState(header=header("mode"), robot_mode=WORLD["mode"], time=WORLD["clock"]))
    fingers.publish(JointState(header=header("fingers"), name=FINGERS, position=WORLD["fingers"]))
    raw.publish(Image(header=header("scene"), **{**WORLD["raw"], "data": unhex(WORLD["raw"]["data"])}))
    jpeg.publish(CompressedImage(header=header("wrist"), format="jpeg", data=unhex(WORLD["jpeg"])))


def unhex(text):
    return array("B", bytes.fromhex(text))


def take_target(message):
    p, q = message.pose.position, message.pose.orientation
    HEARD["target"].append({"xyz": [p.x, p.y, p.z], "wxyz": [q.w, q.x, q.y, q.z], "frame": message.header.frame_id})
    if CONTROLLERS[OURS] != "active" and crisp.count_publishers("target_pose") == 1:
        WORLD["pending"] = [p.x, p.y, p.z]


def take_joints(message):
    HEARD["joint_target"].append([list(message.name), list(message.position)])


def move(handle):
    HEARD["move"].append([handle.request.width, handle.request.speed])
    handle.succeed()
    return Move.Result(success=True)


def grasp(handle):
    goal, error = handle.request, WORLD["grasp_error"]
    HEARD["grasp"].append([goal.width, goal.speed, goal.force, goal.epsilon.inner, goal.epsilon.outer])
    (handle.abort if error else handle.succeed)()
    return Grasp.Result(success=not error, error=error)


def recover(handle):
    HEARD["recover"].append(True)
    HEARD["steps"].append("recover")
    if WORLD["recovers"]:
        WORLD.update(mode=2, error=False)
    (handle.succeed if WORLD["recovers"] else handle.abort)()
    return ErrorRecovery.Result()


def reflex(distribution):
    """The mode keeps its value. The target of that moment stays pending."""
    WORLD.update(hardware=False, error=True, pending=WORLD["xyz"])
    if distribution == "jazzy":
        CONTROLLERS.update(dict.fromkeys(CONTROLLERS, "inactive"))


def list_controllers(request, response):
    for name, state in CONTROLLERS.items():
        broadcasts = name.endswith("broadcaster")
        kind, efforts = ("some/StateBroadcaster", []) if broadcasts else ("some/Controller", EFFORTS)
        response.controller.append(
            ControllerState(name=name, state=state, type=kind, required_command_interfaces=efforts)
        )
    return response


def list_hardware(request, response):
    arm = HardwareComponentState(name="FrankaHardwareInterface", state=State(id=3 if WORLD["hardware"] else 1))
    arm.command_interfaces = [HardwareInterface(name=name) for name in EFFORTS]
    response.component = [HardwareComponentState(name="AnotherDevice", state=State(id=1)), arm]
    return response


def switch(request, response):
    activate, deactivate = request.activate_controllers, request.deactivate_controllers
    after = {**CONTROLLERS, **dict.fromkeys(deactivate, "inactive"), **dict.fromkeys(activate, "active")}
    commanding = [name for name in after if after[name] == "active" and name.endswith("controller")]
    changes = all(CONTROLLERS[name] != after[name] for name in (*activate, *deactivate))
    response.ok = changes and len(commanding) <= 1 and (WORLD["hardware"] or not activate)
    if response.ok:
        CONTROLLERS.update(after)
        HEARD["steps"] += [*(f"deactivate {name}" for name in deactivate), *(f"activate {name}" for name in activate)]
    return response


def set_hardware(request, response):
    response.ok = request.name == "FrankaHardwareInterface" and request.target_state.id == 3 and not WORLD["error"]
    if response.ok:
        WORLD["hardware"] = True
        HEARD["steps"].append("activate hardware")
    return response


def load(request, response):
    kind = manager.get_parameter(f"{request.name}.type").value
    if kind == "franka_robot_state_broadcaster/FrankaRobotStateBroadcaster":
        response.ok, CONTROLLERS[request.name] = True, "unconfigured"
    return response


def configure(request, response):
    response.ok, CONTROLLERS[request.name] = True, "inactive"
    return response


manager.create_service(srv.ListControllers, "~/list_controllers", list_controllers)
manager.create_service(srv.ListHardwareComponents, "~/list_hardware_components", list_hardware)
manager.create_service(srv.SwitchController, "~/switch_controller", switch)
manager.create_service(srv.SetHardwareComponentState, "~/set_hardware_component_state", set_hardware)
manager.create_service(srv.LoadController, "~/load_controller", load)
manager.create_service(srv.ConfigureController, "~/configure_controller", configure)


def start(part):
    if part in ("controller", "crisp_s_launch"):
        kept["controller"] = crisp.create_subscription(PoseStamped, "target_pose", take_target, 100)
        crisp.create_subscription(JointState, "target_joint", take_joints, 100)
        if part == "controller":
            CONTROLLERS[OURS] = "active"
        else:
            CONTROLLERS["joint_trajectory_controller"] = "active"
            del CONTROLLERS[BROADCASTER]
    elif part == "recorder":
        node.create_subscription(PoseStamped, "target_pose", lambda _: None, 1)
    elif part == "rival":
        node.create_publisher(PoseStamped, "target_pose", 1)
    elif part == "gripper":
        ActionServer(node, Move, "franka_gripper/move", move)
        ActionServer(node, Grasp, "franka_gripper/grasp", grasp)
        node.create_subscription(Float64MultiArray, "gripper", lambda each: HEARD["gripper"].append(list(each.data)), 9)
    else:
        ActionServer(node, ErrorRecovery, "action_server/error_recovery", recover)


def between_callbacks(change):
    """rclpy's entities are safely made and destroyed only on the executor's thread."""
    done = threading.Event()
    executor.create_task(lambda: (change(), done.set()))
    done.wait()


orders = {
    "start": lambda part: between_callbacks(lambda: start(part)),
    "unsubscribe": lambda: between_callbacks(lambda: crisp.destroy_subscription(kept["controller"])),
    "activate": lambda: CONTROLLERS.update({OURS: "active"}),
    "deactivate": lambda: CONTROLLERS.update({OURS: "inactive"}),
    "reflex": reflex,
    "pending": lambda: WORLD["pending"],
    "gains": lambda: {name: crisp.get_parameter(name).value for name in GAINS},
    "connected": lambda topics: all(each.get_subscription_count() for each in map(operator.get, topics)),
    "stop": lambda: operator["stop"].publish(Empty()),
    "word": lambda text: operator["word"].publish(String(data=text)),
    "twist": lambda values: operator["twist"].publish(Twist(linear=vector(values), angular=vector(values[3:]))),
    "joy": lambda axes, buttons: operator["joy"].publish(Joy(axes=[float(each) for each in axes], buttons=buttons)),
    "controllers": lambda: node.count_publishers("target_pose"),
}
for each in (node, manager, crisp):
    executor.add_node(each)
ending = threading.Event()


def spin():
    while not ending.is_set():
        executor.spin_once(0.05)


spinning = threading.Thread(target=spin)
spinning.start()
run(publish, orders)
ending.set()
spinning.join()
for each in (node, manager, crisp):
    each.destroy_node()
rclpy.shutdown()
os._exit(0)
