"""Executing an episode's actions: choosing between the policy's and a person's, and deciding how long each lasts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.execution.targets import DeltaShare, TargetPlanner
from vla_rl_robot.execution.tracking import Tracker, WaitResult
from vla_rl_robot.safety.geometry import length
from vla_rl_robot.settings import FrankaSettings

_FINEST_M = 0.003  # the arm is never awaited more closely
_FRAMES_POLL_S = 0.01
# New frames are fetched and resized at these times before an observation is due, so that little is left to do then.
_EARLY_S = 0.02, 0.01, 0.004


@dataclass(frozen=True)
class ExecutedAction:
    action: np.ndarray  # the policy's, or what a person made of it
    by_person: bool
    status: BridgeStatus  # after the action, with frames
    answer_s: float  # from the observation to the action
    paused: bool  # the action came over half a period late
    progress: WaitResult | None  # None on the fixed clock
    clipped: bool  # by the workspace


class Executor:
    """Executes one episode. An action lasts one period, and a policy's then lasts until the arm has caught up.

    Args:
        start: the status at the episode's first observation.
        prepare: resizes a status's frames early, in case they become the next observation's.
        overdue: says whether the policy has missed its deadline.
    """

    def __init__(
        self,
        config: FrankaSettings,
        client: BridgeClient,
        start: BridgeStatus,
        share: DeltaShare,
        prepare: Callable[[BridgeStatus], object],
        overdue: Callable[[], bool],
    ) -> None:
        self._config, self._client = config, client
        self._prepare, self._overdue = prepare, overdue
        self._tracker = Tracker(config, client)
        self._targets = TargetPlanner(config, self._tracker.start(start), self._tracker.contact, share)
        self._status = start
        self._due: float | None = None  # when the last observation was
        self._steered = False

    def resting(self) -> np.ndarray:
        """Return the action `[D]` that asks for no motion."""
        assert self._status.state is not None
        return self._targets.resting(self._status.state, self._client.operator.closed)

    def execute(self, action: np.ndarray) -> ExecutedAction:
        """Execute the policy's `action` `[D]`, or a person's in its place, and return when the next is due."""
        config, client, seen, period = self._config, self._client, self._status, self._config.period_s
        before = self._targets.target
        action, target, by_person = self._choose(action.copy())
        gliding_s = self._send(before, target)
        sent = client.now()
        paused = self._due is not None and sent - self._due > period / 2
        due = (sent if paused or self._due is None else self._due) + period
        if self._waits():
            progress = self._catch_up(sent, (due, sent + gliding_s + config.pace.timeout_s))
            due = due if client.now() - due < period / 2 else client.now()
        else:
            progress = None
            self._sleep_until(due)
            self._status = client.status(frames=True)
        self._due = due
        if config.safety.dry_run:
            self._show(target)
        return ExecutedAction(
            action, by_person, self._status, sent - seen.time, paused, progress, self._targets.clipped
        )

    def _choose(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the action to execute, its target, and whether a person had a part in it."""
        operator, targets, seen = self._client.operator, self._targets, self._status
        was_steered, self._steered = self._steered, operator.in_control
        if self._config.safety.dry_run:  # the arm has not followed
            assert seen.state is not None
            targets.stop_at(self._tracker.space.measured(seen.state))
        elif self._steered and not was_steered:
            targets.stop_at(self._tracker.commanded(seen))
        wish = targets.wants_closed(action)
        closed, by_person = operator.gripper(wish)
        if self._steered and not self._config.action.steerable:  # a person can only keep such an arm still
            return self.resting(), targets.stay(), True
        if self._steered:
            assert operator.motion is not None
            action = targets.by_person(operator.motion, closed)
            return action, targets.steer(action, seen), True
        if closed != wish:
            action[-1] = targets.gripper_value(closed)
        return action, targets.follow(action, seen), by_person

    def _send(self, before: np.ndarray, target: np.ndarray) -> float:
        """Send the target, and return the seconds that the setpoint needs to reach it."""
        config, closed = self._config, self._client.operator.closed
        if self._waits() and config.action.space == "cartesian":
            return self._tracker.glide(target, length(target[:3] - before[:3]) / config.period_s, closed, self._status)
        self._tracker.send(target, closed)
        return 0.0

    def _waits(self) -> bool:
        return self._config.paced and not self._steered and not self._config.safety.dry_run

    def _catch_up(self, sent: float, until: tuple[float, float]) -> WaitResult:
        """Wait until the arm lags by at most one action's motion, as it did in training, and for fresh frames."""
        client, pace, operator = self._client, self._config.pace, self._client.operator

        def interrupted() -> bool:
            return bool(operator.said) or operator.in_control or self._overdue()

        tolerance = min(max(self._targets.motion_m, _FINEST_M), pace.tolerance)
        progress = self._tracker.wait(tolerance, sent, until, interrupted)
        # A slow camera costs time as well: its frame must show the arm as it is now.
        oldest = client.now() - self._config.period_s
        while True:
            status = self._status = client.status(frames=True)
            fresh = all(frame.stamp >= oldest for frame in status.frames.values())
            if fresh or status.epoch != client.epoch or interrupted():
                return progress
            self._tracker.keep_going(status)
            client.sleep(_FRAMES_POLL_S)

    def _sleep_until(self, due: float) -> None:
        client = self._client
        for early in () if client.simulated else _EARLY_S:
            if (spare := due - early - client.now()) > 0:
                client.sleep(spare)
                self._prepare(client.status(frames=True))
        client.sleep(max(due - client.now(), 0.0))

    def _show(self, target: np.ndarray) -> None:
        if (command := self._status.command) is not None:
            asked, sent = (np.array2string(each, precision=3, suppress_small=True) for each in (target, command))
            gripper = "closed" if self._client.operator.closed else "open"
            print(f"Asked {asked}; would send {sent}, gripper {gripper}", flush=True)
