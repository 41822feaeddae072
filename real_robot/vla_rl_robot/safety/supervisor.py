"""Decides on each tick whether the policy may move the arm.

DISARMED, HOLDING --arm(), with no fault--> RUNNING --stop() or a fault--> HOLDING
any mode --the arm reports a reflex--> REFLEX --recover()--> RECOVERING --stop()--> REFLEX
RECOVERING --the arm reports none--> HOLDING, or DISARMED if it was never armed
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence

from vla_rl_robot.safety.checks import check_age, checked_action, checked_state
from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import length
from vla_rl_robot.safety.hold import Hold
from vla_rl_robot.safety.joint_limiter import JointLimiter
from vla_rl_robot.safety.messages import ArmState, Decision, Fault, Mode, Reason, Space
from vla_rl_robot.safety.pose_limiter import PoseLimiter

_BLIND_TICKS = 10  # for which a hold is repeated without a usable state, since one message may be lost
_FREE = (Reason.STOP, Reason.STALE_FRAME, Reason.SILENT_POLICY, Reason.BAD_ACTION)  # no sign of an obstacle


class Supervisor:
    """One thread calls `tick`. `arm`, `stop` and `recover` may come from any thread or from a signal handler.

    Those three take effect on the next tick, so a bridge that is told to exit must tick on for `BRAKING_S` and
    publish the hold. A request that cannot be met on that tick is dropped, and a stop cancels the other two.
    """

    def __init__(self, config: SafetyConfig, space: Space, cameras: Sequence[str] = ()) -> None:
        self._config, self._space, self._cameras = config, Space(space), tuple(cameras)
        self._requests: deque[tuple[str, str]] = deque()  # appends are atomic; a lock could deadlock a handler
        self._mode = Mode.DISARMED
        self._fault: Fault | None = None
        self._source: PoseLimiter | JointLimiter | Hold | None = None  # of the command; None until first armed
        self._measured: ArmState | None = None  # the latest usable state
        self._ticked = self._acted = math.nan
        self._blind = 0  # ticks since the last usable state

    def arm(self) -> None:
        """Hand the arm to the policy, unless there is a fault."""
        self._requests.append(("arm", ""))

    def stop(self, by: str = "the operator") -> None:
        self._requests.append(("stop", by))

    def recover(self) -> None:
        """Allow one attempt at error recovery after a reflex. Arming is a separate, later step."""
        self._requests.append(("recover", ""))

    def tick(
        self, now: float, state: ArmState | None, action: object = None, frames: Mapping[str, float] | None = None
    ) -> Decision:
        """`now` is in seconds on a monotonic clock, and `frames` has each camera's latest capture time on it.

        Pass the latest `state` on every tick, new or not.
        Pass an `action` only on the tick when it is new: it stays in force, and its age is the policy's silence.
        Actions are ignored unless the arm was running before this tick.
        """
        requests = dict(self._requests.popleft() for _ in range(len(self._requests)))
        before, dt, self._ticked = self._mode, float(now) - self._ticked, float(now)
        fresh: ArmState | None = None
        fault: Fault | None = None
        try:
            fresh = self._measured = checked_state(state, now, self._config.state_timeout)
            self._check_surroundings(now, fresh, frames or {})
        except Fault as found:
            fault = found
        free = fault is None or fault.reason in _FREE
        if isinstance(self._source, Hold) and fresh is not None:
            self._source.follow(dt if free else math.inf, fresh)  # a force ends the braking for good
        if "stop" in requests:
            fault, requests = Fault(Reason.STOP, f"Stopped by {requests['stop']}."), {"stop": ""}

        reflex = state is not None and bool(state.reflex)  # believed even if the rest of the state is unusable
        recover = False
        if before in (Mode.REFLEX, Mode.RECOVERING):
            recover = "recover" in requests
            self._await_recovery(recover, "stop" in requests, fresh)
        elif reflex:
            self._hold(Mode.REFLEX, Fault(Reason.REFLEX, "The arm stopped itself. Clear the cause, recover, then arm."))
        elif before is Mode.RUNNING:
            if fault := fault or self._run(now, dt, action):
                limiter = self._source
                self._hold(Mode.HOLDING, fault)
                if free and fault.reason in _FREE and isinstance(limiter, PoseLimiter):
                    assert isinstance(self._source, Hold)
                    self._source.brake(limiter.command)
        elif "arm" in requests:
            self._start(now, fault)

        if isinstance(self._source, Hold) and fresh is not None:
            if self._blind:
                self._latch()  # the arm may have been moved meanwhile, or its controller restarted
            self._source.keep_near(fresh)
        self._blind = 0 if fresh is not None else self._blind + 1
        preview = None if self._source is None else self._source.command.copy()
        sending = not self._config.dry_run
        command = preview if sending and self._blind <= _BLIND_TICKS else None
        clear_queue = self._mode is not before
        return Decision(self._mode, command, preview, self._fault, clear_queue, recover and sending)

    def _check_surroundings(self, now: float, state: ArmState, frames: Mapping[str, float]) -> None:
        config = self._config
        if not config.waive_force_limit:
            if state.force is None:
                raise Fault(
                    Reason.BAD_STATE,
                    "The arm reports no force, or one that is not three finite numbers. To run without a force "
                    "limit, set robot.safety.waive_force_limit=true.",
                )
            if (force := length(state.force)) > config.max_force:
                raise Fault(
                    Reason.FORCE, f"The force is {force:.3g} N, but robot.safety.max_force is {config.max_force} N."
                )
        for camera in self._cameras:
            what = f"The frame of the camera '{camera}'"
            check_age(Reason.STALE_FRAME, what, frames.get(camera), now, config.frame_timeout, "frame_timeout")

    def _start(self, now: float, fault: Fault | None) -> None:
        self._fault = fault
        if fault is not None:
            return
        assert self._measured is not None
        if self._space is Space.POSE:
            self._source = PoseLimiter(self._config, self._measured)
        else:
            self._source = JointLimiter(self._config, self._measured, self._space is Space.JOINT_VELOCITY)
        self._mode, self._acted = Mode.RUNNING, now

    def _run(self, now: float, dt: float, action: object) -> Fault | None:
        config, limiter = self._config, self._source
        assert isinstance(limiter, (PoseLimiter, JointLimiter)) and self._measured is not None
        if not 0 <= dt <= config.tick_timeout:
            return Fault(
                Reason.CLOCK,
                f"The clock moved by {dt:.3f} s between two ticks, but it must move forwards, and by at most "
                f"robot.safety.tick_timeout, {config.tick_timeout} s.",
            )
        try:
            if action is not None:
                limiter.target, self._acted = checked_action(action, self._space), now
            what = "The policy's last action"
            check_age(Reason.SILENT_POLICY, what, self._acted, now, config.policy_timeout, "policy_timeout")
            limiter.advance(dt, self._measured)
        except Fault as fault:
            return fault
        return None

    def _hold(self, mode: Mode, fault: Fault) -> None:
        self._mode, self._fault = mode, fault
        self._latch()

    def _latch(self) -> None:
        if self._source is not None and self._measured is not None:
            self._source = Hold(self._config, self._space, self._measured)

    def _await_recovery(self, recover: bool, stop: bool, fresh: ArmState | None) -> None:
        if fresh is not None and fresh.reflex:
            self._latch()  # a braked arm cannot sag, and its controller must not wake up to an old target
        if stop:
            self._mode = Mode.REFLEX
        elif recover:
            self._mode = Mode.RECOVERING
        elif self._mode is Mode.RECOVERING and fresh is not None and not fresh.reflex:
            self._mode = Mode.DISARMED if self._source is None else Mode.HOLDING
            self._fault = Fault(Reason.REFLEX, "The arm has recovered from a reflex. Arm it to go on.")
