"""ROS 1's message and service classes by name: the installed ones, or else ones built from the definitions here.

The definitions follow franka_ros, ros_control and dynamic_reconfigure. ROS refuses a peer whose layout differs.
"""

from __future__ import annotations

import hashlib
from functools import lru_cache
from importlib import import_module
from typing import Any

from actionlib_msgs.msg import GoalID, GoalStatus
from genpy.dynamic import generate_dynamic
from std_msgs.msg import Header

from vla_rl_robot.ros.messages import ROBOT_MODES

# Every field is float64, and a number after the colon is an array's length.
_STATE = """
cartesian_collision:6 cartesian_contact:6 q:7 q_d:7 dq:7 dq_d:7 ddq_d:7 theta:7 dtheta:7 tau_J:7 dtau_J:7 tau_J_d:7
K_F_ext_hat_K:6 elbow:2 elbow_d:2 elbow_c:2 delbow_c:2 ddelbow_c:2 joint_collision:7 joint_contact:7 O_F_ext_hat_K:6
O_dP_EE_d:6 O_ddP_O:3 O_dP_EE_c:6 O_ddP_EE_c:6 tau_ext_hat_filtered:7 m_ee F_x_Cee:3 I_ee:9 m_load F_x_Cload:3 I_load:9
m_total F_x_Ctotal:3 I_total:9 O_T_EE:16 O_T_EE_d:16 O_T_EE_c:16 F_T_EE:16 F_T_NE:16 NE_T_EE:16 EE_T_K:16 time
control_command_success_rate
"""
_ERRORS = """
joint_position_limits_violation cartesian_position_limits_violation self_collision_avoidance_violation
joint_velocity_violation cartesian_velocity_violation force_control_safety_violation joint_reflex cartesian_reflex
max_goal_pose_deviation_violation max_path_pose_deviation_violation cartesian_velocity_profile_safety_violation
joint_position_motion_generator_start_pose_invalid joint_motion_generator_position_limits_violation
joint_motion_generator_velocity_limits_violation joint_motion_generator_velocity_discontinuity
joint_motion_generator_acceleration_discontinuity cartesian_position_motion_generator_start_pose_invalid
cartesian_motion_generator_elbow_limit_violation cartesian_motion_generator_velocity_limits_violation
cartesian_motion_generator_velocity_discontinuity cartesian_motion_generator_acceleration_discontinuity
cartesian_motion_generator_elbow_sign_inconsistent cartesian_motion_generator_start_elbow_invalid
cartesian_motion_generator_joint_position_limits_violation cartesian_motion_generator_joint_velocity_limits_violation
cartesian_motion_generator_joint_velocity_discontinuity cartesian_motion_generator_joint_acceleration_discontinuity
cartesian_position_motion_generator_invalid_frame force_controller_desired_force_tolerance_violation
controller_torque_discontinuity start_elbow_sign_inconsistent communication_constraints_violation
power_limit_violation joint_p2p_insufficient_torque_for_planning tau_j_range_violation instability_detected
joint_move_in_wrong_direction cartesian_spline_motion_generator_violation
joint_via_motion_generator_planning_joint_limit_violation base_acceleration_initialization_timeout
base_acceleration_invalid_reading
"""
_HEADER = "std_msgs/Header header"
_PARAMETERS = {"Bool": "bool", "Int": "int32", "Str": "string", "Double": "float64"}
_OUTCOME = ["bool success", "string error"]


def _floats(fields: str) -> list[str]:
    parts = (each.partition(":") for each in fields.split())
    return [f"float64[{length}] {name}" if length else f"float64 {name}" for name, _, length in parts]


def _action(kind: str, goal: list[str], result: list[str]) -> dict[str, list[str]]:
    """Return the definitions of the seven messages that actionlib derives from an action."""
    status = "actionlib_msgs/GoalStatus status"
    return {
        f"{kind}Goal": goal,
        f"{kind}Result": result,
        f"{kind}Feedback": [],
        f"{kind}ActionGoal": [_HEADER, "actionlib_msgs/GoalID goal_id", f"{kind}Goal goal"],
        f"{kind}ActionResult": [_HEADER, status, f"{kind}Result result"],
        f"{kind}ActionFeedback": [_HEADER, status, f"{kind}Feedback feedback"],
        f"{kind}Action": [f"{kind}Action{part} action_{part.lower()}" for part in ("Goal", "Result", "Feedback")],
    }


DEFINITIONS = {
    "franka_msgs/FrankaState": [
        _HEADER,
        *_floats(_STATE),
        *(f"uint8 ROBOT_MODE_{mode.upper()}={number}" for number, mode in enumerate(ROBOT_MODES)),
        "uint8 robot_mode",
        "franka_msgs/Errors current_errors",
        "franka_msgs/Errors last_motion_errors",
    ],
    "franka_msgs/Errors": [f"bool {name}" for name in _ERRORS.split()],
    "franka_gripper/GraspEpsilon": _floats("inner outer"),
    **_action("franka_msgs/ErrorRecovery", [], []),
    **_action("franka_gripper/Move", _floats("width speed"), _OUTCOME),
    **_action(
        "franka_gripper/Grasp",
        ["float64 width", "franka_gripper/GraspEpsilon epsilon", *_floats("speed force")],
        _OUTCOME,
    ),
    "controller_manager_msgs/HardwareInterfaceResources": ["string hardware_interface", "string[] resources"],
    "controller_manager_msgs/ControllerState": [
        *(f"string {name}" for name in ("name", "state", "type")),
        "controller_manager_msgs/HardwareInterfaceResources[] claimed_resources",
    ],
    "controller_manager_msgs/ListControllersRequest": [],
    "controller_manager_msgs/ListControllersResponse": ["controller_manager_msgs/ControllerState[] controller"],
    **{f"dynamic_reconfigure/{name}Parameter": ["string name", f"{kind} value"] for name, kind in _PARAMETERS.items()},
    "dynamic_reconfigure/GroupState": ["string name", "bool state", "int32 id", "int32 parent"],
    "dynamic_reconfigure/Config": [
        *(f"dynamic_reconfigure/{name}Parameter[] {name.lower()}s" for name in _PARAMETERS),
        "dynamic_reconfigure/GroupState[] groups",
    ],
    "dynamic_reconfigure/ReconfigureRequest": ["dynamic_reconfigure/Config config"],
    "dynamic_reconfigure/ReconfigureResponse": ["dynamic_reconfigure/Config config"],
}


_RULE = f"\n{'=' * 80}\n"  # between the definitions in a message's full text


def message_class(kind: str) -> Any:
    package, name = kind.split("/")
    try:
        return getattr(import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError):
        return _built()[kind]


def service_class(kind: str) -> Any:
    package, name = kind.split("/")
    try:
        return getattr(import_module(f"{package}.srv"), name)
    except (ImportError, AttributeError):
        return built_service(kind)


def built_service(kind: str) -> Any:
    """Build a service's class. Its checksum covers both halves' fields, each with its checksum as its type."""
    request, response = f"{kind}Request", f"{kind}Response"
    fields = [line.split() for line in (*DEFINITIONS[request], *DEFINITIONS[response])]  # at most one in each
    text = "".join(f"{_built()[part.rstrip('[]')]._md5sum} {name}" for part, name in fields)
    halves = {"_request_class": _built()[request], "_response_class": _built()[response]}
    return type(kind, (), {"_type": kind, "_md5sum": hashlib.md5(text.encode()).hexdigest(), **halves})


@lru_cache(maxsize=None)
def _built() -> dict[str, Any]:
    texts = {kind: "\n".join(lines) for kind, lines in DEFINITIONS.items()}
    texts.update({each._type: each._full_text.split(_RULE)[0] for each in (Header, GoalID, GoalStatus)})
    (first, text), *others = texts.items()
    return generate_dynamic(first, _RULE.join([text, *(f"MSG: {kind}\n{text}" for kind, text in others)]))
