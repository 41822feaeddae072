"""Steps robosuite's control loop for one action, around MuJoCo's split step."""

from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.controller import JOINTS, ArmState, OscController

SUBSTEPS = 25  # of 2 ms
FINGERS = slice(JOINTS, JOINTS + 2)
# robosuite's repeated solves converge further than its tolerance of 1e-8 asks. One solve that stopped there would be
# off by up to 1e-2 after an action with contacts.
_LEAN_TOLERANCE = 1e-12
_DIVERGED = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)

_STILL_SPEED = 1e-4  # m/s or rad/s: 5e-6 in one action
_STILL_ACCELERATION = 1e-2  # m/s² or rad/s²: 1.3e-5 in one action
_SLEEP_BIT = 1 << 30  # a collision bit that no scene uses


@dataclass(frozen=True)
class JointSample:
    """What robosuite observes after a physics step: poses from the `qpos` before it, joints from the one after."""

    before: np.ndarray
    after: np.ndarray


class ControlLoop:
    def __init__(self, model: Any, data: Any, site: int) -> None:
        self._model, self._data = model, data
        self._arm = ArmState.of(model, data, site)
        self._sleeping = SleepingBodies(model, data)
        self.contacts = np.empty((0, 2), np.int32)  # the pairs of geoms that touched in the last physics step

    def new_controller(self) -> OscController:
        """Return the controller of a scene that was just reset. robosuite builds it before it opens the fingers."""
        model, data = self._model, self._data
        opened = data.qpos[FINGERS].copy()
        data.qpos[FINGERS] = model.qpos0[FINGERS]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_crb):
            stage(model, data)
        controller = OscController(self._arm.copy(), model.actuator_ctrlrange)
        data.qpos[FINGERS] = opened
        return controller

    def run(self, controller: OscController, action: np.ndarray, exact: bool, sampled: int) -> JointSample | None:
        """Execute `action` `[7]`. Returns the joints around the physics step `sampled`, or None if it diverged."""
        options, usual = self._model.opt, self._model.opt.tolerance
        options.tolerance = usual if exact else _LEAN_TOLERANCE
        try:
            sample = self._substeps(controller, action, exact, sampled)
        finally:  # the model is shared
            options.tolerance = usual
            self.contacts = np.concatenate([self._data.contact.geom, self._sleeping.wake()])
        warnings = self._data.warning.number[_DIVERGED]
        if warnings.any():  # MuJoCo has put every body back where the model was compiled, and carried on
            warnings[:] = 0
            return None
        return sample

    def _substeps(self, controller: OscController, action: np.ndarray, exact: bool, sampled: int) -> JointSample:
        model, data, sleeping = self._model, self._data, self._sleeping
        qpos, bias, ctrl = data.qpos, data.qfrc_bias, data.ctrl
        for substep in range(1, SUBSTEPS + 1):
            mujoco.mj_step1(model, data)
            if woken := sleeping.disturbed():
                sleeping.wake()
                mujoco.mj_step1(model, data)
            arm = controller.stale or self._arm
            if exact:  # robosuite solves with the old torques once or twice, and each solve warm-starts the next
                mujoco.mj_forwardSkip(model, data, mujoco.mjtStage.mjSTAGE_VEL, 1)
                if controller.stale is None:
                    mujoco.mj_fwdConstraint(model, data)
            if substep == 1:
                controller.set_goal(action, arm)
                controller.stale = None
            controller.set_torques(arm, bias, ctrl, exact)
            if substep == sampled:
                before = qpos.copy()
            mujoco.mj_step2(model, data)
            if substep == sampled:
                sample = JointSample(before, qpos.copy())
            if not exact and (woken or substep == 1):
                sleeping.fall_asleep()
        return sample


class SleepingBodies:
    """Leaves bodies that lie still out of an action, since their contacts are most of a scene's cost.

    Whole kinematic trees sleep: a free object, a drawer or a knob, but never the robot. A sleeping tree is weightless
    and collides only with what still moves. Any such contact wakes all of them.
    """

    def __init__(self, model: Any, data: Any) -> None:
        self._data = data
        self._body_trees = model.body_treeid  # -1, which indexes a spare last entry, for what is fixed
        self._geom_trees, self._dof_trees = model.body_treeid[model.geom_bodyid], model.dof_treeid
        self._first_dofs = np.flatnonzero(np.diff(model.dof_treeid, prepend=-1))
        self._masks = model.body_contype, model.body_conaffinity
        self._usual = model.body_contype.copy(), model.body_conaffinity.copy()
        solid = (model.body_contype | model.body_conaffinity) != 0
        self._quiet_type, self._moving_affinity = _SLEEP_BIT * solid, model.body_conaffinity | _SLEEP_BIT * solid
        self._geoms: np.ndarray | None = None  # which geoms sleep; None: none does
        self._held: tuple[np.ndarray, ...] = ()

    def fall_asleep(self) -> None:
        """Put to sleep each tree that was still in the last physics step, unless it touches one that moved."""
        data = self._data
        moves = (np.abs(data.qvel) > _STILL_SPEED) | (np.abs(data.qacc) > _STILL_ACCELERATION)
        moving = np.append(np.logical_or.reduceat(moves, self._first_dofs), False)
        moving[0] = True  # the robot
        contacts = data.contact.geom
        touching = self._geom_trees[contacts]
        touching = touching[touching.min(axis=1) >= 0]
        while (spreading := moving[touching[:, 0]] != moving[touching[:, 1]]).any():
            moving[touching[spreading]] = True
        if moving[:-1].all():
            return
        self._geoms = ~moving[self._geom_trees] & (self._geom_trees >= 0)
        dofs, bodies = ~moving[self._dof_trees], moving[self._body_trees]
        self._held = dofs, data.qvel[dofs], data.qacc_warmstart[dofs], contacts[self._geoms[contacts].any(axis=1)]
        data.qvel[dofs] = data.qacc_warmstart[dofs] = 0.0
        data.qfrc_applied[dofs] = data.qfrc_bias[dofs] - data.qfrc_spring[dofs]
        self._masks[0][:] = np.where(bodies, self._usual[0], self._quiet_type)
        self._masks[1][:] = np.where(bodies, self._moving_affinity, 0)

    def disturbed(self) -> bool:
        """Return whether the collisions just found involve a sleeping body."""
        return self._geoms is not None and self._data.ncon > 0 and self._geoms[self._data.contact.geom].any()

    def wake(self) -> np.ndarray:
        """Wake all bodies. Returns the pairs of geoms `[N, 2]` that were in contact while they slept."""
        if self._geoms is None:
            return np.empty((0, 2), np.int32)
        data, (dofs, qvel, warm_start, contacts) = self._data, self._held
        data.qvel[dofs], data.qacc_warmstart[dofs], data.qfrc_applied[dofs] = qvel, warm_start, 0.0
        self._masks[0][:], self._masks[1][:] = self._usual
        self._geoms = None
        return contacts
