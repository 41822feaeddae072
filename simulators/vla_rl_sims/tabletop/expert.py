"""A scripted expert. It reads the true scene and keeps no plan, so it recovers from mistakes."""

import numpy as np

from vla_rl.contracts import Episode, derive_seed
from vla_rl_sims.tabletop.panda import ACTION, DOWN, tool_pose, turn, turn_between
from vla_rl_sims.tabletop.suites import Suite

_OPEN, _CLOSE = ACTION.gripper_open, ACTION.gripper_close
_CLEARANCE = 0.06  # metres above a target while far from it


class Expert:
    """One episode's demonstrator. An imperfection of 1 resembles a hasty teleoperator, with a tremor and poor aim."""

    def __init__(self, suite: Suite, episode: Episode, delay_s: float) -> None:
        self._suite = suite
        self._gain = 0.9 / (1 + delay_s * ACTION.rate_hz)  # a late hand overshoots unless it is gentler
        self._rng = np.random.default_rng(derive_seed("expert", episode.noise_seed(0)))
        self._aim = self._rng.normal(size=3) * [0.004, 0.004, 0.0]
        self._tremor = np.zeros(6)

    def act(self, qpos: np.ndarray, ctrl: np.ndarray, landmarks: np.ndarray, imperfection: float) -> np.ndarray:
        """Return the next action `[7]`, from `MjData`'s `qpos` and `ctrl` and the suite's `landmarks` `[2, 4]`."""
        tool, rotation, _ = tool_pose(qpos[:7])
        aimed = landmarks.copy()
        aimed[:, :3] += imperfection * self._aim
        move, yaw, gripper = self.intent(tool, rotation, qpos[7] + qpos[8], ctrl[7] == 0, aimed)

        facing = turn(np.array([0.0, 0.0, yaw])) @ DOWN
        translation = self._gain * move / ACTION.metres_per_unit
        motion = np.concatenate(
            [
                translation / max(1.0, np.abs(translation).max()),
                np.clip(0.6 * turn_between(rotation, facing) / ACTION.radians_per_unit, -0.3, 0.3),
            ]
        )
        self._tremor = 0.6 * self._tremor + 0.8 * self._rng.normal(size=6)  # unit variance
        motion += imperfection * self._tremor * [0.15, 0.15, 0.15, 0.02, 0.02, 0.05]
        return np.append(np.clip(motion, -1, 1), gripper).astype(np.float32)

    def intent(
        self, tool: np.ndarray, rotation: np.ndarray, width: float, closing: bool, landmarks: np.ndarray
    ) -> tuple[np.ndarray, float, float]:
        """Return the wanted displacement `[3]`, yaw and gripper command. `width` is the gap between the fingers."""
        (prop, prop_yaw), (goal, goal_yaw) = ((row[:3], row[3]) for row in landmarks)
        yaw = float(np.arctan2(rotation[1, 0], rotation[0, 0]))
        if not self._suite.grasps:
            return goal - tool, 0.0, _OPEN
        if not self._suite.releases:
            error = _square_turn(goal_yaw - prop_yaw)
            move = goal - prop
            if move[2] < -0.025:  # the tip is not yet in the hole
                move = _approach(move, 0.002 - 0.02 * abs(error), 0.042, 0.002)
            move[2] = max(move[2], -0.012) if goal[2] - prop[2] > -0.06 else move[2]
            return move, yaw + error, _CLOSE

        to_prop, to_goal = prop - tool, goal - prop
        placed = np.hypot(*to_goal[:2]) < 0.012 and abs(to_goal[2]) < 0.008
        if placed:
            return np.array([0.0, 0.0, 0.0 if closing else 0.02]), yaw, _OPEN
        if closing and width > 0.03 and np.linalg.norm(to_prop) < 0.03:
            if width > 0.05:  # still closing
                return to_prop, yaw, _CLOSE
            move = _approach(to_goal, 0.008, _CLEARANCE, 0.04)
            if move[2] > 0.035:  # rise before crossing the other props
                move[:2] *= 0.1
            return move, yaw, _CLOSE
        error = _square_turn(prop_yaw - yaw)
        wanted = yaw + error if abs(yaw + error) < 1.0 else _square_turn(prop_yaw)
        around = np.hypot(*to_prop[:2]) < 0.012 and abs(to_prop[2]) < 0.012 and width > 0.06
        return _approach(to_prop, 0.012, _CLEARANCE, 0.03), wanted, _CLOSE if around else _OPEN


def _approach(offset: np.ndarray, aligned: float, clearance: float, funnel: float) -> np.ndarray:
    """Return `offset`, raised by up to `clearance` until the tool is within `aligned` of the target's vertical."""
    height = clearance * np.clip((np.hypot(*offset[:2]) - aligned) / funnel, 0.0, 1.0)
    return offset + np.array([0.0, 0.0, height])


def _square_turn(angle: float) -> float:
    """Return the smallest rotation that is equivalent to `angle` for a square."""
    return (angle + np.pi / 4) % (np.pi / 2) - np.pi / 4
