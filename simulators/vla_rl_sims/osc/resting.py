"""Lets things that lie still sit out an action. Their contacts are most of the cost of a scene."""

from typing import Any

import numpy as np

_STILL_SPEED = 1e-4  # m/s or rad/s: 5e-6 in one action
_STILL_ACCELERATION = 1e-2  # m/s² or rad/s²: 1.3e-5 in one action
_QUIET = 1 << 30  # a collision bit that no scene uses


class Resting:
    """A thing is a kinematic tree other than the robot: a free object, a drawer, a knob.

    While it rests it is weightless, and collides only with what still moves. Any such contact wakes everything.
    """

    def __init__(self, model: Any, data: Any) -> None:
        self._data = data
        self._body_trees = model.body_treeid  # -1, which indexes a spare last entry, for what is fixed
        self._geom_trees, self._dof_trees = model.body_treeid[model.geom_bodyid], model.dof_treeid
        self._first_dofs = np.flatnonzero(np.diff(model.dof_treeid, prepend=-1))
        self._masks = model.body_contype, model.body_conaffinity
        self._usual = model.body_contype.copy(), model.body_conaffinity.copy()
        solid = (model.body_contype | model.body_conaffinity) != 0
        self._quiet_type, self._moving_affinity = _QUIET * solid, model.body_conaffinity | _QUIET * solid
        self._geoms: np.ndarray | None = None  # which rest; None: none does
        self._held: tuple[np.ndarray, ...] = ()

    def begin(self) -> None:
        """Put to rest what was still in the physics step just taken, unless it touches something that was not."""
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
        """Whether the collisions just found involve something that rests."""
        return self._geoms is not None and self._data.ncon > 0 and self._geoms[self._data.contact.geom].any()

    def end(self) -> np.ndarray:
        """Wake everything. Returns the pairs of geoms that have been touching unseen."""
        if self._geoms is None:
            return np.empty((0, 2), np.int32)
        data, (dofs, qvel, warm_start, contacts) = self._data, self._held
        data.qvel[dofs], data.qacc_warmstart[dofs], data.qfrc_applied[dofs] = qvel, warm_start, 0.0
        self._masks[0][:], self._masks[1][:] = self._usual
        self._geoms = None
        return contacts
