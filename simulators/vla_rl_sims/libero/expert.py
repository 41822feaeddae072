"""A scripted expert for `libero_object`. It reads the true scene and keeps no plan, so it recovers from mistakes."""

from typing import Any

import numpy as np

from vla_rl.contracts import ActionSpec
from vla_rl_sims.libero.simulation import CollisionBoxes, LiberoSimulation
from vla_rl_sims.osc.loop import FINGERS

EXPERT_SUITE = "libero_object"
_ACTION = ActionSpec()
_OPEN, _CLOSE = _ACTION.gripper_open, _ACTION.gripper_close
_GAIN = 1.2  # the arm covers about a quarter of the commanded distance in one action
_REACH = 0.025  # metres by which the tool goes below an object's top; the palm is not much higher
_TRAVEL = 0.18  # a height above every object and the basket's rim
_YAWS = np.radians(np.arange(-90.0, 90.0, 3.0))
_ACROSS, _ALONG = np.array([-np.sin(_YAWS), np.cos(_YAWS)]), np.array([np.cos(_YAWS), np.sin(_YAWS)])
_HAND, _OPEN_FINGERS = (0.106, 0.038), (0.068, 0.013)  # half their length across, and along


class LiberoExpert:
    """One episode's demonstrator. An imperfection of 1 resembles a hasty teleoperator, with a tremor and poor aim."""

    def __init__(self, simulation: LiberoSimulation, seed: int) -> None:
        ((_, target, region),) = simulation.problem["goal_state"]
        self._object = CollisionBoxes(simulation.model, simulation.objects[target])
        self._others = [
            CollisionBoxes(simulation.model, body) for name, body in simulation.objects.items() if name != target
        ]
        self._basket, self._tool = simulation.model.site(region).id, simulation.tool
        self._rng = np.random.default_rng(seed)
        self._aim = self._rng.normal(size=3) * [0.004, 0.004, 0.0]
        self._tremor = np.zeros(6)

    def landmarks(self, posed: Any) -> np.ndarray:
        """Return (x, y, z, yaw) `[2, 4]` of the point at which to grasp the object, and of the basket's middle."""
        grasp, yaw, _, _ = self._grasp(posed)
        return np.array([[*grasp, yaw], [*posed.site_xpos[self._basket], np.nan]])

    def act(self, posed: Any, qvel: np.ndarray, closing: bool, imperfection: float) -> np.ndarray:
        """Return the next action `[7]`. `posed` is an `MjData`, and `closing` is the gripper's latest command."""
        rotation = posed.site_xmat[self._tool].reshape(3, 3)
        move, yaw, gripper = self._intent(posed, closing, np.ptp(qvel[FINGERS]), imperfection * self._aim)
        across = np.array([-np.sin(yaw), np.cos(yaw), 0.0])  # the line of the fingers, which is the tool's x axis
        turn = np.cross(rotation[:, 2], [0.0, 0.0, -1.0]) + np.cross(rotation[:, 0], across)
        translation = _GAIN * move / _ACTION.metres_per_unit
        motion = np.concatenate(
            [translation / max(1.0, np.abs(translation).max()), np.clip(turn / _ACTION.radians_per_unit, -0.4, 0.4)]
        )
        self._tremor = 0.6 * self._tremor + 0.8 * self._rng.normal(size=6)  # unit variance
        motion += imperfection * self._tremor * [0.15, 0.15, 0.15, 0.02, 0.02, 0.05]
        return np.append(np.clip(motion, -1, 1), gripper).astype(np.float32)

    def _grasp(self, posed: Any) -> tuple[np.ndarray, float, float, float]:
        """Return the grasp's position and yaw (NaN if any will do), the object's width there, and its lowest height."""
        points = self._object.points(posed)
        low, high = points.min(axis=0), points.max(axis=0)
        grasp = (low + high) / 2
        grasp[2] = max(grasp[2], high[2] - _REACH)
        widths = np.ptp(points[:, :2] @ _ACROSS, axis=0)
        crowding = self._crowding(posed, grasp) if low[2] < 0.01 else 0.0
        best = np.argmin(widths + 8 * np.maximum(widths - 0.068, 0.0) + 0.025 * np.abs(_YAWS) + 2 * crowding)
        free = widths.max() < 1.15 * widths.min() and not np.any(crowding)
        return grasp, np.nan if free else _YAWS[best], widths[best], low[2]

    def _crowding(self, posed: Any, grasp: np.ndarray) -> np.ndarray:
        """Return for each yaw the metres by which the gripper comes too near other objects, taken as cylinders."""
        crowding = np.zeros(len(_YAWS))
        for other in self._others:
            points = other.points(posed)
            low, high = points.min(axis=0) - grasp, points.max(axis=0) - grasp
            centre, radius = (low + high)[:2] / 2, (high - low)[:2].max() / 2
            if high[2] > -0.015 and np.hypot(*centre) < radius + 0.125:
                across, along = _HAND if high[2] > _REACH - 0.005 else _OPEN_FINGERS
                gaps = np.maximum([np.abs(centre @ _ACROSS) - across, np.abs(centre @ _ALONG) - along], 0.0)
                crowding += np.maximum(radius + 0.008 - np.hypot(*gaps), 0.0)
        return crowding

    def _intent(self, posed: Any, closing: bool, speed: float, aim: np.ndarray) -> tuple[np.ndarray, float, float]:
        """Return the wanted displacement, yaw and gripper command. `speed` is that of the fingers."""
        tool, gap = posed.site_xpos[self._tool], np.ptp(posed.qpos[FINGERS])
        across = posed.site_xmat[self._tool].reshape(3, 3)[:, 0]
        yaw = float(np.arctan2(-across[0], across[1]))
        grasp, wanted, width, bottom = self._grasp(posed)
        wanted = 0.0 if np.isnan(wanted) else wanted
        to_object, to_basket = grasp + aim - tool, posed.site_xpos[self._basket] + aim - grasp
        off, far = np.hypot(*to_object[:2]), np.hypot(*to_basket[:2])

        if closing and gap > 0.01 and np.linalg.norm(grasp - tool) < 0.035:
            if bottom < 0.01 and (gap > 0.072 or speed > 0.05):  # still closing
                return to_object, yaw, _CLOSE
            rise = _TRAVEL - 0.13 * np.clip((0.035 - far) / 0.015, 0.0, 1.0) - bottom
            pace = 1.0 if far < 0.035 else np.clip(1.2 - rise / 0.08, 0.0, 1.0)  # rise before crossing the others
            return np.array([*pace * to_basket[:2], rise]), yaw, _OPEN if far < 0.025 and bottom < 0.1 else _CLOSE
        if far < 0.06 and off < 0.06 and bottom > 0.01:  # let go over the basket; it may stick to a finger
            return np.array([*to_basket[:2], -0.02]), yaw, _OPEN
        ready = abs(wanted - yaw) < 0.15 and gap > min(width + 0.01, 0.074)
        funnel = 0.05 * np.clip((off - 0.008) / 0.015, 0.0 if ready else 1.0, 1.0)
        height = grasp[2] + funnel + max(_TRAVEL - grasp[2] - 0.05, 0.0) * np.clip((off - 0.03) / 0.04, 0.0, 1.0)
        if off < 0.02 and abs(to_object[2]) < 0.015 and ready:  # the fingers are around it already
            return to_object, wanted, _CLOSE if off < 0.012 and abs(to_object[2]) < 0.008 else _OPEN
        move = np.array([*to_object[:2], height - tool[2]])
        if move[2] > 0.03:
            move[:2] *= 0.1
        return move, wanted, _OPEN
