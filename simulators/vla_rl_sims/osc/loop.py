"""One action of robosuite's control loop, around MuJoCo's split step."""

from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.osc.controller import Controller, Reading
from vla_rl_sims.osc.resting import Resting
from vla_rl_sims.osc.torques import JOINTS

SUBSTEPS = 25  # of 2 ms
FINGERS = slice(JOINTS, JOINTS + 2)
# Stock's repeated solves converge further than its tolerance of 1e-8 asks. One solve that stopped there would be
# off by up to 1e-2 after an action with contacts.
_LEAN_TOLERANCE = 1e-12
_DIVERGED = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)


@dataclass(frozen=True)
class Sample:
    """What robosuite observes after a physics step: poses from the `qpos` before it, joints from the one after."""

    before: np.ndarray
    after: np.ndarray


class Loop:
    def __init__(self, model: Any, data: Any, site: int) -> None:
        self._model, self._data = model, data
        self._reading = Reading.of(model, data, site)
        self._resting = Resting(model, data)
        self.contacts = np.empty((0, 2), np.int32)  # the pairs of geoms that touched in the last physics step

    def new_controller(self) -> Controller:
        """The controller of a scene that was just reset. robosuite builds it before it opens the fingers."""
        model, data = self._model, self._data
        opened = data.qpos[FINGERS].copy()
        data.qpos[FINGERS] = model.qpos0[FINGERS]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_crb):
            stage(model, data)
        controller = Controller(self._reading.copy(), model.actuator_ctrlrange)
        data.qpos[FINGERS] = opened
        return controller

    def run(self, controller: Controller, action: np.ndarray, exact: bool, sampled: int) -> Sample | None:
        """Execute `action`, and return what is observed after physics step `sampled`. None: it diverged."""
        options, usual = self._model.opt, self._model.opt.tolerance
        options.tolerance = usual if exact else _LEAN_TOLERANCE
        try:
            sample = self._substeps(controller, action, exact, sampled)
        finally:  # the model is shared
            options.tolerance = usual
            self.contacts = np.concatenate([self._data.contact.geom, self._resting.end()])
        warnings = self._data.warning.number[_DIVERGED]
        if warnings.any():  # MuJoCo has put every body back where the model was compiled, and carried on
            warnings[:] = 0
            return None
        return sample

    def _substeps(self, controller: Controller, action: np.ndarray, exact: bool, sampled: int) -> Sample:
        model, data, resting = self._model, self._data, self._resting
        qpos, bias, ctrl = data.qpos, data.qfrc_bias, data.ctrl
        for substep in range(1, SUBSTEPS + 1):
            mujoco.mj_step1(model, data)
            if woken := resting.disturbed():
                resting.end()
                mujoco.mj_step1(model, data)
            reading = controller.stale or self._reading
            if exact:  # robosuite solves with the old torques once or twice, and each solve warm-starts the next
                mujoco.mj_forwardSkip(model, data, mujoco.mjtStage.mjSTAGE_VEL, 1)
                if controller.stale is None:
                    mujoco.mj_fwdConstraint(model, data)
            if substep == 1:
                controller.aim(action, reading)
                controller.stale = None
            controller.drive(reading, bias, ctrl, exact)
            if substep == sampled:
                before = qpos.copy()
            mujoco.mj_step2(model, data)
            if substep == sampled:
                sample = Sample(before, qpos.copy())
            if not exact and (woken or substep == 1):
                resting.begin()
        return sample
