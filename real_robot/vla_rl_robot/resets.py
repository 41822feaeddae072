"""What happens between two episodes: arming, driving back to the start, and waiting for the operator's "go"."""

import numpy as np

from vla_rl.contracts import Episode, InputError, RunError
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.execution.targets import TargetPlanner
from vla_rl_robot.execution.tracking import Tracker
from vla_rl_robot.gripper import OPEN_THRESHOLD
from vla_rl_robot.rpc import RpcProcess
from vla_rl_robot.safety import Space
from vla_rl_robot.settings import FrankaSettings

_ATTEMPTS = 5  # of an unattended reset
_PASSING_M = 0.015  # the lift need not end at rest
_HOLDING = "The fingers hold something. Take hold of it, or set it down by the keys. Next, the gripper opens"


class ResetRoutine:
    """Prepares each episode. Arming alone moves nothing, and a held object is released only if a person agrees."""

    def __init__(self, config: FrankaSettings, client: BridgeClient, scene: RpcProcess | None) -> None:
        self._config, self._client, self._scene = config, client, scene
        self._tracker = Tracker(config, client)
        self.teleoperated = False

    def teleoperate(self) -> None:
        self.teleoperated = True
        if self._scene is not None and self._config.unattended:
            self._scene.ask("teleoperate")

    def prepare(self, episode: Episode, instruction: str) -> None:
        """Return once the robot is armed and at the start of `episode`. After a hold, the reset begins again."""
        attempts = 0
        self._client.operator.reset()
        while not self._attempt(episode, instruction):
            attempts += 1
            if self._config.unattended and attempts >= _ATTEMPTS:
                raise RunError(f"The reset was held {attempts} times. {self._client.status().fault}")

    def _attempt(self, episode: Episode, instruction: str) -> bool:
        """Try one reset. Like the methods below, return False if the arm is held on the way."""
        config, client, operator = self._config, self._client, self._client.operator
        path, close = self._path(episode)
        attended = not config.unattended
        just_armed = client.arm() and attended  # arming does not permit any motion by itself
        always_ask = attended and config.reset.wait
        client.bridge.tell("set_phase", "reset")
        if not config.safety.dry_run and (path or close is not None):
            if just_armed or always_ask:
                if not self._ask(f"{_describe_reset(path, close, client.status().holds_object)} Stand clear."):
                    return False
                just_armed = False
            if not self._drive(path, close):
                return False
        if (just_armed or always_ask) and not self._ask(f"Next: {instruction!r}. Lay out the scene."):
            return False
        client.bridge.tell("set_phase", "task")
        if not client.wait_for_rest():
            return False
        if self._scene is not None:
            self._scene.ask("lay_out", episode)
            if not client.wait_for_frames(after=client.now()):
                return False
        taken_over = operator.taken_over
        operator.reset()
        operator.update(client.now(), ["takeover"] if taken_over else [])
        operator.closed = _is_closed(client.status())
        # Demonstrations that begin by standing still teach a policy to stand still.
        began = client.wait_until(lambda _: not self.teleoperated or operator.in_control)
        operator.said.clear()  # a verdict on an episode that had not begun
        return began

    def _drive(self, path: list[np.ndarray], close: bool | None) -> bool:
        client = self._client
        status = client.status()
        guarded = close is False and not self._config.unattended
        if close is False and not (guarded and status.holds_object) and not client.grip(False):
            return False
        if not self._follow(path):
            return False
        if guarded and client.status().holds_object:
            if not self._ask(f"{_HOLDING}{' and the arm drives to its start' if path else ''}."):
                return False
            return client.grip(False) and self._follow(path[-1:])
        return not close or client.grip(True)

    def _follow(self, path: list[np.ndarray]) -> bool:
        """Drive through the waypoints, going straight up first so that the fingers do not sweep through the scene."""
        config, status = self._config, self._client.status()
        if path and config.action.commanded is Space.POSE and status.state is not None:
            above = status.state.pose.copy()
            above[2] = min(above[2] + config.reset.lift, path[0][2])
            if above[2] > status.state.pose[2] + _PASSING_M and not self._tracker.move(above, _PASSING_M):
                return False
        return all(self._tracker.move(goal) for goal in path)

    def _ask(self, announcement: str) -> bool:
        """Wait for the operator's "go". Meanwhile they may move the arm, and open or close the gripper."""
        config, client, operator = self._config, self._client, self._client.operator
        targets: TargetPlanner | None = None
        due = client.now()

        def jog(status: BridgeStatus) -> None:
            nonlocal targets, due
            if (close := operator.take_grip()) is not None:
                client.bridge.tell("grip", client.epoch, close)
            if status.time < due or not config.action.steerable:
                return
            if operator.in_control:
                assert operator.motion is not None
                targets = targets or TargetPlanner(config, self._tracker.start(status), self._tracker.contact)
                due = status.time + config.period_s
                self._tracker.send(targets.steer(targets.by_person(operator.motion, operator.closed), status))
            elif targets is not None:
                targets = None
                client.bridge.tell("rest")

        operator.closed = _is_closed(client.status())
        answered = client.wait_for_go(announcement, jog)
        if targets is not None:
            client.bridge.tell("rest")
        return answered and client.wait_until(lambda status: not status.gripping)

    def _require_in_box(self, start: np.ndarray) -> np.ndarray:
        low, high = self._config.safety.box
        if self._config.action.commanded is Space.POSE and (np.clip(start[:3], low, high) != start[:3]).any():
            raise InputError(
                f"The virtual Franka's episode starts at {np.round(start[:3], 2).tolist()}, outside the box from "
                f"{list(low)} to {list(high)}. For the rehearsal, widen robot.safety.box_low and box_high."
            )
        return start

    def _path(self, episode: Episode) -> tuple[list[np.ndarray], bool | None]:
        """Return the waypoints to the episode's start, and whether the gripper closes there (None: it stays)."""
        config = self._config
        path = config.waypoints()
        if self._scene is not None:
            start, close = self._scene.ask("start_of", episode)
            return [*path, self._require_in_box(start)], close
        if path:
            pose = config.action.commanded is Space.POSE
            low, high = config.safety.box if pose else config.safety.joint_range()
            shift = config.reset.scatter * np.random.default_rng(episode.start_seed).uniform(-1, 1, len(low))
            path[-1][: len(low)] = np.clip(path[-1][: len(low)] + shift, low, high)
        return path, {"open": False, "close": True, "keep": None}[config.reset.gripper]


def _is_closed(status: BridgeStatus) -> bool:
    return status.holds_object or (status.width or 0.0) < OPEN_THRESHOLD


def _describe_reset(path: list[np.ndarray], close: bool | None, holding: bool) -> str:
    motions = []
    if close is False and not holding:
        motions.append("the gripper opens")
    if path:
        motions.append(f"the arm drives to its start{' with what the fingers hold' if holding else ''}")
    if close:
        motions.append("the gripper closes")
    return f"Next, {' and '.join(motions)}." if motions else "The fingers keep what they hold."
