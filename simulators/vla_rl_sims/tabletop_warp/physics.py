"""Many copies of a tabletop scene in MuJoCo Warp, advanced an action at a time by recorded graphs."""

import copy
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl.contracts import require
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.world import TabletopWorld
from vla_rl_sims.tabletop_warp.control import control
from vla_rl_sims.tabletop_warp.device import record
from vla_rl_sims.tabletop_warp.success import Judge

CONTACTS, CONSTRAINTS = 64, 256  # room per world. Contacts are pooled, and each takes four constraints.

VARIED = (
    *("cam_pos", "cam_quat", "geom_friction"),
    *("body_mass", "body_subtreemass", "body_inertia", "body_invweight0", "dof_invweight0"),
)
"""The fields of the model that a variation changes, besides the looks."""

_STATE = ("time", "qpos", "qvel", "ctrl", "qacc_warmstart", "mocap_pos", "mocap_quat")
_HARMLESS = mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS  # the C engine goes on after these too


class Physics:
    """Call everything with the device current. `stage` is a scene of the C engine, at some episode's start."""

    def __init__(self, suite: str, stage: TabletopWorld, size: int) -> None:
        model = copy.copy(stage.model)
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD)  # boxes collide by formula, not by search
        self.model = mjw.put_model(model, batch_sizes=dict.fromkeys(VARIED, size))
        self.model.opt.warn_overflow = 0  # `faults` reports them
        self.data = mjw.put_data(model, stage.data, nworld=size, nconmax=CONTACTS, njmax=CONSTRAINTS)
        self.judge = Judge(suite, self.model, self.data)
        self.goal_rotations = wp.array(np.tile(stage.goal_rotation, (size, 1, 1)), dtype=wp.mat33)
        self._delays, self._countdown = wp.zeros(size, dtype=int), wp.zeros(size, dtype=int)
        self._actions, self._substeps = wp.zeros((size, panda.ACTION.size), dtype=float), stage.substeps
        self._step, self._finish = record(self._launch_step), record(self._launch_finish)

    def lasting(self) -> list[wp.array]:
        """Every array that outlasts an action."""
        return _fields(self.model, self.data, self.goal_rotations, self._delays)

    def start_of(self, stage: TabletopWorld) -> list[np.ndarray]:
        """What a world's rows of `lasting` must hold to start as `stage` does. They are not copies."""
        require(stage.delay <= self._substeps, "delay_s", stage.variation.delay_s, "at most 0.1 in sim=tabletop_warp")
        return _fields(stage.model, stage.data, stage.goal_rotation, stage.delay)

    def act(self, actions: np.ndarray) -> np.ndarray:
        """Whether each world succeeded. Nothing comes back from the device before that."""
        self._actions.assign(np.ascontiguousarray(actions, np.float32))
        self.data.overflow.zero_()
        wp.copy(self._countdown, self._delays)
        for _ in range(self._substeps):
            wp.capture_launch(self._step)
        wp.capture_launch(self._finish)
        return self.judge.success.numpy().copy()

    def faults(self) -> np.ndarray:
        """`OverflowType` flags `[N]` of the latest action, which include accelerations that are not finite."""
        return self.data.overflow.numpy() & ~int(_HARMLESS)

    def _launch_step(self) -> None:
        self._launch_control()
        mjw.step(self.model, self.data)

    def _launch_finish(self) -> None:
        self._launch_control()  # for a delay of a whole action
        self.launch_poses()
        self.judge.launch()

    def _launch_control(self) -> None:
        inputs = [self._actions, self._countdown, self.data.qpos, self.model.jnt_range]
        wp.launch(control, self.data.nworld, inputs, [self.goal_rotations, self.data.ctrl])

    def launch_poses(self) -> None:
        """A step leaves the poses behind the joints."""
        mjw.kinematics(self.model, self.data)
        mjw.camlight(self.model, self.data)


def _fields(model: Any, data: Any, *others: Any) -> list[Any]:
    """Of either engine, which name them alike."""
    return [*(getattr(model, name) for name in VARIED), *(getattr(data, name) for name in _STATE), *others]
