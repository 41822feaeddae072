"""The virtual Franka's hand and cameras."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple

import mujoco
import numpy as np

from vla_rl.contracts import Episode
from vla_rl_robot.driver import Frame
from vla_rl_sims.tabletop.panda import FINGER_OPEN
from vla_rl_sims.tabletop.variation import noise_seed, noisy_frame
from vla_rl_sims.tabletop.world import TabletopWorld

_MAX_FORCE = 70.0
_THERE, _STILL = 0.0005, 0.002  # m and m/s of one finger
_ADAPTER_OPEN, _ADAPTER_SPEED, _ADAPTER_FORCE = 0.07, 0.1, 50.0


class HandGoal(NamedTuple):
    number: int | None  # None: nobody waits for its result
    close: bool
    speed: float  # of the width
    force: float  # of each finger


class VirtualHand:
    """A Franka Hand, which runs its goals in turn. It calls `finished(number, error)`, with "" for a success."""

    def __init__(self, finished: Callable[[int, str], None]) -> None:
        self._finished = finished
        self._goals: deque[HandGoal] = deque()
        self._begun = False
        self._grasp: HandGoal | None = None  # whose force the fingers keep up
        self._setpoint = FINGER_OPEN
        self._adapter_closing = False
        self.refusing = False  # every goal fails

    def attach(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        model.actuator_forcerange[7:9] = -_MAX_FORCE, _MAX_FORCE
        self._qpos, self._qvel, self._ctrl = data.qpos, data.qvel, data.ctrl
        self._gain = float(model.actuator_gainprm[7, 0])
        self._ctrl[7:9] = self._setpoint

    @property
    def width(self) -> float:
        return min(max(self._qpos.item(7) + self._qpos.item(8), 0.0), 2 * FINGER_OPEN)

    @property
    def closing(self) -> bool:
        """Whether it grasps, or is on its way to."""
        return self._goals[-1].close if self._goals else self._grasp is not None

    def take(self, goal: HandGoal) -> None:
        self._goals.append(goal)

    def adapt(self, close: bool) -> None:
        """Act as CRISP's adapter, which obeys only if both the width and its own last command are the opposite."""
        if close == (self.width > _ADAPTER_OPEN) and close != self._adapter_closing:
            self._adapter_closing = close
            self.take(HandGoal(None, close, _ADAPTER_SPEED, _ADAPTER_FORCE))

    def hand_over(self, speed: float, force: float) -> None:
        """Grasp an object that has been put between the fingers."""
        while self._goals:
            self._finish("")
        self._grasp, self._adapter_closing = HandGoal(None, True, speed, force), True
        self._ctrl[7:9] = self._setpoint = self.width / 2 - force / self._gain

    def advance(self, seconds: float) -> None:
        if self._goals and not self._begun:
            self._begin(self._goals[0])
        goal = self._goals[0] if self._begun else self._grasp
        if goal is None:
            return
        finger, stride = self.width / 2, goal.speed / 2 * seconds
        pressing = goal.force if goal.close else _MAX_FORCE
        if goal.close:
            furthest = finger - pressing / self._gain if finger > _THERE else 0.0
            self._setpoint = max(self._setpoint - stride, furthest)
        else:
            furthest = min(finger + pressing / self._gain, FINGER_OPEN)
            self._setpoint = min(self._setpoint + stride, furthest)
        self._ctrl[7:9] = self._setpoint
        if self._begun and self._setpoint == furthest and abs(self._qvel.item(7)) < _STILL:
            self._grasp = goal if goal.close else None
            self._finish("" if goal.close or finger > FINGER_OPEN - 2 * _THERE else "The fingers are blocked.")

    def _begin(self, goal: HandGoal) -> None:
        if self.refusing:
            self._finish("The hand refused the command.")
            return
        grasping, self._grasp = self._grasp is not None, None
        self._ctrl[7:9] = self._setpoint = self.width / 2
        if grasping and goal.close:
            self._finish("The hand was grasping already, and has let go.")
        else:
            self._begun = True

    def _finish(self, error: str) -> None:
        number, self._begun = self._goals.popleft().number, False
        if number is not None:
            self._finished(number, error)


class LazyFrame(Frame):
    """A frame that is rendered only if its pixels are read."""

    _draw: Callable[[], np.ndarray]

    def __init__(self, stamp: float, side: int, draw: Callable[[], np.ndarray]) -> None:
        vars(self).update(stamp=stamp, encoding="rgb8", height=side, width=side, step=3 * side, _draw=draw)

    @cached_property
    def data(self) -> bytes:
        return self._draw().tobytes()


class VirtualCameras:
    """Show one episode's scene as it was `delay` ticks before each stamp. Only one thread may render."""

    def __init__(self, world: TabletopWorld, episode: Episode, side: int, delay: int, scratch: mujoco.MjData) -> None:
        self._model, self._renderer, self._variation = world.model, world.renderer, world.variation
        self._episode, self._side, self._scratch = episode, side, scratch
        self._places = world.data.mocap_pos.copy(), world.data.mocap_quat.copy()
        self._qpos, self._count = world.data.qpos, 0
        self._history = deque([self._qpos.copy()], maxlen=delay + 1)

    def tick(self) -> None:
        self._history.append(self._qpos.copy())

    def capture(self, now: float, roles: Iterable[str]) -> dict[str, Frame]:
        self._count += 1
        seen = self._history[0], self._count
        return {role: LazyFrame(now, self._side, partial(self._draw, role, *seen)) for role in roles}

    def _draw(self, role: str, qpos: np.ndarray, count: int) -> np.ndarray:
        model, data = self._model, self._scratch
        data.qpos[:], (data.mocap_pos[:], data.mocap_quat[:]) = qpos, self._places
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        pixels = self._renderer.render(data, model.camera(role).id, self._side, self._side)
        if not self._variation.pixel_noise:
            return pixels
        return noisy_frame(pixels, self._variation, noise_seed(role, self._episode, count))
