"""The virtual arm's control loop: which law drives the joints, and towards what."""

import math

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from vla_rl_robot.driver import Stiffness
from vla_rl_robot.virtual_franka.controllers import ControllerSpec, JointLaw
from vla_rl_sims.tabletop import impedance, panda

# While no controller runs, the arm holds itself, with Franka's default joint impedance.
_IDLE_LAW = JointLaw(
    (3000.0, 3000.0, 3000.0, 2500.0, 2500.0, 2000.0, 2000.0), (150.0, 150.0, 120.0, 100.0, 30.0, 30.0, 25.0)
)
_RELAXING_S = 0.1  # after a start, the contact that caused the last reflex causes none while it fades


class ControlLoop:
    """Drives the joints by a controller's law, or holds them while none runs. `state` is an `impedance.STATE`."""

    def __init__(self, controller: ControllerSpec, takes_joints: bool, offset: np.ndarray) -> None:
        self._controller, self._takes_joints = controller, takes_joints
        self._laws, self._states = np.zeros(1, impedance.LAW), np.zeros(1, impedance.STATE)
        self.state = self._states[0]
        self.state["offset"] = offset
        self._offset = self.state["offset"]
        self._target = self.state["posture" if takes_joints else "target"]
        self._stiffness, self._damping = np.repeat(controller.stiffness, 3), controller.damping
        self._running, self._running_s = False, 0.0
        self._resumes = False  # the controller has stayed active while the arm did not listen to it
        self._kept: np.ndarray | None = None

    def attach(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Take the servos out of `model`, whose damping is theirs and not the arm's."""
        model.dof_damping[:7] = model.actuator_gainprm[:7] = model.actuator_biasprm[:7] = 0
        mujoco.mj_forward(model, data)
        self._data, self._half_step = data, model.opt.timestep / 2
        self._arguments = (
            *(self._laws, self._states, round(model.opt.timestep / impedance.CYCLE_S)),
            *(model.jnt_range, model.dof_armature, data.qpos, data.qvel, data.crb, data.cdof),
            *(data.qfrc_bias, data.qfrc_gravcomp, data.qfrc_constraint, data.qfrc_applied),
        )

    def drive(self) -> bool:
        """Set the next physics step's torques. Return whether a collision has triggered the reflex."""
        self._running_s += 2 * self._half_step
        return impedance.drive(*self._arguments) and self._running and self._running_s > _RELAXING_S

    def joints(self) -> np.ndarray:
        return self._data.qpos[:7] - self._half_step * self._data.qvel[:7]

    def pose(self, joints: np.ndarray) -> np.ndarray:
        """Return the pose `[7]` at which the arm believes its tool to be: a position and a quaternion xyzw."""
        position, rotation, _ = impedance.believed_pose(joints, self._offset)
        quaternion = np.empty(4)
        mujoco.mju_mat2Quat(quaternion, rotation.ravel())
        w, x, y, z = (quaternion if quaternion[1] >= 0 else -quaternion).tolist()
        return np.array([*position.tolist(), x, y, z, w])

    def owed(self, target: np.ndarray) -> np.ndarray:
        """Return the motion `[6]` that the tool has yet to make to rest under the pose `target`, in free space."""
        position, rotation, _ = impedance.believed_pose(self.joints(), self._offset)
        sag = self.state["load"] / self._stiffness[:3]
        turn = panda.turn_between(rotation, Rotation.from_quat(target[3:]).as_matrix())
        return np.concatenate((target[:3] + sag - position, turn))

    def aim(self, target: np.ndarray) -> None:
        if self._running:
            self._target[:] = target
        elif self._controller.keeps_target or self._resumes:
            self._kept = target

    def start(self) -> None:
        """Start the controller where the arm is."""
        controller, law = self._controller, self._laws[0]
        self._stay()
        self._running, self._running_s = True, 0.0
        if self._takes_joints:
            assert controller.joints is not None
            self._use(controller.joints)
        else:
            self._use(controller.posture)
            law["projected"] = True
            self.state["gains"] = law["gains"] = self._gains()
        for name in ("target_rate", "gain_rate", "torque_step", "regularisation", "quaternion_error", "on_tool_axes"):
            law[name] = getattr(controller, name)
        law["clip"] = np.repeat(controller.clip, 3)
        law["limit_margin"], law["limit_torque"] = controller.joint_limits
        law["reflex_wrench"], law["reflex_torques"] = np.repeat(controller.reflex_wrench, 3), controller.reflex_torques
        if self._kept is not None:
            self._target[:], self._kept = self._kept, None

    def stop(self, restarts: bool) -> None:
        """Let the arm hold itself where it is. The controller keeps its target, unless it `restarts` later."""
        if self._running and not restarts:
            self._kept = self._target.copy()
        elif restarts and self._resumes:
            self._kept = None
        self._running, self._resumes = False, not restarts
        self.hold()

    def hold(self) -> None:
        self._stay()
        self._use(_IDLE_LAW)
        self._laws[0]["torque_step"] = math.inf

    def set_stiffness(self, stiffness: Stiffness, damping: tuple[float, float] | None = None) -> None:
        """Change the gains. `damping` applies only to a controller that does not derive its own."""
        controller = self._controller
        wanted, most = stiffness.diagonal(np.repeat(controller.stiffness, 3)), np.repeat(controller.max_stiffness, 3)
        if controller.clamps_stiffness or (wanted <= most).all():
            self._stiffness = np.minimum(wanted, most)
        if controller.damping is not None and damping is not None:
            self._damping = damping
        if self._running and not self._takes_joints:
            self._laws[0]["gains"] = self._gains()

    def _gains(self) -> np.ndarray:
        damping = 2 * np.sqrt(self._stiffness) if self._damping is None else np.repeat(self._damping, 3)
        return np.array([self._stiffness, damping])

    def _stay(self) -> None:
        state, joints = self.state, self.joints()
        state["posture"], state["target"], state["gains"], state["torques"] = joints, self.pose(joints), 0, 0
        state["position"], state["rotation"], _ = impedance.believed_pose(joints, self._offset)

    def _use(self, joints: JointLaw) -> None:
        self._laws.fill(0)
        law = self._laws[0]
        law["joint_gains"] = joints.stiffness, joints.damping or 2 * np.sqrt(joints.stiffness)
        law["joint_clip"], law["most_joint_torque"] = joints.clip, joints.max_torque
        law["compensates_friction"] = joints.compensates_friction
