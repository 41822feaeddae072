"""Decides on each tick whether the policy may move the arm.

DISARMED, HOLDING --arm(), with no fault--> RUNNING --stop() or a fault--> HOLDING
any mode --the arm reports a reflex--> REFLEX --recover()--> RECOVERING --stop()--> REFLEX
DISARMED, HOLDING --recover()--> RECOVERING --stop()--> where it came from
RECOVERING --a fresh state has no reflex--> HOLDING, or DISARMED if it was never armed

While RUNNING the arm *rests* from arming or `rest()` until the next action: it is held, and no action is awaited.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.geometry import Coordinates
from vla_rl_robot.safety.hold import Hold, LoadEstimator
from vla_rl_robot.safety.limiters import REACH, JointLimiter, PoseLimiter
from vla_rl_robot.safety.messages import (
    ArmState,
    Decision,
    Fault,
    LimitCounts,
    Mode,
    Reason,
    Space,
    check_age,
    checked_action,
)
from vla_rl_robot.safety.monitors import JointMonitor, StallMonitor, StateEstimator, WrenchMonitor, check_setup

_BLIND_TICKS = 10  # for which a hold is repeated without a usable state, since one message may be lost
_VELOCITY_PERIODS = 1.5  # for which a joint velocity lasts
# After this share of its timeout without a new state, the command waits for one. If none comes, the stop is spread
# out, and a springy arm swings back less.
_OVERDUE = 0.3
_GUIDED = 0.005  # metres or radians: an arm in a reflex that has moved less is only settling
_TOOL = Coordinates(Space.POSE)


class Supervisor:
    """The safety state machine. One thread calls `tick`; any thread or signal handler `arm`, `stop` and `recover`.

    Those three take effect on the next tick, so a bridge that is told to exit must tick on for `BRAKING_S` and
    publish the hold. A request that cannot be met on that tick is dropped, and a stop cancels the other two.

    `period_s` is the length of an action. With `real`, the arm's model and tool are checked at arming.
    """

    def __init__(
        self,
        config: SafetyConfig,
        space: Space,
        cameras: Sequence[str] = (),
        period_s: float = math.inf,
        real: bool = False,
    ) -> None:
        self._config, self._space, self._period_s, self._real = config, Space(space), period_s, real
        self._cameras = {camera: f"The frame of the camera '{camera}'" for camera in cameras}
        self._coordinates = Coordinates(self._space)
        self.estimator, self._load = StateEstimator(config), LoadEstimator(self._coordinates)
        self.counts = LimitCounts()
        self._requests: deque[tuple[str, str]] = deque()  # appends are atomic; a lock could deadlock a handler
        self._mode = self._before_recovery = Mode.DISARMED
        self._fault: Fault | None = None
        self._source: PoseLimiter | JointLimiter | Hold | None = None  # of the command; None until first armed
        self._latched: ArmState | None = None  # the state on which the last hold was placed
        self._joints: JointMonitor | None = None
        self._stall, self._wrench = StallMonitor(config), WrenchMonitor(config)
        self._ticked = self._alive = math.nan  # the times of the last tick, and of the policy's last sign of life
        self._acted: float | None = None  # when the action that is in force came
        self._blind = 0  # ticks since the last usable state, not counting those of gliding

    def arm(self) -> None:
        """Hand the arm to the policy, unless there is a fault."""
        self._requests.append(("arm", ""))

    def stop(self, by: str = "the operator") -> None:
        self._requests.append(("stop", by))

    def recover(self) -> None:
        """Allow one attempt at error recovery, unless the arm is running. Arming is a separate, later step."""
        self._requests.append(("recover", ""))

    def rest(self) -> None:
        """From the next tick on, let go of the last action and keep the arm where it is."""
        self._requests.append(("rest", ""))

    def keep_alive(self) -> None:
        """Note that the policy has not fallen silent. This does not prolong a joint velocity."""
        self._requests.append(("keep_alive", ""))

    def rescale_sag(self, share: float) -> None:
        """Allow for a change of stiffness that multiplies a load's sag by `share`. Call it at rest, between ticks."""
        source, state = self._source, self.estimator.state
        assert isinstance(source, Hold) and state is not None
        sag = self._load.sag(state, source.command)
        self._load.rescale(share)
        self._source = self._hold_at(self._coordinates.moved(source.command, (share - 1) * sag), source.command)

    @property
    def resting(self) -> bool:
        """Whether no action is in force."""
        return self._source is None or isinstance(self._source, Hold)

    @property
    def settling(self) -> bool:
        """Whether the command is braking, or is about to."""
        if isinstance(self._source, Hold):
            return self._source.braking
        return self._source is not None and ("rest", "") in self._requests.copy()

    def tool_velocity(self) -> np.ndarray:
        """Return the tool's linear and angular velocity `[6]`, on the base's axes."""
        return self.estimator.velocity(_TOOL)

    def tick(
        self,
        now: float,
        state: ArmState | None,
        action: object = None,
        frames: Mapping[str, float] | None = None,
        trouble: Fault | None = None,
        following: bool = True,
    ) -> Decision:
        """Decide what to command now.

        Args:
            now: seconds on a monotonic clock.
            state: the latest, new or not.
            action: `[7]`, only on the tick when it is new. It stays in force, and its age is the policy's silence. It
                is ignored unless the arm was running before this tick.
            frames: each camera's latest capture time.
            trouble: a fault of the driver or the hand.
            following: False while no controller obeys the commands, so that the arm may be guided anywhere.
        """
        requests = dict(self._requests.popleft() for _ in range(len(self._requests)))
        before, dt, self._ticked = self._mode, float(now) - self._ticked, float(now)
        earlier = self.estimator.state
        fresh, fault = self._sense(now, state, frames or {}, trouble)
        if "stop" in requests:
            fault, requests = Fault(Reason.STOP, f"Stopped by {requests['stop']}."), {"stop": ""}
        if fresh is not None and not following and before is not Mode.RUNNING:
            self._latch(fresh, brake=False)
        elif fresh is not None and self._source is not None:
            self._follow(dt, fresh, fresh is not earlier)
        elif isinstance(self._source, Hold):
            self._source.follow_blindly(dt)

        reflex = state is not None and bool(state.reflex)  # believed even if the rest of the state is unusable
        recover = "recover" in requests and before is not Mode.RUNNING
        if before in (Mode.REFLEX, Mode.RECOVERING):
            self._await_recovery(recover, "stop" in requests, reflex, fresh)
        elif reflex:
            recover = False  # it was asked for before anybody knew of this reflex
            self._enter_reflex(Mode.REFLEX, fresh)
        elif before is Mode.RUNNING:
            if fault := fault or self._run(now, dt, action, requests, fresh is not earlier):
                self._mode, self._fault = Mode.HOLDING, fault
                self._let_go(fresh)
        elif recover:
            self._mode, self._before_recovery = Mode.RECOVERING, before
        elif "arm" in requests:
            self._start(fault)

        if isinstance(self._source, Hold) and fresh is not None:
            self._source.keep_near(fresh)
        if fresh is not None:
            self._blind = 0
        elif not (self._blind and self.settling):
            self._blind += 1
        preview = None if self._source is None else self._source.command.copy()
        sending = not self._config.dry_run
        command = preview if sending and self._blind <= _BLIND_TICKS else None
        return Decision(self._mode, command, preview, self._fault, self._mode is not before, recover and sending)

    def _sense(
        self, now: float, state: ArmState | None, frames: Mapping[str, float], trouble: Fault | None
    ) -> tuple[ArmState | None, Fault | None]:
        """Return the state if it is usable, and any fault that forbids motion."""
        config, source, fresh = self._config, self._source, None
        strain = source.strain if isinstance(source, (PoseLimiter, JointLimiter)) else math.inf
        try:
            fresh = self.estimator.read(state, now)
            self._wrench.check(now, fresh, strain)
            for camera, what in self._cameras.items():
                check_age(Reason.STALE_FRAME, what, frames.get(camera), now, config.frame_timeout, "frame_timeout")
        except Fault as fault:
            if fresh is None and trouble is not None:
                return None, Fault(fault.reason, f"{fault} {trouble}")
            return fresh, fault
        return fresh, trouble

    def _follow(self, dt: float, fresh: ArmState, new: bool) -> None:
        source = self._source
        assert source is not None
        if self._blind:
            self._latch(fresh, brake=True)  # the arm may have been moved meanwhile, or its controller restarted
        elif isinstance(source, Hold) and source.braking:
            source.follow(dt, fresh, self.estimator.velocity(self._coordinates), self._load.contact(fresh))
        if new and not fresh.reflex and not self._config.dry_run:  # only an arm that follows shows its sag
            self._load.observe(fresh, source.command)

    def _start(self, fault: Fault | None) -> None:
        state = self.estimator.state
        if fault is None and self._real and state is not None:
            try:
                check_setup(self._config, state)
            except Fault as found:
                fault = found
        self._fault = fault
        if fault is not None:
            return
        assert state is not None
        tare = self.estimator.tare
        self.estimator.take_tare()
        if (change := self.estimator.tare - tare)[:3].any():
            self._load.retare(change[:3])
        if not isinstance(self._source, Hold):
            self._source = Hold(self._config, self._coordinates, self._coordinates.measured(state))
        self._source.keep_near(state, REACH)
        self._joints = JointMonitor(self._config, state) if self._space is Space.POSE else None
        self._mode = Mode.RUNNING

    def _run(self, now: float, dt: float, action: object, requests: Mapping[str, str], new: bool) -> Fault | None:
        config, state = self._config, self.estimator.state
        assert state is not None
        if not 0 <= dt <= config.tick_timeout:
            return Fault(
                Reason.CLOCK,
                f"The clock moved by {dt:.3f} s between two ticks, but it must move forwards, and by at most "
                f"robot.safety.tick_timeout, {config.tick_timeout} s.",
            )
        try:
            if "rest" in requests:
                self._let_go(state)
            if "keep_alive" in requests:
                self._alive = now
            if action is not None:
                self._aim(now, checked_action(action, self._space), state)
            source = self._source
            assert source is not None
            if new and self._joints is not None:
                self._joints.check(state.joints)
            if isinstance(source, Hold):
                if not source.braking and source.keep_near(state):
                    self._latch(state, brake=False)
                    raise Fault(Reason.LEAD, "The resting arm has been pushed further than its lead.")
                return None
            what = "The policy's last action"
            check_age(Reason.SILENT_POLICY, what, self._alive, now, config.policy_timeout, "policy_timeout")
            lasted = 0.0 if self._acted is None else now - self._acted
            if self._space is Space.JOINT_VELOCITY and lasted >= _VELOCITY_PERIODS * self._period_s:
                self._end_action()
                source.aim(np.zeros(7))
            overdue = now - self.estimator.arrived > _OVERDUE * config.state_timeout
            source.advance(dt, state, waiting=overdue or self._wrench.over)
            if new:
                self._stall.check(now, state, source.strain, self._load.contact(state))
        except Fault as fault:
            return fault
        return None

    def _aim(self, now: float, target: np.ndarray, state: ArmState) -> None:
        self._end_action()
        source, config = self._source, self._config
        if isinstance(source, Hold):
            if self._space is Space.POSE:
                source = PoseLimiter(config, source.command)
            else:
                source = JointLimiter(config, source.command, state, self._space is Space.JOINT_VELOCITY)
            self._source, self._stall = source, StallMonitor(config)
        assert source is not None
        source.aim(target)
        self._acted = self._alive = now

    def _end_action(self) -> None:
        if self._acted is not None and isinstance(self._source, (PoseLimiter, JointLimiter)):
            self.counts = self.counts.counting(*self._source.binding())
        self._acted = None

    def _let_go(self, fresh: ArmState | None) -> None:
        """Stop following actions. A hold that is already in force stays as it is."""
        source = self._source
        if isinstance(source, (PoseLimiter, JointLimiter)) and fresh is not None:
            self._latch(fresh, brake=True)
        elif source is not None and fresh is None:
            # The tool has passed its last measurement by an unknown way, so a command that went there would go back.
            self._end_action()
            self._source = Hold(self._config, self._coordinates, source.command)
            if not isinstance(source, Hold) and self.estimator.state is not None:
                self._source.glide(self.estimator.state, self.tool_velocity())

    def _latch(self, state: ArmState, brake: bool) -> None:
        """Hold the measured pose, with the lead that a load needs to stay there."""
        source, coordinates = self._source, self._coordinates
        if source is None:
            return
        self._end_action()
        self._latched = state
        measured = coordinates.measured(state)
        sag = self._load.sag(state, source.command)
        hold = self._source = self._hold_at(coordinates.moved(measured, sag), measured)
        # An arm that is beyond the lead was pushed there, and is not on its way to the command.
        if brake and not Hold(self._config, coordinates, source.command).keep_near(state):
            hold.brake(state, self.estimator.velocity(coordinates), source.command, source.destination())

    def _hold_at(self, command: np.ndarray, inside: np.ndarray) -> Hold:
        """Hold at `command`. A load's sag must not lift it out of the box, unless the point `inside` is as far out."""
        if self._coordinates.poses:
            command[2] = min(command[2], max(self._config.box[1][2], inside[2]))
        return Hold(self._config, self._coordinates, command)

    def _enter_reflex(self, mode: Mode, fresh: ArmState | None) -> None:
        self._mode, self._before_recovery = mode, Mode.REFLEX
        self._fault = Fault(Reason.REFLEX, "The arm stopped itself. Clear the cause, recover, then arm.")
        self._latched = None
        self._stay_with(fresh or self.estimator.state)

    def _stay_with(self, state: ArmState | None) -> None:
        """Move the hold with an arm that is guided by hand in a reflex, so that it never wakes to an old target."""
        if state is None:
            return
        latched, coordinates = self._latched, self._coordinates
        if latched is not None and self._mode is Mode.REFLEX:
            moved = coordinates.step(coordinates.measured(latched), coordinates.measured(state))
            if np.abs(moved).max() < _GUIDED:
                return
        self._latch(state, brake=False)

    def _await_recovery(self, recover: bool, stop: bool, reflex: bool, fresh: ArmState | None) -> None:
        if reflex and self._before_recovery is not Mode.REFLEX:
            self._enter_reflex(self._mode, fresh)
        elif reflex:
            self._stay_with(fresh)
        if stop and self._mode is Mode.RECOVERING:
            self._mode = self._before_recovery
        elif recover:
            self._mode = Mode.RECOVERING
        elif self._mode is Mode.RECOVERING and fresh is not None and not reflex:
            self._mode = Mode.DISARMED if self._source is None else Mode.HOLDING
            if self._before_recovery is Mode.REFLEX:
                self._latch(fresh, brake=False)  # it may have been guided since its last state in the reflex
                self._fault = Fault(Reason.REFLEX, "The arm has recovered from a reflex. Arm it to go on.")
