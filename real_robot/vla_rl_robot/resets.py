"""Between two episodes: arming, the scripted way back, and the operator's go."""

import numpy as np

from vla_rl.contracts import Episode, InputError, RunError
from vla_rl_robot.channel import ChildProcess
from vla_rl_robot.client import OPEN, BridgeClient
from vla_rl_robot.safety import Space
from vla_rl_robot.settings import FrankaSettings

_ATTEMPTS = 5  # with nobody there to clear the way


class Resets:
    def __init__(self, config: FrankaSettings, client: BridgeClient, scene: ChildProcess | None) -> None:
        self._config, self._client, self._scene, self._teleoperated = config, client, scene, False

    def teleoperate(self) -> None:
        self._teleoperated = True
        if self._scene is not None and self._config.unattended:
            self._scene.ask("teleoperate")

    def prepare(self, episode: Episode, instruction: str) -> None:
        """Returns once the arm is armed and at the start. A hold on the way begins it again."""
        attempts = 0
        while not self._attempt(episode, instruction):
            attempts += 1
            if self._config.unattended and attempts >= _ATTEMPTS:
                raise RunError(f"The reset was held {attempts} times. {self._client.status().fault}")

    def _attempt(self, episode: Episode, instruction: str) -> bool:
        config, client, person = self._config, self._client, self._client.operator
        path, close = self._path(episode)
        news = "" if config.safety.dry_run else _announcement(path, close)
        told, asking = client.arm(then=news), config.reset.wait and not config.unattended
        if news:
            if asking and not told and not client.wait_for_go(f"{news} Stand clear."):
                return False
            if close is not None:
                client.grip(close)
            if not all(client.move(goal) for goal in path):
                return False
        if asking and not client.wait_for_go(f"Next: {instruction!r}. Lay out the scene."):
            return False
        if self._scene is not None:
            self._scene.ask("lay_out", episode)
            laid = client.now()
            if not client.wait_for_frames(after=laid):
                return False
        width = client.status().width or 0.0
        person.forget()
        person.closed = width < OPEN if close is None else close
        # Demonstrations that begin by standing still teach a policy to stand still.
        began = client.wait_until(lambda _: not self._teleoperated or person.motion is not None)
        person.said.clear()  # a verdict on an episode that had not begun
        return began

    def _inside(self, start: np.ndarray) -> np.ndarray:
        low, high = self._config.safety.box_low, self._config.safety.box_high
        if self._config.action.commanded is Space.POSE and (np.clip(start[:3], low, high) != start[:3]).any():
            raise InputError(
                f"The virtual Franka's episode starts at {np.round(start[:3], 2).tolist()}, outside the box from "
                f"{list(low)} to {list(high)}. For the rehearsal, widen robot.safety.box_low and box_high."
            )
        return start

    def _path(self, episode: Episode) -> tuple[list[np.ndarray], bool | None]:
        config = self._config
        path = config.waypoints()
        if self._scene is not None:
            start, close = self._scene.ask("start_of", episode)
            return [*path, self._inside(start)], close
        if path:
            pose = config.action.commanded is Space.POSE
            low, high = (config.safety.box_low, config.safety.box_high) if pose else config.safety.joint_range()
            shift = config.reset.scatter * np.random.default_rng(episode.start_seed).uniform(-1, 1, len(low))
            path[-1][: len(low)] = np.clip(path[-1][: len(low)] + shift, low, high)
        return path, {"open": False, "close": True, "keep": None}[config.reset.gripper]


def _announcement(path: list[np.ndarray], close: bool | None) -> str:
    motions = [f"the gripper {'closes' if close else 'opens'}"] * (close is not None)
    motions += ["the arm drives to its start"] * bool(path)
    return f"Next, {' and '.join(motions)}." if motions else ""
